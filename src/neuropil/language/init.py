"""Initializers: how a parameter's first values are drawn.

Fan-in is the neuron's count of synapses on the `per` input. Fan-out is the count of synapses that
one source neuron feeds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from neuropil.ir.tensor import Array
from neuropil.language.checks import finite_number

__all__ = [
    "he_normal",
    "he_uniform",
    "normal",
    "orthogonal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]


@dataclass(frozen=True)
class _Target:
    """A parameter to fill. Its first `neuron_rank` axes count neurons."""

    shape: tuple[int, ...]
    neuron_rank: int
    fan_in: Callable[[], float | Array]
    """Called only if needed: for edges it is an array, one count for each weight."""
    fan_out: float


@dataclass(frozen=True)
class _Initializer:
    text: str
    draw: Callable[[np.random.Generator, _Target], Array]

    def __repr__(self) -> str:
        return f"init.{self.text}"


def _normal(mean: float, std: float | Array, random: np.random.Generator, target: _Target) -> Array:
    values = random.standard_normal(target.shape, np.float32)
    values *= std
    if mean:
        values += mean
    return values


def _uniform(
    low: float | Array, high: float | Array, random: np.random.Generator, target: _Target
) -> Array:
    values = random.random(target.shape, np.float32)
    values *= high - low
    values += low
    return values


def _by_fan(
    is_normal: bool, both_fans: bool, random: np.random.Generator, target: _Target
) -> Array:
    std = (2 / (target.fan_in() + (target.fan_out if both_fans else 0))) ** 0.5
    if is_normal:
        return _normal(0.0, std, random, target)
    values = _uniform(-(3**0.5), 3**0.5, random, target)
    values *= std
    return values


def _orthogonal(random: np.random.Generator, target: _Target) -> Array:
    # A table that all neurons share has no axis of neurons, so its own first axis gives the rows.
    rows = prod(target.shape[: target.neuron_rank or 1])
    columns = prod(target.shape) // rows
    basis, triangle = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    basis *= np.sign(np.diag(triangle))  # makes every orthogonal matrix equally likely
    return (basis.T if rows < columns else basis).reshape(target.shape)


he_normal = _Initializer("he_normal", partial(_by_fan, True, False))
"""Normal, with variance `2 / fan_in`."""
he_uniform = _Initializer("he_uniform", partial(_by_fan, False, False))
"""Uniform, with variance `2 / fan_in`."""
xavier_normal = _Initializer("xavier_normal", partial(_by_fan, True, True))
"""Normal, with variance `2 / (fan_in + fan_out)`."""
xavier_uniform = _Initializer("xavier_uniform", partial(_by_fan, False, True))
"""Uniform, with variance `2 / (fan_in + fan_out)`."""
orthogonal = _Initializer("orthogonal", _orthogonal)
"""A matrix of neurons by synapses whose rows, or else columns, are orthonormal."""


def normal(mean: float = 0.0, std: float = 1.0) -> _Initializer:
    """Normal, whatever the fan-in."""
    mean, std = finite_number(mean, "mean"), finite_number(std, "std", low=0)
    return _Initializer(f"normal({mean}, {std})", partial(_normal, mean, std))


def uniform(low: float = 0.0, high: float = 1.0) -> _Initializer:
    """Uniform from `low` to `high`, whatever the fan-in."""
    low = finite_number(low, "low")
    high = finite_number(high, "high", low=low)
    return _Initializer(f"uniform({low}, {high})", partial(_uniform, low, high))
