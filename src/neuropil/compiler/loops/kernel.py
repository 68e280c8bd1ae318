"""One fused equation, with the facts that scheduling and lowering both need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import cast

from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.equations import Equation, Mode
from neuropil.ir.expression import Expression, loads_in, walk
from neuropil.ir.indexing import terms_of
from neuropil.ir.ops import OPS
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.program import Scan, equations_in
from neuropil.ir.tensor import Kind, Size, Sizes, Tensor, concrete_shape


def cycles_of(nodes: list[Expression]) -> float:
    """A rough cost of one vector of each. Loads and choices of whole numbers count as free."""
    return sum(
        OPS[node.op].cycles for node in nodes if node.kind in (Kind.FLOAT, OPS[node.op].kind)
    )


@dataclass(frozen=True, eq=False)
class Kernel:
    equation: Equation
    plan: Plan
    machine: Machine
    step: Expression | None
    """In a scan, the axis that it runs along. Each call of the kernel then takes one step."""
    scan_rows: int = 0
    """In a scan, the rows of a task. They are the same in all of its kernels."""
    backward: bool = False
    parts: int = 0
    """In a scan's leaps, a row's tasks. They divide the last free axis, and some may be empty."""

    def typical(self, axis: Expression) -> int:
        return self.plan.typical_extent(axis.extent)

    def is_open(self, axis: Expression) -> bool:
        """Whether a run may bring far more of it than is typical. Few rows have their own plans."""
        if axis.extent is Size.ROWS:
            return self.typical(axis) >= THRESHOLDS.assumed_rows
        return isinstance(axis.extent, Size)

    @property
    def in_scan(self) -> bool:
        return self.step is not None

    @property
    def is_sum(self) -> bool:
        return {reduction.op for reduction in self.equation.reductions} == {"sum"}

    def unit(self, axis: Expression) -> int:
        """The elements of an axis that one instruction takes."""
        return self.machine.lanes if axis is self.equation.lane else 1

    def stride(self, reads: Sequence[Expression], axis: Expression, scale: int) -> int:
        """How far the first of `reads` that moves with `axis` does so, if that grows by `scale`."""
        for read in reads:
            layout = self.plan.layouts[read.value]
            strides = layout.strides(self.plan.typical)
            for index, block, stride in zip(read.arguments, layout.blocks, strides, strict=True):
                if axis in index.axes:
                    distance = abs(terms_of(index)[0].get(axis, 1)) * scale
                    return stride * (distance // block) if distance >= block else distance
        return 0

    @cached_property
    def tensors(self) -> list[Tensor]:
        """In the order of the kernel's arguments."""
        return list(dict.fromkeys(self.equation.reads + [s.tensor for s in self.equation.stores]))

    @cached_property
    def summed(self) -> tuple[Expression, ...]:
        """The axes that one thread runs through in order, because their results meet."""
        if self.equation.loops:
            return tuple(axis for axis in self.equation.loops if axis is not self.step)
        if not self.equation.scatters or self.equation.puts:  # of puts that meet, any may win
            return self.equation.reduction_axes
        index = self.equation.stores[0].index
        return tuple(axis for axis in self.equation.axes if axis not in index)

    @cached_property
    def free(self) -> tuple[Expression, ...]:
        bound = (*self.summed, self.step)
        return tuple(axis for axis in self.equation.axes if axis not in bound)

    @property
    def guard(self) -> Expression:
        return self.equation.guard

    @cached_property
    def event_axis(self) -> Expression | None:
        """The axis along which it visits only the flags that are set. Most often it is summed."""
        reads = loads_in([self.equation.flags]) if self.equation.flags else []
        flags = next((read for read in reads if read.kind is Kind.BOOL), None)
        return flags and flags.arguments[self.plan.layouts[flags.value].lane or 0]

    @cached_property
    def operands(self) -> list[Expression]:
        """The loads inside the loops over `summed`."""
        return self.equation.loads if self.equation.scatters else loads_in(self.equation.reductions)

    @cached_property
    def streamed_weights(self) -> Expression | None:
        """A large operand that only a few rows share, each taking it a vector at a time."""
        rows = [axis for axis in self.free if axis.extent is Size.ROWS]
        if not rows or self.is_open(rows[0]) or self.in_scan or self.event_axis:
            return None
        if self.typical(rows[0]) < THRESHOLDS.sharing_rows or self.equation.lane is rows[0]:
            return None
        others = {*self.free, self.equation.lane} - {rows[0]}
        for read in self.operands:
            if read.kind is Kind.FLOAT and not read.value.has_rows and others <= read.axes:
                size = self.plan.layouts[read.value].elements() * self.float_bytes
                if size > self.machine.first_cache:
                    return read
        return None

    @cached_property
    def short_runs(self) -> list[Expression]:
        """In a scan, the elements that it touches of sequences with little for each row and step.

        The processor does not foresee so many streams, least of all backward.
        """
        if self.equation.lane not in self.free[1:] or self.step is None or self.equation.scatters:
            return []
        assigned = [s.element for s in self.equation.stores if s.mode is Mode.ASSIGN]
        return [
            read
            for read in dict.fromkeys([*self.equation.loads, *assigned])
            if read.arguments[1:2] == (self.step,) and self.equation.lane in read.axes
            if read not in self.operands and not loads_in(read.arguments)
            if not (layout := self.plan.layouts[read.value]).ring and layout.lane
            if layout.strides(self.plan.typical)[1] * self.float_bytes <= THRESHOLDS.foreseen_bytes
        ]

    @cached_property
    def transposed(self) -> Expression | None:
        """The axis in the lanes of an output, where that is not the kernel's own."""
        return next(iter(self.plan.transposed_axes(self.equation)), None)

    @property
    def float_bytes(self) -> int:
        return 8 if self.equation.reads_settings else self.machine.float_bytes

    @cached_property
    def term_cycles(self) -> float:
        nodes = walk(self.equation.reductions)
        is_product = any(node.op == "multiply" for node in nodes) and len(self.operands) == 2
        return THRESHOLDS.product_cycles if is_product else cycles_of(nodes)

    @cached_property
    def tail_cycles(self) -> float:
        nodes = walk(self.equation.roots, lambda node: node not in self.equation.reductions)
        return cycles_of(nodes) + len(self.equation.stores)

    def cycles(self, sizes: Sizes) -> float:
        """A rough cost of one call, to tell whether it is worth sharing among threads."""
        points = prod(concrete_shape([axis.extent for axis in self.free], sizes))
        terms = prod(concrete_shape([axis.extent for axis in self.summed], sizes))
        lanes = self.machine.lanes if self.equation.lane else 1
        if self.equation.loops:
            return self._cycles_at_events(sizes)
        if self.event_axis:
            terms = ceil(terms * THRESHOLDS.busy_share)
        tail = self.tail_cycles * (terms if self.equation.scatters else 1)
        return points * (terms * self.term_cycles + tail) / lanes

    def _cycles_at_events(self, sizes: Sizes) -> float:
        """Each part scans all flags. The parts share the edges, and the sums to be cleared."""
        tables = [tensor.data.size for tensor in self.tensors if tensor.data is not None]
        *counts, parts = concrete_shape([axis.extent for axis in self.free], sizes)
        (flags,) = concrete_shape([cast(Expression, self.event_axis).extent], sizes)
        work = max(tables, default=0) * THRESHOLDS.assumed_activity * (1 + self.tail_cycles / 4)
        return prod(counts) * (work + parts * flags / self.machine.lanes)

    def calls(self, sizes: Sizes) -> int:
        return concrete_shape([self.step.extent], sizes)[0] if self.step else 1

    def tasks(self, block: Sequence[int], sizes: Sizes) -> int:
        """How many there are, if each takes that much of each free axis."""
        extents = concrete_shape([axis.extent for axis in self.free], sizes)
        counts = [-(-extent // size) for extent, size in zip(extents, block, strict=True)]
        return prod(counts[:-1]) * self.parts if self.parts else prod(counts)

    def signature(self) -> str:
        """Equal for kernels that compile to the same code, whatever their tensors are called."""
        equation, layouts = self.equation, self.plan.layouts
        slots = {tensor: number for number, tensor in enumerate(self.tensors)}
        nodes = dict.fromkeys(
            [*equation.axes, *equation.reduction_axes, *equation.nodes, *walk([equation.needed])]
        )
        numbers = {node: number for number, node in enumerate(nodes)}
        parts: list[object] = [self.machine, self.plan.row_block, self.plan.program.all_sizes]
        parts += [
            self.scan_rows,
            self.parts,
            self.backward,
            *map(self.typical, (*equation.axes, *equation.reduction_axes)),
        ]
        parts += [
            len(equation.axes),
            len(equation.loops),
            *[a and numbers[a] for a in (self.step, equation.lane, equation.needed)],
        ]
        parts += [(t.kind, t.role, self.machine.item_bytes(t), layouts[t]) for t in self.tensors]
        for node in numbers:
            value = node.value
            if node.op == "load":
                value = slots[value], node.low, node.high
            elif node.op == "transform":  # two axes can have one name, so their numbers count too
                value = value, [numbers.get(place) for place in value[0]]
            parts.append((node.op, value, [numbers[argument] for argument in node.arguments]))
        for store in equation.stores:
            roots = [numbers[root] for root in (store.value, store.guard, *store.index)]
            parts.append((slots[store.tensor], store.mode, roots))
        return repr(parts)


def kernels_of(plan: Plan, machine: Machine) -> Iterator[Kernel]:
    """In order, leaving out those over no points, as for the weights of an empty list of edges."""
    for stage in plan.program.stages:
        scan = stage if isinstance(stage, Scan) else None
        step, rows = (scan.step, scan_rows(plan, machine, scan)) if scan else (None, 0)
        for equation in equations_in([stage]):
            along = [equation.lane, *plan.transposed_axes(equation)]
            lanes = min([machine.lanes, *[plan.lanes_along(axis.extent) for axis in along if axis]])
            if all(axis.extent for axis in equation.axes):
                parts = scan.leap.parts if scan and scan.leap and equation in scan.parted else 0
                yield Kernel(
                    equation,
                    plan,
                    replace(machine, lanes=lanes),
                    step,
                    rows,
                    bool(scan and scan.backward),
                    parts,
                )


def scan_rows(plan: Plan, machine: Machine, scan: Scan) -> int:
    """Few, so that each thread can take some, unless the weights would not stay in its cache."""
    lanes = [equation.lane.extent for equation in scan.body if equation.lane]
    if Size.ROWS in lanes or any(plan.layouts[tensor].blocks[0] > 1 for tensor in scan.writes):
        return plan.row_block
    weights = sum(plan.layouts[tensor].elements() for tensor in scan.reads if not tensor.has_rows)
    if weights * machine.float_bytes > machine.second_cache:
        return min(plan.typical[Size.ROWS], 4 * THRESHOLDS.scan_rows)
    return min(-(-plan.typical[Size.ROWS] // 2), THRESHOLDS.scan_rows)
