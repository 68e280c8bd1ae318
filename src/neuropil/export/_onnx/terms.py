"""Values with an equation's axes as their dimensions, and ways to rearrange them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from neuropil.export._onnx.graph import Dimensions, Graph
from neuropil.ir.expression import Expression

Axes = Sequence[Expression]


class Term(NamedTuple):
    name: str
    axes: tuple[Expression, ...] = ()


def dimensions(groups: Sequence[Axes]) -> Dimensions:
    return [[axis.extent for axis in group] for group in groups]


def singly(axes: Axes) -> list[Axes]:
    return [[axis] for axis in axes]


def _in_order(graph: Graph, term: Term, axes: Axes) -> Term:
    present = tuple(axis for axis in axes if axis in term.axes)
    return Term(graph.transpose(term.name, [term.axes.index(axis) for axis in present]), present)


def aligned(graph: Graph, term: Term, axes: Axes) -> str:
    """In a shape that broadcasts to `axes`."""
    name, present = _in_order(graph, term, axes)
    spanned = axes[axes.index(present[0]) :] if present else []
    spread = [[axis] if axis in present else [] for axis in spanned]
    return graph.reshape(name, dimensions(singly(present)), dimensions(spread))


def grouped(graph: Graph, term: Term, groups: Sequence[Axes]) -> str:
    """With one dimension for each group, and repeated along the axes that it lacks."""
    axes = [axis for group in groups for axis in group if axis in term.axes or axis.extent != 1]
    if len(axes) == len(term.axes):
        name = _in_order(graph, term, axes).name
    else:
        shape = graph.shape(dimensions(singly(axes)))
        name = graph.add("Expand", aligned(graph, term, axes), shape)
    return graph.reshape(name, dimensions(singly(axes)), dimensions(groups))


def ungrouped(graph: Graph, name: str, groups: Sequence[Axes]) -> Term:
    """The term of a value that has one dimension for each group."""
    axes = tuple(axis for group in groups for axis in group)
    return Term(graph.reshape(name, dimensions(groups), dimensions(singly(axes))), axes)
