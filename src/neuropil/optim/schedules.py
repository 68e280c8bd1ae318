"""Values that change as training goes on. Any setting of an optimizer may be one.

A schedule is called with `i`, the count of finished updates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

__all__ = ["Schedule", "cosine", "exponential", "inverse", "linear", "polynomial", "step"]


@dataclass(frozen=True)
class Schedule:
    """What the functions of this module return. It is plain data, so that it can be saved."""

    kind: str
    arguments: tuple[float, ...]

    def __call__(self, iteration: int) -> float:
        try:
            return _FORMULAS[self.kind](iteration, *self.arguments)
        except OverflowError:
            return math.inf

    def __repr__(self) -> str:
        return f"schedules.{self.kind}({', '.join(f'{value:g}' for value in self.arguments)})"


def step(base: float, gamma: float, every: int) -> Schedule:
    """`base * gamma ** (i // every)`"""
    return _make("step", base=base, gamma=gamma, every=every)


def exponential(base: float, gamma: float) -> Schedule:
    """`base * gamma ** i`"""
    return _make("exponential", base=base, gamma=gamma)


def inverse(base: float, gamma: float, power: float) -> Schedule:
    """`base * (1 + gamma * i) ** -power`"""
    return _make("inverse", base=base, gamma=gamma, power=power)


def polynomial(base: float, steps: int, power: float) -> Schedule:
    """`base * (1 - i / steps) ** power`, which stays as it is after `steps`."""
    return _make("polynomial", base=base, steps=steps, power=power)


def linear(start: float, end: float, steps: int) -> Schedule:
    """From `start` to `end` in `steps` updates, and `end` from then on."""
    return _make("linear", start=start, end=end, steps=steps)


def cosine(base: float, steps: int, warmup: int = 0) -> Schedule:
    """Rises from 0 to `base` until `warmup`, then falls along half a cosine to 0 at `steps`."""
    schedule = _make("cosine", base=base, steps=steps, warmup=warmup)
    if warmup >= steps:
        raise ValueError(f"cosine: warmup ({warmup}) must be less than steps ({steps})")
    return schedule


def _cosine(i: int, base: float, steps: float, warmup: float) -> float:
    if i < warmup:
        return base * i / warmup
    return base * (1 + math.cos(math.pi * (min(i, steps) - warmup) / (steps - warmup))) / 2


_FORMULAS: dict[str, Callable[..., float]] = {
    "step": lambda i, base, gamma, every: base * gamma ** (i // every),
    "exponential": lambda i, base, gamma: base * gamma**i,
    "inverse": lambda i, base, gamma, power: base * (1 + gamma * i) ** -power,
    "polynomial": lambda i, base, steps, power: base * (1 - min(i / steps, 1)) ** power,
    "linear": lambda i, start, end, steps: start + (end - start) * i / steps if i < steps else end,
    "cosine": _cosine,
}


def _make(kind: str, **arguments: float) -> Schedule:
    for name, value in arguments.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{kind}: {name} must be a finite number, not {value!r}")
        least = {"every": 1, "steps": 1, "gamma": 0, "power": 0, "warmup": 0}.get(name, -math.inf)
        if float(value) < least:
            raise ValueError(f"{kind}: {name} must be at least {least}, not {value!r}")
    return Schedule(kind, tuple(map(float, arguments.values())))
