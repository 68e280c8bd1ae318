"""Layers that look along a whole sequence, or make one. They see only an example's real steps."""

from __future__ import annotations

from collections.abc import Callable

from neuropil.language import Ensemble, Value, one_to_one, ops
from neuropil.language.checks import fault
from neuropil.layers._building import Function, layer_name


def _over_time(
    kind: str, name: str | None, x: Ensemble, function: Callable[..., Value]
) -> Ensemble:
    name = layer_name(kind, name, x)
    if not x.sequence:
        raise fault(f"{name!r} needs a sequence, and {x.name!r} is not one")
    result = x.net.add_ensemble(name, Function(function), x.shape)
    x.net.add_connections(x, result, one_to_one, all_steps=True)
    return result


def last_step(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """The values at the last step."""
    return _over_time("last_step", name, x, lambda steps: steps[-1])


def sum_over_time(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """The total over the steps."""
    return _over_time("sum_over_time", name, x, ops.sum)


def mean_over_time(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """The mean over the steps."""
    return _over_time("mean_over_time", name, x, ops.mean)


def max_over_time(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """The largest value of any step."""
    return _over_time("max_over_time", name, x, ops.max)


def reverse_time(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """The sequence from its last step to its first."""

    def mirrored(steps: Value, _: Value) -> Value:
        return steps[ops.size(steps) - 1 - ops.step()]

    result = _over_time("reverse_time", name, x, mirrored)
    x.net.add_connections(x, result, one_to_one)  # makes the result a sequence
    return result


def repeat(x: Ensemble, steps: int, *, name: str | None = None) -> Ensemble:
    """A sequence that holds `x` at each of `steps` steps."""
    name = layer_name("repeat", name, x)
    if x.sequence:
        raise fault(f"{name!r} cannot repeat {x.name!r}, which is already a sequence")
    result = x.net.add_ensemble(name, Function(lambda x: x), x.shape, steps=steps)
    x.net.add_connections(x, result, one_to_one)
    return result
