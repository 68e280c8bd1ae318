import numpy as np
import pytest

from neuropil.backends.cpu.runtime.codec import decode, encode, message_count

T = 1e-3


def decoded(message, length):
    out = np.zeros(length, np.float32)
    decode(message, out)
    return out


@pytest.mark.parametrize(
    ("residual", "left", "sent"),
    [
        ([1, 2, 0, 0, -1, -1], [0.999, 1.999, 0, 0, -0.999, -0.999], [T, T, 0, 0, -T, -T]),
        ([0, 0, T, -T, 0, 0], [0] * 6, [0, 0, T, -T, 0, 0]),
        ([T / 2, -T / 2, np.nan], [T / 2, -T / 2, np.nan], [0, 0, 0]),
        ([], [], []),
    ],
)
def test_what_is_sent_and_left(residual, left, sent):
    residual = np.array(residual, np.float32)
    np.testing.assert_array_equal(decoded(encode(residual, T), len(left)), np.float32(sent))
    np.testing.assert_allclose(residual, left, rtol=1e-6)


def test_a_limit_sends_the_largest():
    residual = np.ones(1000, np.float32)
    assert decoded(encode(residual, 1.0, limit=100), 1000).sum() == 100
    assert residual.sum() == 900
    residual = np.float32([2, -9, 3, 5])
    assert decoded(encode(residual, 1.0, limit=2), 4).tolist() == [0, -1, 0, 1]
    assert message_count(encode(residual, 1.0, limit=0)) == 0


@pytest.mark.parametrize("length", [1, 31, 32, 33, 1001, 200_003])
@pytest.mark.parametrize("threshold", [0.1, 1.9, 3.0])
def test_both_forms_agree_with_numpy_on_any_threads(length, threshold):
    original = np.random.default_rng(length).standard_normal(length, np.float32)
    expected = np.where(abs(original) >= threshold, np.copysign(np.float32(threshold), original), 0)
    for threads in (1, 3):
        residual = original.copy()
        message = encode(residual, threshold, threads=threads)
        np.testing.assert_array_equal(decoded(message, length), expected)
        np.testing.assert_array_equal(residual, original - expected)
        assert len(message) == 12 + min(4 * np.count_nonzero(expected), -(-length // 4))


@pytest.mark.parametrize("threshold", [0.1, 2.5], ids=["bitmap", "list"])
def test_a_damaged_message_is_refused_and_writes_nothing(threshold):
    message = encode(np.random.default_rng(0).standard_normal(1001, np.float32), threshold)
    out = np.zeros(1001, np.float32)
    for damaged in (b"", message[:-1], message + b"\0", message[:-4] + b"\xff" * 4):
        with pytest.raises(ValueError, match="damaged"):
            decode(damaged, out)
    with pytest.raises(ValueError, match="1001 elements"):
        decode(message, out[1:])
    assert not out.any()


@pytest.mark.parametrize("threshold", [0.0, -1.0, np.nan, 1e-60, 1e60])
def test_a_threshold_must_be_positive_in_float32(threshold):
    with pytest.raises(ValueError, match="threshold"):
        encode(np.ones(3, np.float32), threshold)
