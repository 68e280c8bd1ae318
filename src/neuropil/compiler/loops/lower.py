"""Writes out the loops that a schedule describes. A tile is unrolled by substituting its points.

y[f] = 2 * x[f], for f < 40,     gives     for task in [first_task, end_task):
with 8 lanes and tiles of 16                   for t in this task's share of [0, 2):
                                                   y[16t + lane] = ...; y[16t + 8 + lane] = ...
                                               for t in this task's share of [2, 3):
                                                   y[16t + lane] = ...
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial, reduce
from math import ceil, prod

from neuropil.compiler.loops.addresses import Unroller
from neuropil.compiler.loops.events import add_at_events, store_at_events
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.legs import Cut, after_leg
from neuropil.compiler.loops.names import Names, Point, Range, Values
from neuropil.compiler.loops.reduction import Reduction
from neuropil.compiler.loops.scatters import scatter
from neuropil.compiler.loops.schedule import Schedule
from neuropil.compiler.loops.tail import VectorTail
from neuropil.compiler.loops.tiles import Tile, tile_runs, unit_tile
from neuropil.errors import CompilerError
from neuropil.ir.arithmetic import substitute, where
from neuropil.ir.equations import FLAGS_AT_ONCE
from neuropil.ir.expression import ORIGIN, TRUE, Expression, constant, size
from neuropil.ir.indexing import (
    affine,
    all_of,
    below,
    ceiling_divide,
    conjuncts,
    divided,
    floor_divide,
    greatest,
    least,
    minus,
    nonnegative,
    plus,
    times,
)
from neuropil.ir.loops import END_TASK, FIRST_TASK, TASKS, Item, Loop, Loops, Read, Statement, Write
from neuropil.ir.tensor import Size, Tensor

TileBody = Callable[[list[Point]], list[Statement]]
"""From the points of one tile to the statements that compute them."""
Counts = dict[Expression, Expression]
"""The counters of nested loops, outermost first, each with its count of rounds."""


def lower(kernel: Kernel, schedule: Schedule) -> Loops:
    names = Names(kernel.machine.lanes)
    reduction = Reduction(kernel, schedule.levels, names, schedule.tile)
    task = _Task(kernel, schedule, names)
    tail = VectorTail(kernel, names)

    def reduce_and_store(points: list[Point]) -> list[Statement]:
        if not kernel.equation.reductions:
            return tail.store_tile(points, [[] for _ in points])
        loops, totals = reduction.accumulate(points, reduction.neutral() * len(points))
        return loops + tail.store_tile(points, reduction.results(totals))

    scratch: tuple[Tensor, ...] = ()
    if schedule.chunk:
        sums = _PartialSums(task, reduction)
        body, scratch = sums.loops(schedule.chunk, tail), sums.tensors
    else:
        each = partial(scatter, reduction) if kernel.equation.scatters else reduce_and_store
        body = task.over_tiles(
            partial(store_at_events, reduction) if kernel.equation.loops else each
        )
    return Loops([Loop(task.number, FIRST_TASK, END_TASK, body)], scratch, names.lane)


class _Task:
    """One block of the free axes, and the loops over it."""

    def __init__(self, kernel: Kernel, schedule: Schedule, names: Names) -> None:
        self.kernel, self.schedule, self.names = kernel, schedule, names
        self.number = rest = names.counter("task", size(TASKS))
        # The digits of a task's number say which block of each axis it is.
        self.place: Point = {}
        for axis, block in reversed(schedule.block.items()):
            if axis.extent is Size.ROWS and axis is next(iter(schedule.block)):
                self.place[axis] = rest
            elif kernel.parts:
                rest, self.place[axis] = divided(rest, constant(kernel.parts))
            else:
                rest, self.place[axis] = divided(rest, ceiling_divide(size(axis.extent), block))

    def over_tiles(self, body: TileBody, but: Expression | None = None) -> list[Statement]:
        axes = [axis for axis in self.schedule.inner_order if axis is not but]
        return self._nest(self.schedule.tile, axes, {}, body)

    def over_units(self, body: TileBody) -> list[Statement]:
        """With the smallest tiles, in the order of memory."""
        return self._nest(unit_tile(self.kernel), list(self.schedule.block), {}, body)

    def _nest(
        self, tile: Tile, axes: list[Expression], outer: dict[Expression, Values], body: TileBody
    ) -> list[Statement]:
        """Loops over `axes`. `outer` has the tile's positions along the axes outside them."""
        if not axes:
            points = self._points(outer)
            return self._if_needed(points, body(points))
        axis, *inner_axes = axes
        tiles, rest = divmod(self.schedule.block[axis], tile[axis])
        if rest:
            raise CompilerError("a block must be whole tiles")
        unit = self.kernel.unit(axis)
        first = times(self.place[axis], tiles)
        lane = self.names.lane if axis is self.kernel.equation.lane else ORIGIN
        loops: list[Statement] = []
        for run, units in self._runs(axis, tile[axis]):
            counter = self.names.counter(axis.value.name, run.stop)
            vectors = [affine([(counter, tile[axis] // unit)], n) for n in range(units)]
            is_padded = axis.extent is Size.ROWS and lane is not ORIGIN
            if isinstance(axis.extent, Size) and not is_padded:
                # The last tile repeats its last point, and so stores the same value again.
                last = floor_divide(plus(size(axis.extent), -1), unit)
                vectors[1:] = [least(vector, last) for vector in vectors[1:]]
            positions = [affine([(vector, unit), (lane, 1)]) for vector in vectors]
            inner = self._nest(tile, inner_axes, {**outer, axis: positions}, body)
            loops.append(Loop(counter, *Range(first, plus(first, tiles)).within(run), inner))
        return loops

    def _if_needed(self, points: list[Point], body: list[Statement]) -> list[Statement]:
        if (needed := self.kernel.equation.needed) is TRUE:
            return body
        lane, holds = self.names.lane, []
        outer = [{lane: constant(number)} for number in (0, int(lane.high))]
        for condition in conjuncts(needed):
            margins = [substitute(condition.arguments[0], point) for point in points]
            ends = dict.fromkeys(substitute(margin, at) for margin in margins for at in outer)
            holds.append(nonnegative(reduce(greatest, ends)))
        return _only_if(self.names, all_of(holds), body)

    def _runs(self, axis: Expression, tile_size: int) -> list[tuple[Range, int]]:
        """Ranges of equal tiles along a whole axis, and the units in each of their tiles."""
        unit = self.kernel.unit(axis)
        if isinstance(axis.extent, Size):
            tiles = ceiling_divide(size(axis.extent), tile_size)
            return [(Range(ORIGIN, tiles), tile_size // unit)]
        runs = tile_runs(ceil(axis.extent / unit), tile_size // unit)
        return [(Range(constant(r.first), constant(r.first + r.tiles)), r.units) for r in runs]

    def _points(self, positions: dict[Expression, Values]) -> list[Point]:
        """The operand with the most values changes slowest: the others stay in their registers."""
        streamed = max(
            (read.axes for read in self.kernel.operands),
            key=lambda axes: prod(len(positions[axis]) for axis in positions if axis in axes),
            default=frozenset(),
        )
        axes = sorted(positions, key=lambda axis: axis not in streamed)
        points = itertools.product(*[positions[axis] for axis in axes])
        return [dict(zip(axes, point, strict=True)) for point in points]


class _PartialSums:
    """A sum in chunks: a block's sums are cleared, added to by each chunk, and then stored."""

    def __init__(self, task: _Task, reduction: Reduction) -> None:
        self.task, self.reduction, self.unroller = task, reduction, Unroller(task.kernel)
        kernel, lane, lanes = task.kernel, task.kernel.equation.lane, task.kernel.machine.lanes
        width = lanes if lane in kernel.summed else 1
        room, sums = prod(task.schedule.block.values()) * width, len(reduction.neutral())
        self.offsets = range(0, sums * room, room)
        self.scratch = Tensor("scratch", (sums * room,))
        self.totals = Tensor("totals", self.scratch.shape)
        self.tensors = (self.scratch, self.totals) if reduction.leg else (self.scratch,)
        slot = ORIGIN  # counts whole vectors
        for axis, block in task.schedule.block.items():
            inside = floor_divide(minus(axis, times(task.place[axis], block)), kernel.unit(axis))
            slot = affine([(slot, block // kernel.unit(axis)), (inside, 1)])
        self.address = affine([(slot, lanes), (task.names.lane, 1)]) if lane else slot

    def loops(self, chunk: Cut, tail: VectorTail) -> list[Statement]:
        def add_chunk(ranges: list[Range], points: list[Point]) -> list[Statement]:
            reads, cut = self._reads(self.scratch, points), ranges[: chunk.level + 1]
            loops, sums = self.reduction.accumulate(points, [r.variable for r in reads], cut)
            adding = [*reads, *loops, self._write(self.scratch, points, sums)]
            return _only_if(self.task.names, self.reduction.is_wanted(points), adding)

        def add_chunks(ranges: list[Range]) -> list[Statement]:
            if (source := self.task.kernel.event_axis) and source in self.task.kernel.free:
                return self._add_at_events(source, ranges)
            loops, part = self._parts("chunk", ranges, chunk)
            return _nested(loops, self.task.over_tiles(partial(add_chunk, part)))

        def clear(points: list[Point]) -> list[Statement]:
            return [self._write(self.scratch, points, self.reduction.neutral() * len(points))]

        def finish(points: list[Point]) -> list[Statement]:
            reads = self._reads(self.scratch, points)
            results = self.reduction.results([read.variable for read in reads])
            return [*reads, *tail.store_tile(points, results)]

        whole = [Range(ORIGIN, count) for count in self.reduction.counts]
        if self.reduction.leg:
            legs, leg = self._parts("leg", whole, self.reduction.leg)
            adding = _nested(legs, add_chunks(leg) + self._end_leg(legs))
        else:
            adding = add_chunks(whole)
        adding = _only_if(self.task.names, self.reduction.has_terms, adding)
        return self.task.over_units(clear) + adding + self.task.over_units(finish)

    def _add_at_events(self, source: Expression, ranges: list[Range]) -> list[Statement]:
        words = constant(self.task.schedule.block[source] // FLAGS_AT_ONCE)
        own = [*ranges[:-2], ranges[-2].part(self.task.place[source], words)]
        adding = partial(add_at_events, self.reduction, own, self.scratch, self._addresses)
        return self.task.over_tiles(adding, but=source)

    def _parts(self, name: str, ranges: list[Range], cut: Cut) -> tuple[Counts, list[Range]]:
        """The loops over the parts of these ranges, and the ranges of one part."""
        loops, part = {}, list(ranges)
        lengths = [constant(1)] * cut.level + [constant(cut.rounds)]
        if cut.level and (rounds := self.reduction.counts[cut.level]).op != "constant":
            # Several short sequences make one part.
            lengths[-2] = greatest(divided(lengths[-1], greatest(rounds, 1))[0], 1)
        for level, length in enumerate(lengths):
            count = ranges[level].parts(length)
            counter = self.task.names.counter(name, count)
            loops[counter], part[level] = count, ranges[level].part(counter, length)
        return loops, part

    def _end_leg(self, legs: Counts) -> list[Statement]:
        """After the last leg, the totals are back in the scratch. A single leg skips all this."""
        earlier, last = plus(*legs), plus(*legs.values(), -len(legs))

        def move(points: list[Point]) -> list[Statement]:
            totals, sums = self._reads(self.totals, points), self._reads(self.scratch, points)
            before = [where(below(0, earlier), total.variable) for total in totals]
            after = list(map(after_leg, before, [read.variable for read in sums]))
            starts = [where(below(earlier, last), rest, total) for total, rest in after]
            kept = self._write(self.totals, points, [total for total, _ in after])
            return [*totals, *sums, kept, self._write(self.scratch, points, starts)]

        once = least(last, 1)
        return _nested({self.task.names.counter("once", once): once}, self.task.over_units(move))

    def _addresses(self, points: list[Point]) -> Values:
        firsts = [self.unroller.at(point, self.address)[0] for point in points]
        return [plus(first, offset) for first in firsts for offset in self.offsets]

    def _reads(self, tensor: Tensor, points: list[Point]) -> list[Read]:
        return [self.reduction.read(tensor, address) for address in self._addresses(points)]

    def _write(self, tensor: Tensor, points: list[Point], sums: Values) -> Write:
        pairs = zip(self._addresses(points), sums, strict=True)
        return Write([Item(tensor, address, total) for address, total in pairs])


def _only_if(names: Names, condition: Expression, body: list[Statement]) -> list[Statement]:
    if condition is TRUE:
        return body
    once = where(condition, constant(1), ORIGIN)
    return _nested({names.counter("needed", once): once}, body)


def _nested(loops: Counts, body: list[Statement]) -> list[Statement]:
    for counter, count in reversed(loops.items()):
        body = [Loop(counter, ORIGIN, count, body)]
    return body
