import itertools
import struct

import numpy as np
import pytest

from neuropil.backends.cpu.runtime.codec import codec_text, decode, encode, message_count
from neuropil.backends.cpu.target import Target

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
    assert decoded(encode(residual, 1.0, limit=2.0), 4).tolist() == [0, -1, 0, 1]
    assert message_count(encode(residual, 1.0, limit=0)) == 0


def plain_encoding(residual, threshold, limit):
    """The message and what it adds, in NumPy."""
    large = np.flatnonzero(abs(residual) >= threshold)
    positions = np.sort(large[np.argsort(-abs(residual[large]))[:limit]])
    signs, sent = residual[positions] < 0, np.zeros_like(residual)
    sent[positions] = np.where(signs, -threshold, threshold)
    bits = np.zeros(2 * len(residual), bool)
    bits[2 * positions + signs] = True
    forms = (2 * positions + signs).astype("<u4"), np.packbits(bits, bitorder="little")
    header = struct.pack("<IIf", len(residual), len(positions), threshold)
    return header + min((form.tobytes() for form in forms), key=len), sent


@pytest.mark.parametrize("length", [1, 31, 32, 33, 1001, 200_003])
@pytest.mark.parametrize("threshold", [0.1, 1.9, 3.0])
def test_both_forms_agree_with_numpy_on_any_threads(length, threshold):
    random = np.random.default_rng(length)
    sizes = random.permutation(np.linspace(0, 1, length)) ** 9 * 3.1  # no ties for a limit
    original = np.float32(sizes * random.choice([-1, 1], length))
    for limit, threads in itertools.product((None, length // 50, length // 8), (1, 3)):
        expected, sent = plain_encoding(original, threshold, limit)
        residual = np.append(original, np.full(32, 9, np.float32))  # its end must stay as it is
        assert encode(residual[:length], threshold, limit, threads) == expected
        np.testing.assert_array_equal(residual, np.append(original - sent, [9] * 32))
        decode(expected, residual[:length], threads)
        np.testing.assert_array_equal(residual, np.append(original - sent + sent, [9] * 32))


def test_a_long_list_is_shared_among_threads():
    original = np.random.default_rng(0).standard_normal(3_000_001, np.float32)
    expected, sent = plain_encoding(original, 2.0, None)
    assert len(expected) == 12 + 4 * np.count_nonzero(sent) > 4 * 2**17
    residual, out = original.copy(), np.zeros_like(original)
    assert encode(residual, 2.0, threads=3) == expected
    decode(expected, out, threads=3)
    np.testing.assert_array_equal([out, residual], [sent, original - sent])


@pytest.mark.parametrize(
    ("length", "count", "body"),
    [
        (99, 2, np.uint32([2, 198])),
        (99, 2, np.uint32([4, 2])),
        (99, 2, np.uint32([4, 5])),
        (99, 1, np.uint32([2**32 - 1])),
        (999, 33, np.uint32([*range(0, 64, 2), 62])),
        (5, 2, np.uint8([0b11, 0])),
        (5, 2, np.uint8([0b01, 0b0100])),
        (5, 2, np.uint8([0b01, 0])),
        (0, 1, np.uint8([])),
    ],
)
def test_each_kind_of_damage_is_found(length, count, body):
    out = np.zeros(length, np.float32)
    with pytest.raises(ValueError, match="damaged"):
        decode(struct.pack("<IIf", length, count, T) + body.tobytes(), out)
    assert not out.any()


def test_it_compiles_for_arm():
    arm = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    assert arm.object_code(codec_text()).startswith(b"\x7fELF")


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
