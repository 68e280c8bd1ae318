"""Lays each tensor out as its equation runs, and adds the copies that its readers need.

    h[row, f, i], with rows in the lanes     gives     h lies as [row // 16, i, f, row % 16]
    h[row, f, i], with f in the lanes                  h lies as [row, i, f // 16, f % 16]

    d(x)[b, k] = sum(f) w[f, k] * d(y)[b, f]           r[f, k] = w[f, k], with k in its lanes
    with k in the lanes, where w has f                 d(x)[b, k] = sum(f) r[f, k] * d(y)[b, f]

Here `r` is a repacked copy, which usually fuses into whatever computes its source. A reader that
does not repay a copy gathers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

from neuropil.compiler.plan.costs import Costs, Run, repacking
from neuropil.compiler.plan.lanes import can_be_copied, lane_dimension
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import rewrite
from neuropil.ir.equations import Equation, define
from neuropil.ir.expression import Expression, axes_of, load
from neuropil.ir.layout import Layout, blocked_layout, fixed_dimensions
from neuropil.ir.plan import Plan
from neuropil.ir.program import Scan, Stage, replace_equations
from neuropil.ir.tensor import Role, Size, Tensor


class _Repack(NamedTuple):
    """A tensor, and the dimension that a copy of it is to have in its lanes."""

    tensor: Tensor
    dimension: int


def choose_layouts(plan: Plan) -> Plan:
    equations = plan.program.equations
    runs = {equation: Costs(plan, equation).choice(equation.lane).runs for equation in equations}
    wishes: dict[Tensor, Counter[int]] = defaultdict(Counter)
    for run in (run for each in runs.values() for run in each):
        wishes[run.tensor][run.dimension] += int(run.gather_cycles)
    for scan in (stage for stage in plan.program.stages if isinstance(stage, Scan)):
        if all(not inner.lane or inner.lane.extent is not Size.ROWS for inner in scan.body):
            for inner in (inner for inner in scan.body if inner.lane not in inner.axes):
                for tensor in inner.writes:  # or a thread would have to take a whole block of rows
                    del wishes[tensor][0]
    unaligned = {run[:2] for each in runs.values() for run in each if not run.is_aligned}
    orders = _Orders(plan, innermost_by_rank(equations), unaligned, _summed_by_rows(equations))
    layouts = dict(plan.layouts)
    for equation in equations:
        for tensor in (tensor for tensor in equation.writes if tensor not in plan.settled):
            lane = lane_dimension(equation, equation.lane)
            if lane is None and wishes[tensor]:
                ((lane, _),) = wishes[tensor].most_common(1)
            like = layouts.get(tensor.like) if tensor.like in plan.settled else None
            if like and lane in (None, like.lane) and not like.plain:
                layouts[tensor] = like
            else:
                layouts[tensor] = orders.of_result(tensor, lane, equation)
    return _with_copies(plan.with_layouts(layouts), runs, wishes, orders)


def _summed_by_rows(equations: Iterable[Equation]) -> set[Tensor]:
    """The tensors whose readers all sum them over rows, and over nothing else."""
    is_summed: dict[Tensor, bool] = {}
    for equation in equations:
        by_rows = [axis.extent for axis in equation.reduction_axes] == [Size.ROWS]
        is_summed |= {tensor: by_rows and is_summed.get(tensor, True) for tensor in equation.reads}
    return {tensor for tensor, holds in is_summed.items() if holds}


def innermost_by_rank(equations: Iterable[Equation]) -> dict[int, int]:
    """For each count of fixed dimensions, the one to put last where rows are in the lanes.

    It is one along which all neurons read the same window, as a convolution's filters do. All
    tensors of a rank follow the first such layer, so that element-wise work reads in order.
    """
    innermost: dict[int, int] = {}
    for equation in (e for e in equations if e.writes and e.writes[0].has_rows):
        windows = [read for read in equation.loads if read.value.has_rows]
        fixed = [axis for axis in equation.axes if isinstance(axis.extent, int)]
        if equation.reductions and len(windows) < len(equation.loads):
            fit = [axis for axis in fixed if all(axis not in window.axes for window in windows)]
        else:  # a transform stands for such a sum
            fit = [a for a in reversed(fixed) if equation.unrolled and a not in equation.unrolled]
        for axis in (axis for axis in fit if axis.high):
            innermost.setdefault(len(fixed), fixed.index(axis))
    return innermost


def layout_along_rows(tensor: Tensor, row_block: int, innermost: dict[int, int]) -> Layout:
    order = fixed_dimensions(tensor.shape)
    if len(order) in innermost:
        order.append(order.pop(innermost[len(order)]))
    return blocked_layout(tensor.shape, order, 0, row_block)


@dataclass(frozen=True)
class _Orders:
    """Puts the other dimensions of a tensor in order, once it has its lanes."""

    plan: Plan
    innermost: dict[int, int]
    unaligned: set[tuple[Tensor, int]]
    """The dimensions along which a reader's vectors may start at any element."""
    summed_by_rows: set[Tensor]

    def of_result(self, tensor: Tensor, lane: int | None, maker: Equation) -> Layout:
        if lane and tensor.has_rows and tensor in self.summed_by_rows and not maker.reductions:
            return self.of_copy(tensor, lane, self._with_rows(tensor, 0))
        if tensor.has_rows:
            return self._with_rows(tensor, lane)
        # As for weights, all that a vector of neurons reads lies together.
        first = [n for n, axis in enumerate(maker.axes) if axis in maker.unrolled]
        order = sorted(range(len(tensor.shape)), key=lambda d: (d not in first, d != lane))
        return blocked_layout(tensor.shape, order, lane, self.plan.lanes)

    def of_copy(self, tensor: Tensor, lane: int, source: Layout) -> Layout:
        """It is likely to be summed along the source's lanes, which so lie just outside its own."""
        if tensor.has_rows and (source.lane != 0 or (tensor, lane) in self.unaligned):
            return self._with_rows(tensor, lane)
        blocks = [self.plan.row_block if extent is Size.ROWS else 1 for extent in tensor.shape]
        blocks[lane] = self.plan.lanes
        order = sorted(source.order, key=lambda d: (d != lane, d == source.lane))
        return Layout(tensor.shape, tuple(order), tuple(blocks), lane)

    def _with_rows(self, tensor: Tensor, lane: int | None) -> Layout:
        if lane == 0:
            return layout_along_rows(tensor, self.plan.row_block, self.innermost)
        order = sorted(fixed_dimensions(tensor.shape), key=lambda dimension: dimension == lane)
        # Going down the columns of a wide matrix would take one line from each page.
        if len(order) > 1 and order[-1] == lane and (tensor, lane) not in self.unaligned:
            height, width = (cast(int, tensor.shape[dimension]) for dimension in order[-2:])
            if width >= THRESHOLDS.panel_width and height >= THRESHOLDS.panel_height:
                order[-2:] = reversed(order[-2:])
        return blocked_layout(tensor.shape, order, lane, self.plan.lanes)


