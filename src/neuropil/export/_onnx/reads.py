"""Any load, as a Slice, Reshape or Gather for each set of dimensions that share axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from neuropil.export._onnx.graph import Dimensions
from neuropil.export._onnx.terms import Axes, Term, dimensions, singly
from neuropil.ir import indexing
from neuropil.ir.expression import ORIGIN, TRUE, Expression, size
from neuropil.ir.tensor import Extent, Size

if TYPE_CHECKING:
    from neuropil.export._onnx.expressions import Scope


def read(scope: Scope, found: Expression) -> Term:
    graph = scope.graph
    name, kept = scope.source(found)
    index, shape = found.arguments, found.value.shape
    # Single positions go first, so that a loop takes its own step before it moves anything.
    single = [n for n in kept if shape[n] != 1 and not scope.axes(index[n])]
    for n in single:
        position = scope.term(_flat([index[n]], [shape[n]]))
        name = graph.add("Gather", name, position.name, axis=kept.index(n))
        kept.remove(n)
    moving = [n for n in kept if shape[n] != 1]
    name = graph.reshape(name, [[shape[n]] for n in kept], [[shape[n]] for n in moving])

    groups = _linked({n: set(scope.axes(index[n])) for n in moving})
    order = [n for group in groups for n in group]
    name = graph.transpose(name, [moving.index(n) for n in order])
    rest = [[shape[n] for n in group] for group in groups]
    name = graph.reshape(name, [[shape[n]] for n in order], rest)
    axes: list[Expression] = []
    for number, group in enumerate(groups):
        flat = _flat([index[n] for n in group], rest[number])
        name, new = _along(scope, name, flat, dimensions(singly(axes)), rest[number:])
        axes += new
    return Term(name, tuple(axes))


def _linked(axes: dict[int, set[Expression]]) -> list[list[int]]:
    """The dimensions in sets, of which no two have an axis in common."""
    groups: list[list[int]] = []
    for n, own in axes.items():
        joined = [group for group in groups if any(own & axes[m] for m in group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([n, *(m for group in joined for m in group)]))
    return sorted(groups)


def _flat(index: list[Expression], shape: list[Extent]) -> Expression:
    flat = ORIGIN
    for part, extent in zip(index, shape, strict=True):
        if indexing.within(part, extent) is not TRUE:
            part = indexing.clamp(part, indexing.plus(size(extent), -1))
        if isinstance(extent, Size):
            flat = indexing.plus(indexing.times_size(flat, extent), part)
        else:
            flat = indexing.affine([(flat, extent), (part, 1)])
    return flat


def _along(
    scope: Scope, name: str, flat: Expression, before: Dimensions, rest: Dimensions
) -> tuple[str, Axes]:
    """Takes the positions `flat` of the first dimension of `rest`, and tells their axes."""
    graph, axes = scope.graph, scope.axes(flat)
    if flat.op == "axis" and [flat.extent] == rest[0]:
        return name, axes
    if scope.is_fixed(flat) and Size.STEPS not in rest[0]:
        positions = scope.array(flat, axes).ravel()
        steps = np.diff(positions)
        if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
            if len(positions) != np.prod(np.array(rest[0])):
                bounds = (positions[0], positions[-1] + 1, len(before), steps[0])
                name = graph.add("Slice", name, *[graph.constant([n]) for n in bounds])
            old, new = ([*before, *dimensions(g), *rest[1:]] for g in ([axes], singly(axes)))
            return graph.reshape(name, old, new), axes
    term = scope.term(flat)
    return graph.add("Gather", name, term.name, axis=len(before)), term.axes
