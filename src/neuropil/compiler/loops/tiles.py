"""Chooses the register tile: how many points of each free axis are computed side by side.

    sum(k) f(a[m, k], b[k, n])     with a tile of 4 by 3     loads 4 + 3 values for 12 terms

That holds whatever `f` is. The search counts loads and arithmetic for each tile that fits the
registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import ceil, prod
from statistics import fmean
from typing import NamedTuple

from neuropil.compiler.loops.kernel import Kernel, cycles_of
from neuropil.compiler.rows import counts_in_class
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.expression import Expression, walk
from neuropil.ir.tensor import Kind, Size

Tile = dict[Expression, int]

VECTORS_PER_CYCLE = 2
"""A core has two units that load, and two for arithmetic."""


class Run(NamedTuple):
    """Tiles of one size along an axis."""

    first: int
    tiles: int
    units: int


def tile_runs(extent: int, units: int) -> list[Run]:
    """The whole tiles, and a smaller one for what they leave, which has code of its own."""
    whole, rest = divmod(extent, units)
    return [run for run in (Run(0, whole, units), Run(whole, 1, rest)) if run.tiles and run.units]


def unit_tile(kernel: Kernel) -> Tile:
    """The least that can be computed at once, in elements of each free axis."""
    lanes, lane = kernel.machine.lanes, kernel.equation.lane
    tile = {axis: lanes if axis in (lane, kernel.transposed) else 1 for axis in kernel.free}
    tile.update(kernel.equation.unrolled)
    is_long = kernel.tail_cycles > THRESHOLDS.long_code_cycles
    is_large = is_long or kernel.transposed or kernel.equation.unrolled
    if lane in tile and lane.extent is Size.ROWS and not is_large:
        tile[lane] = kernel.plan.row_block
    return tile


def choose_tile(kernel: Kernel) -> Tile:
    unit = unit_tile(kernel)
    lane = kernel.equation.lane
    if kernel.equation.scatters and lane in unit and isinstance(lane.extent, int):
        # Each row of a table is a miss in the caches, and its next lines come almost free.
        return unit | {lane: unit[lane] * min(ceil(lane.extent / unit[lane]), THRESHOLDS.tile_side)}
    if not kernel.equation.reductions:
        return unit if lane or kernel.equation.loops else unit | _periods(kernel)
    model = _Model(kernel)
    best = min(filter(model.fits, model.candidates()), key=model.cost, default={})
    return {axis: size * best.get(axis, 1) for axis, size in unit.items()}


def _periods(kernel: Kernel) -> Tile:
    """Over a whole period, the quotients and remainders in a reshape's index are constants."""
    divisors = [
        (node.value, node.arguments[0])
        for node in kernel.equation.nodes
        if node.op in ("floor_divide", "modulo") and node.arguments[0] in kernel.free
        if node.value * len(kernel.equation.nodes) <= THRESHOLDS.kernel_nodes // 4
        if isinstance(node.arguments[0].extent, int)
    ]
    longest = max(divisors, key=lambda divisor: divisor[0], default=None)
    return {longest[1]: longest[0]} if longest and not kernel.equation.unrolled else {}


def _tiled_axes(kernel: Kernel) -> list[Expression]:
    """With rows in the lanes a tile is large enough already, unless steps meet other steps, or
    share the work of computing an index."""
    lane, axes = kernel.equation.lane, [*kernel.free, *kernel.summed]
    steps = [a for a in axes if isinstance(a.extent, Size) and a.extent is not Size.ROWS]
    fixed = [axis for axis in axes if isinstance(axis.extent, int)]
    if lane and lane.extent is Size.ROWS:
        axes = fixed + steps * (len(steps) > 1 or bool(_computed_indices(kernel)))
    # Neurons with lists of edges, or in different phases, have too few of their terms in common.
    irregular = [n for n in walk([kernel.guard]) if n.op in ("load", "modulo") and n.positional]
    irregular += filter(None, [kernel.equation.flags])
    return [a for a in kernel.free if a in axes and all(a not in node.axes for node in irregular)]


def _computed_indices(kernel: Kernel) -> list[Expression]:
    """The whole numbers that each term has to work out from floats."""
    nodes, computed = walk(kernel.equation.reductions), dict[Expression, None]()
    for node in (node for node in nodes if node.kind is Kind.INT):
        if node.op == "to_int" or not computed.keys().isdisjoint(node.arguments):
            computed[node] = None
    return [node for node in computed if not node.axes.isdisjoint(kernel.summed)]