def _with_copies(
    plan: Plan,
    runs: dict[Equation, list[Run]],
    wishes: dict[Tensor, Counter[int]],
    orders: _Orders,
) -> Plan:
    """Each copy is made just before the first stage that reads it, or in the scan of its source."""
    copies: dict[_Repack, Tensor] = {}
    layouts: dict[Tensor, Layout] = {}
    stages: list[Stage] = []

    def copy_if_repaid(repack: _Repack) -> list[Equation]:
        tensor, new = repack
        source = plan.layouts[tensor]
        if source.lane is None or source.lane == new or repack in copies:
            return []
        cycles, along = repacking(plan, tensor, source.lane, new)
        if cycles >= wishes[tensor][new]:
            return []
        copy = copies[repack] = Tensor(f"{tensor.name}:repacked", tensor.shape, tensor.kind)
        layouts[copy] = orders.of_copy(tensor, new, source)
        axes = axes_of(tensor.shape)
        return [replace(define(copy, axes, load(tensor, axes)), lane=axes[along])]

    def reading_copies(scan: Scan | None, equation: Equation) -> list[Equation]:
        wanted = {
            run.read: _Repack(run.tensor, run.dimension)
            for run in runs[equation]
            if can_be_copied(plan, run.tensor, equation, scan)
        }
        inside: list[Equation] = []
        for repack in wanted.values():
            if not scan or repack.tensor not in scan.writes:
                stages.extend(copy_if_repaid(repack))
            elif plan.layouts[repack.tensor].lane != 1:  # no kernel of a scan runs along the steps
                inside += copy_if_repaid(repack)
        # Rows that have been put side by side suit a sum over them better than an input does.
        if any(axis.extent is Size.ROWS for axis in equation.reduction_axes):
            inputs = [read for read in equation.loads if read.value.role is Role.INPUT]
            wanted = {read: _Repack(read.value, 0) for read in inputs} | wanted
        moved: dict[Expression, Expression] = {}
        for read in equation.loads:  # an index comes before the read that it is of
            if read in wanted and (copy := copies.get(wanted[read])):
                moved[read] = load(copy, rewrite(read.arguments, None, moved))
        return [*inside, equation.rewritten(None, moved) if moved else equation]

    for stage in plan.program.stages:
        scan = stage if isinstance(stage, Scan) else None
        (changed,) = replace_equations([stage], partial(reading_copies, scan))
        stages.append(changed)
    return plan.with_stages(stages).with_layouts(layouts)
