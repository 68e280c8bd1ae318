import pytest

from neuropil.optim import schedules


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.step(2, 0.5, 3), {0: 2, 2: 2, 3: 1, 7: 0.5}),
        (schedules.exponential(2, 0.5), {0: 2, 3: 0.25, 10**6: 0}),
        (schedules.inverse(2, 0.5, 2), {0: 2, 2: 0.5}),
        (schedules.polynomial(2, 4, 2), {0: 2, 2: 0.5, 4: 0, 9: 0}),
        (schedules.linear(1, 3, 4), {0: 1, 1: 1.5, 4: 3, 9: 3}),
        (schedules.cosine(2, 10), {0: 2, 5: 1, 10: 0, 15: 0}),
        (schedules.cosine(2, 12, warmup=4), {0: 0, 1: 0.5, 4: 2, 8: 1, 12: 0, 20: 0}),
    ],
    ids=repr,
)
def test_values(schedule, expected):
    assert {i: schedule(i) for i in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.step(1, 0.5, 0), "every must be at least 1"),
        (lambda: schedules.linear(1, float("inf"), 3), "end must be a finite number"),
        (lambda: schedules.cosine(1, 5, warmup=5), "warmup"),
        (lambda: schedules.inverse(1, -1, 0.5), "gamma"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
