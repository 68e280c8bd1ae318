"""What an equation would cost with each axis in its lanes, and what it would ask of its operands.

With `f` in the lanes of `y[b, f] = sum(k) w[f, k] * x[b, table[f] + k] * z[b, k]`,

    z    is one number for all lanes, however it lies;
    w    is a run of memory, if it has `f` in its lanes too, and else needs a copy that has;
    x    is a gather, however it lies.

The figures are rough cycles for the plan's typical sizes. They only have to rank the choices.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from math import ceil, prod
from typing import NamedTuple

from neuropil.compiler.loops.kernel import cycles_of
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import substitute
from neuropil.ir.equations import Equation, Mode
from neuropil.ir.expression import Expression, axes_of, loads_in, new_axis, walk
from neuropil.ir.indexing import affine, offset_from
from neuropil.ir.plan import Plan
from neuropil.ir.tensor import Kind, Role, Size, Tensor


class Run(NamedTuple):
    """A read that takes neighbours along one dimension of a tensor."""

    tensor: Tensor
    dimension: int
    is_aligned: bool
    """It starts at a multiple of the vector's length."""
    gather_cycles: float
    """What it costs more, if the tensor has another dimension in its lanes."""
    read: Expression


class Choice(NamedTuple):
    lane: Expression | None
    cycles: float
    runs: list[Run]


def vectors(plan: Plan, axes: Iterable[Expression], lane: Expression | None) -> int:
    """How many cover these axes."""
    return prod(
        plan.vectors_along(axis.extent) if axis is lane else plan.typical_extent(axis.extent)
        for axis in axes
    )


def gather_cycles(plan: Plan, lane: Expression) -> float:
    return THRESHOLDS.gathered_lane_cycles * plan.lanes_along(lane.extent)


def repacking(plan: Plan, tensor: Tensor, old: int, new: int) -> tuple[float, int]:
    """The cycles of a copy from one lane dimension to another, and the one that it runs along.

    It reads vectors and transposes them, or gathers if those would be nearly empty.
    """
    axes = axes_of(tensor.shape)
    gathering = vectors(plan, axes, axes[new]) * (
        gather_cycles(plan, axes[new]) + THRESHOLDS.memory_cycles
    )
    lanes = min(plan.lanes_along(axes[dimension].extent) for dimension in (old, new))
    sides = [ceil(plan.typical_extent(axes[d].extent) / lanes) for d in (old, new)]
    others = [axis for dimension, axis in enumerate(axes) if dimension not in (old, new)]
    squares = prod(sides) * vectors(plan, others, None)
    return min((squares * lanes * THRESHOLDS.repacking_cycles, old), (gathering, new))


class Costs:
    """Of one equation."""

    def __init__(self, plan: Plan, equation: Equation) -> None:
        self.plan, self.equation = plan, equation
        self.all_axes = equation.axes + equation.reduction_axes
        self.operands = set(loads_in(equation.reductions))

    @cached_property
    def _arithmetic(self) -> tuple[float, float]:
        """For a vector of terms, and for one of results."""
        equation = self.equation
        terms = walk(equation.reductions, lambda node: node.op != "load")
        tail = walk(equation.roots, lambda node: node not in equation.reductions)
        is_product = any(r.arguments[1].op == "multiply" for r in equation.reductions)
        work = [node for node in terms if node.op != "load" and node not in equation.reductions]
        return cycles_of(work) + (0 if is_product else 0.5), cycles_of(tail)

    def choice(self, lane: Expression | None) -> Choice:
        plan, equation = self.plan, self.equation
        if equation.loops:  # it has no lanes, and how much it does depends on the events
            return Choice(None, 0.0, [])
        points = vectors(plan, self.all_axes, lane)
        results = vectors(plan, equation.axes, lane)
        loading, extra, runs = 0.0, 0.0, []
        stores = [store.element for store in equation.stores if store.mode is not Mode.FLAG]
        for read in equation.loads + stores * equation.scatters:
            count = self._loads_of(read, lane) if read in self.operands else results
            loading += count / 2 * (read in self.operands)
            if lane is None or (run := self._run(read, lane, count)) is None:
                continue
            if isinstance(run, Run) and self._can_lie_as(run):
                runs.append(run)
                loading += count / 2 * (not run.is_aligned)  # it straddles two lines
            else:
                extra += count * gather_cycles(plan, lane)
        term, tail = self._arithmetic
        cycles = max(points * term, loading) if equation.reductions else 0.0
        if lane in equation.bounding_axes:
            cycles *= 1 if lane.extent is Size.ROWS else THRESHOLDS.guarded_lanes_factor
        if lane in equation.reduction_axes:
            cycles = cycles * THRESHOLDS.summed_lanes_factor + results * THRESHOLDS.joining_cycles
        # A result is written and read again, with its padding.
        memory = 2 * THRESHOLDS.memory_cycles
        if lane in equation.reduction_axes:  # a tile has its sums side by side
            memory /= plan.lanes
        elif lane is None:
            memory = memory / plan.lanes + THRESHOLDS.scalar_store_cycles
        return Choice(lane, cycles + extra + results * (tail + memory * len(stores)), runs)

    def _loads_of(self, read: Expression, lane: Expression | None) -> float:
        """The points of a tile share an operand along an axis that it does not move with."""
        plan, free = self.plan, self.equation.axes
        if read.axes.isdisjoint(self.equation.reduction_axes):
            return vectors(plan, free, lane)
        sharing = max((vectors(plan, [a], lane) for a in free if a not in read.axes), default=1)
        return vectors(plan, self.all_axes, lane) / max(1, min(sharing, THRESHOLDS.tile_side))

    def _run(self, read: Expression, lane: Expression, count: float) -> Run | str | None:
        """`None` if all lanes read one element."""
        if lane not in read.axes:
            return None
        lanes, place, index = self.plan.lanes_along(lane.extent), lane, read.arguments
        if sum(lane in part.axes for part in index) > 1 or lane not in index:
            place, block = new_axis("lane", lanes), new_axis("vector", Size("vectors"))
            if isinstance(lane.extent, int):
                block = new_axis("vector", ceil(lane.extent / lanes))
            index = substitute(read, {lane: affine([(block, lanes), (place, 1)])}).arguments
        moving = [dimension for dimension, part in enumerate(index) if place in part.axes]
        if not moving:
            return None
        if len(moving) > 1 or (start := offset_from(index[moving[0]], place, lanes)) is None:
            return "gather"
        cycles = count * gather_cycles(self.plan, lane)
        return Run(read.value, moving[0], start.is_aligned, cycles, read)

    def _can_lie_as(self, run: Run) -> bool:
        """Whether some layout that the tensor or a copy of it may get makes this a run."""
        tensor, layout = run.tensor, self.plan.layouts[run.tensor]
        if tensor in self.plan.settled and layout.lane == run.dimension:
            return run.is_aligned or layout.is_contiguous
        if tensor.role is Role.TABLE or tensor.kind is Kind.BOOL:
            return False
        is_fixed = isinstance(tensor.shape[run.dimension], int)
        return run.is_aligned or (is_fixed and (tensor.has_rows or len(tensor.shape) == 1))