class _Model:
    """Its tiles count units: vectors along the lane axis, and elements along the others."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        unit, lane = unit_tile(kernel), kernel.equation.lane
        extents = {axis: kernel.typical(axis) for axis in _tiled_axes(kernel)}
        extents |= {
            a: kernel.scan_rows for a in extents if a.extent is Size.ROWS and kernel.in_scan
        }
        self.extents = {a: ceil(n / unit[a]) for a, n in extents.items() if n > unit[a]}
        self.fixed = {lane: unit[lane] // kernel.machine.lanes} if lane in unit else {}
        terms = [reduction.arguments[1] for reduction in kernel.equation.reductions]
        nodes = walk(terms, lambda node: node.op != "load")
        self.loads = [node.axes for node in nodes if node.op == "load"]
        fused = [term for term in terms if term.op == "multiply"]
        self.arithmetic = [
            (node.axes, max(cycles_of([node]), 1 / VECTORS_PER_CYCLE))
            for node in nodes
            if node.op not in ("load", "constant")
            and node.kind is not Kind.INT
            and node not in fused
        ]
        self.arithmetic += [
            (node.axes, 1 / VECTORS_PER_CYCLE) for node in _computed_indices(kernel)
        ]
        self.accumulators = len(terms)
        far = THRESHOLDS.stream_bytes / kernel.float_bytes
        self.far_axes = [
            frozenset(a for a in self.extents if kernel.stride([read], a, unit[a]) >= far)
            for read in [*kernel.operands, kernel.equation.stores[0].element]
        ]
        # Each tile goes through the flags anew, and the processor cannot foresee their branches.
        self.overhead = THRESHOLDS.event_cycles if kernel.event_axis else 0
        shares = any(axis not in axes for axis in self.extents for axes in self.loads)
        self.latency = THRESHOLDS.accumulator_latency if shares else THRESHOLDS.unshared_latency
        if prod(axis.high + 1 for axis in kernel.summed) <= THRESHOLDS.overlapped_terms:
            self.latency = 0

    def candidates(self) -> Iterator[Tile]:
        most = self.kernel.machine.registers
        yield {}
        for axes in [*[(axis,) for axis in self.extents], *itertools.combinations(self.extents, 2)]:
            for sizes in itertools.product(*map(self._sides, axes)):
                if prod(sizes) < most:
                    yield dict(zip(axes, sizes, strict=True))

    def _sides(self, axis: Expression) -> list[int]:
        sides = range(2, min(self.extents[axis], self.kernel.machine.registers) + 1)
        is_task = axis.extent is Size.ROWS and self.kernel.in_scan
        return [
            side
            for side in sides
            if side <= THRESHOLDS.addressed_points or self._has_fixed_offsets(axis, side)
            if not (is_task and self.extents[axis] % side)
        ]

    def _has_fixed_offsets(self, axis: Expression, side: int) -> bool:
        """Whether one address serves all points of a side, wherever the tile lies."""
        if isinstance(axis.extent, Size):
            return False
        length = side * self.kernel.unit(axis)
        for read in self.kernel.operands if length < axis.extent else ():
            layout = self.kernel.plan.layouts[read.value]
            if layout.lane is not None and axis in read.arguments[layout.lane].axes:
                block = layout.blocks[layout.lane]
                if not layout.is_contiguous and block % length and length % block:
                    return False
        return True

    def _runs(self, axis: Expression, units: int) -> list[Run]:
        """Where the extent is open, the last tile is as large as the others."""
        if isinstance(axis.extent, Size):
            return [Run(0, ceil(self.extents[axis] / units), units)]
        return tile_runs(self.extents[axis], units)

    def _waste(self, axis: Expression, units: int) -> float:
        """What the last tile repeats, on average over the rows and steps that the plan serves."""
        plan = self.kernel.plan
        if axis is self.kernel.equation.lane and isinstance(axis.extent, Size):
            # One example is seldom short. A batch may be, and its rows can fill the tile instead.
            is_free = axis.extent is not Size.ROWS and axis.extent not in plan.program.fixed_steps
            return (
                THRESHOLDS.step_vector_waste
                * (units - 1)
                * (is_free and plan.typical[Size.ROWS] > 1)
            )
        if axis.extent is not Size.ROWS or self.kernel.in_scan:
            return 0
        counts = counts_in_class(self.kernel.typical(axis), plan.lanes)
        return fmean(-count % units / count for count in counts)

    def _count(self, tile: Tile, axes: frozenset[Expression] | None = None) -> int:
        sizes = [*tile.items(), *self.fixed.items()]
        return prod(size for axis, size in sizes if axes is None or axis in axes)

    def fits(self, tile: Tile) -> bool:
        """The operand with the most values passes through one register; the others stay put."""
        points = self._count(tile)
        loaded = [self._count(tile, axes) for axes in self.loads]
        counts = sorted(count for count in loaded if count < points or points == 1)
        held = sum(counts[:-1]) if len(counts) == len(self.loads) else sum(counts)
        temporaries = 1 + min(len(self.arithmetic), THRESHOLDS.most_temporaries)
        return points * self.accumulators + held + temporaries <= self.kernel.machine.registers

    def _cycles(self, tile: Tile) -> float:
        """For one term of each point."""
        loads = sum(self._count(tile, axes) for axes in self.loads)
        arithmetic = sum(self._count(tile, axes) * cycles for axes, cycles in self.arithmetic)
        arithmetic += self._count(tile) * self.accumulators / VECTORS_PER_CYCLE
        limit = max(loads / VECTORS_PER_CYCLE, arithmetic, self.latency * THRESHOLDS.latency_margin)
        if weights := self.kernel.streamed_weights:
            vector_bytes = self.kernel.machine.lanes * self.kernel.float_bytes
            fetched = self._count(tile, weights.axes) * vector_bytes
            limit = max(limit, fetched / THRESHOLDS.streamed_bytes_per_cycle)
        limit += self.overhead
        return limit + (loads + 2) * THRESHOLDS.load_cycles  # the loop counts and branches

    def cost(self, tile: Tile) -> float:
        """For each point, on average over whole and smaller tiles."""
        cycles = []
        for runs in itertools.product(*[self._runs(axis, tile[axis]) for axis in tile]):
            variant = {axis: run.units for axis, run in zip(tile, runs, strict=True)}
            cycles.append(self._cycles(variant) * prod(run.tiles for run in runs))
        code = 1 + THRESHOLDS.variant_penalty * len(cycles)
        code += THRESHOLDS.point_penalty * self._count(tile)
        code += THRESHOLDS.fringe_penalty * len(
            self.kernel.equation.bounding_axes.intersection(tile)
        )
        code += sum(map(self._waste, tile, tile.values()))
        streams = max(prod(tile.get(axis, 1) for axis in axes) for axes in self.far_axes)
        code += THRESHOLDS.stream_penalty * max(streams - THRESHOLDS.free_streams, 0)
        return sum(cycles) * code / prod(self.extents[axis] for axis in tile)
