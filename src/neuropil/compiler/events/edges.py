"""Sorts the points of a list of edges by the neuron whose events set them off.

    for n, for m < count[n]: ... x[sources[start[n] + m]] ...
                       gives     for j, for m < count'[j]: ... x[j] ...
                                 with n = sinks[start'[j] + m]

Each source's edges are in parts, which threads can take side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

import numpy as np

from neuropil.compiler.events.sources import branches
from neuropil.compiler.expand.segments import Segments, segment
from neuropil.compiler.gradient.transpose import column, list_points
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import outermost, rewrite
from neuropil.ir.expression import ORIGIN, Expression, new_axis, walk
from neuropil.ir.indexing import all_of, flat_position, within
from neuropil.ir.tensor import Array, Kind


@dataclass(frozen=True)
class BySource:
    loops: tuple[Expression, ...]
    """The source's axes, and then that of its edges."""
    part: Expression
    guard: Expression
    dimension: int
    """Of the source, counted from the end, that the last of its axes runs along."""
    _places: dict[Expression, Expression]
    _points: dict[Expression, Array]
    _segments: Segments

    def moved(self, roots: Sequence[Expression]) -> list[Expression]:
        """In terms of the new loops."""
        is_listed = listed_by(list(self._points))
        parts = outermost(roots, lambda node: node in self._places or is_listed(node))
        tables = {
            part: self._segments.look_up("by source", column(part, self._points))
            for part in parts
            if part not in self._places
        }
        return rewrite(roots, None, self._places | tables)


def listed_by(axes: Sequence[Expression]) -> Callable[[Expression], bool]:
    def is_listed(node: Expression) -> bool:
        is_fixed = node.positional and node.kind is Kind.INT and bool(node.axes)
        return is_fixed and node.axes <= {*axes} and all(n.op != "size" for n in walk([node]))

    return is_listed


def source_index(
    choice: Expression, rank: int, axes: Sequence[Expression]
) -> dict[int, Expression]:
    """The parts of a read's index that follow from `axes`, by their dimension from the end.

    It is empty unless all branches agree on them, and the others do not move with those axes.
    """
    indices = {read.arguments[len(read.arguments) - rank :] for read in branches(choice) or ()}
    moving = {
        n - rank: at for n, at in enumerate(next(iter(indices))) if not at.axes.isdisjoint(axes)
    }
    fits = len(indices) == 1 and all(map(listed_by(axes), moving.values()))
    return moving if fits and len(set(moving.values())) == len(moving) else {}


def count_parts(edges: int, threads: int) -> int:
    return max(1, min(threads, edges // THRESHOLDS.part_edges))


def by_source(
    axes: Sequence[Expression],
    conditions: Sequence[Expression],
    source: Expression,
    index: dict[int, Expression],
    own_part: Expression,
    parts: int,
    order: Expression | None = None,
) -> BySource:
    """With `order`, that rises among the edges of one source."""
    shape = [cast(int, source.value.shape[dimension]) for dimension in index]
    inside = map(within, index.values(), shape)
    points = list_points(list(axes), [*conditions, *inside])
    if order is not None:
        ranks = np.argsort(column(order, points), kind="stable")
        points = {axis: values[ranks] for axis, values in points.items()}
    loops, part = [new_axis("source", extent) for extent in shape], new_axis("part", parts)
    groups = column(
        flat_position([*index.values(), own_part if parts > 1 else ORIGIN], [*shape, parts]), points
    )
    group = flat_position([*loops, part], [*shape, parts])
    segments = segment(np.asarray(groups, np.int32), prod(shape) * parts, group)
    places = dict(zip(index.values(), loops, strict=True))
    return BySource(
        (*loops, segments.member),
        part,
        all_of([segments.guard]),
        max(index),
        places,
        points,
        segments,
    )
