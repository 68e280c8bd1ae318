"""Layers that combine ensembles, or rearrange one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from math import prod

import numpy as np

from neuropil.language import Ensemble, Value
from neuropil.language.checks import Shape, as_tuple, checked_axis, fault, whole_number
from neuropil.layers._building import Function, Mapping, broadcast, layer_name


def _folding(operation: Callable[[Value, Value], Value]) -> Function:
    return Function(lambda *xs: reduce(operation, xs))


def _combine(name: str, neuron: Function, xs: tuple[Ensemble, ...]) -> Ensemble:
    try:
        shape = np.broadcast_shapes(*[x.shape for x in xs])
    except ValueError:
        raise fault(f"the shapes of the inputs of {name!r} do not match: {list(xs)}") from None
    result = xs[0].net.add_ensemble(name, neuron, shape)
    for x in xs:
        x.net.add_connections(x, result, broadcast(x.shape))
    return result


def add(*xs: Ensemble, name: str | None = None) -> Ensemble:
    """The sum, element by element. Shapes broadcast as in NumPy."""
    return _combine(layer_name("add", name, *xs), _folding(operator.add), xs)


def multiply(*xs: Ensemble, name: str | None = None) -> Ensemble:
    """The product, element by element. Shapes broadcast as in NumPy."""
    return _combine(layer_name("multiply", name, *xs), _folding(operator.mul), xs)


def _shifted(axis: int, offset: int) -> Mapping:
    return lambda *at: (*at[:axis], at[axis] - offset, *at[axis + 1 :])


def concat(xs: Iterable[Ensemble], axis: int = 0, *, name: str | None = None) -> Ensemble:
    """Joins ensembles end to end along `axis`."""
    if not isinstance(xs, Iterable):
        raise fault(f"concat takes a list of ensembles, not {type(xs).__name__}")
    parts = list(xs)
    name = layer_name("concat", name, *parts)
    first = parts[0]
    axis = checked_axis(axis, len(first.shape), f"axis of {name!r}")
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise fault(f"the inputs of {name!r} may differ only along axis {axis}, unlike {parts}")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    # Each neuron lies inside one part, and reads 0 from the others.
    result = first.net.add_ensemble(name, _folding(operator.add), shape)
    offset = 0
    for x in parts:
        x.net.add_connections(x, result, _shifted(axis, offset), fill=0.0)
        offset += x.shape[axis]
    return result


def reshape(x: Ensemble, shape: Shape, *, name: str | None = None) -> Ensemble:
    """The same elements, in row-major order, in another shape. One extent may be -1."""
    name = layer_name("reshape", name, x)
    extents = [whole_number(n, f"each extent of {name!r}", least=-1) for n in as_tuple(shape)]
    if extents.count(-1) == 1 and 0 not in extents:
        extents[extents.index(-1)] = prod(x.shape) // -prod(extents)
    if -1 in extents or prod(extents) != prod(x.shape):
        raise fault(f"{name!r} cannot give {x.name!r}, of shape {x.shape}, the shape {shape}")

    def same_flat_position(*at: int) -> object:
        flat = sum(i * prod(extents[axis + 1 :]) for axis, i in enumerate(at))
        return tuple(flat // prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape))

    result = x.net.add_ensemble(name, Function(lambda x: x), extents)
    x.net.add_connections(x, result, same_flat_position)
    return result


def flatten(x: Ensemble, *, name: str | None = None) -> Ensemble:
    """All of an example's elements along one axis."""
    return reshape(x, -1, name=layer_name("flatten", name, x))
