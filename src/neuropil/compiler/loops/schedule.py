"""Orders a kernel's loops, and cuts them into blocks that fit the caches and feed the threads.

    y[b, f] = sum(k) x[b, k] * w[f, k]     gives     for each block of (b, f):      a thread's task
                                                         for each chunk of k:       if k is long
                                                             for each tile in the block:
                                                                 for each k in the chunk: ...

No sum is ever split among threads or reordered, so their number does not change a result.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

from neuropil.compiler.loops.blocking import choose_blocking
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.legs import Cut, Level, choose_leg
from neuropil.compiler.loops.tiles import Tile, choose_tile
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.equations import FLAGS_AT_ONCE, part_width
from neuropil.ir.expression import Expression, loads_in
from neuropil.ir.indexing import floor_divide
from neuropil.ir.tensor import Size


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    block: Tile
    """Elements of each free axis in a task, in the order in which tasks are counted."""
    inner_order: list[Expression]
    """Of the loops over a block's tiles, outermost first."""
    levels: list[Level]
    chunk: Cut | None = None


def schedule(kernel: Kernel) -> Schedule:
    tile, levels = choose_tile(kernel), _levels(kernel)
    order = _free_order(kernel, tile)
    # The rows of one block are neighbours in memory, so a task takes them all, and walks them last.
    rows = [axis for axis in order if axis.extent is Size.ROWS]
    stored = [kernel.plan.layouts[tensor] for tensor in kernel.equation.writes if tensor.has_rows]
    is_blocked = kernel.equation.lane in rows or any(layout.blocks[0] > 1 for layout in stored)
    row_block = kernel.scan_rows or (kernel.plan.row_block if is_blocked else 1)
    split_rows = [axis for axis in rows if tile[axis] < row_block and is_blocked]
    least = {axis: tile[axis] for axis in order}
    least |= {axis: ceil(row_block / tile[axis]) * tile[axis] for axis in rows}
    if kernel.equation.loops:
        return Schedule(tile, least, order, levels)
    if kernel.parts:
        width = part_width(kernel.typical(kernel.free[-1]), kernel.parts)
        return Schedule(tile, least | {kernel.free[-1]: width}, order, levels)
    if (source := kernel.event_axis) and source in kernel.free:
        block = {source: _sources_in_a_block(kernel, source, least)}
        block |= {axis: least[axis] for axis in order if axis is not source}
        return Schedule(tile, block, order, levels, choose_leg(kernel, levels) or Cut(0, 1))
    # Events along rows or steps read an operand that grows with the run, so it needs chunks.
    if (
        kernel.is_sum
        and kernel.free
        and (not kernel.event_axis or kernel.is_open(kernel.event_axis))
    ):
        _, block, chunk, innermost = choose_blocking(kernel, tile, least, levels)
        if kernel.streamed_weights:  # each thread then keeps to its own, as it does in their update
            block = {axis: block[axis] for axis in sorted(block, key=rows.__contains__)}
        return Schedule(tile, block, sorted(order, key=lambda a: a is innermost), levels, chunk)
    inner_order = sorted(order, key=lambda axis: axis in split_rows)
    return Schedule(tile, _streaming_block(kernel, tile, least), inner_order, levels)


def _sources_in_a_block(kernel: Kernel, source: Expression, least: Tile) -> int:
    """Whole words of flags. Each block reads the other operands again, so it is large."""
    word_bytes = FLAGS_AT_ONCE * prod(least.values()) * kernel.float_bytes
    others = prod(ceil(kernel.typical(a) / size) for a, size in least.items() if a is not source)
    for_threads = kernel.typical(source) * others // (FLAGS_AT_ONCE * kernel.machine.threads)
    return FLAGS_AT_ONCE * max(1, min(THRESHOLDS.scratch_bytes // word_bytes, for_threads))


def _free_order(kernel: Kernel, tile: Tile) -> list[Expression]:
    """Rows first, and then from the longest stride to the shortest, as memory has them."""
    touched = [store.element for store in kernel.equation.stores] + kernel.equation.loads
    if kernel.transposed is not None:  # the side with rows in its lanes has the shorter runs
        touched.sort(key=lambda read: kernel.plan.layouts[read.value].lane != 0)
    strides = {axis: kernel.stride(touched, axis, tile[axis]) for axis in kernel.free}
    return sorted(kernel.free, key=lambda axis: (axis.extent is not Size.ROWS, -strides[axis]))


def _levels(kernel: Kernel) -> list[Level]:
    """The loops over the summed axes, outermost first."""
    levels = [level for axis in kernel.summed for level in _levels_of(kernel, axis)]
    if kernel.is_sum:  # a maximum keeps its order, which decides a tie
        reads = sorted(kernel.operands, key=lambda read: kernel.equation.lane not in read.axes)
        levels.sort(key=lambda level: -kernel.stride(reads, level.axis, level.scale))
        # The rows of a block share their lines of the cache, whichever operand has them so.
        levels.sort(key=lambda level: level.axis.extent is Size.ROWS and bool(level.rounds))
        # A loop whose length is read from a table stands inside the loops that index the table.
        indexing = {a for read in loads_in([kernel.guard]) if read.positional for a in read.axes}
        levels.sort(key=lambda level: level.axis not in indexing)
        if kernel.event_axis:
            others = [level for level in levels if level.axis is not kernel.event_axis]
            return others + _levels_of(kernel, kernel.event_axis)
    return levels


def _levels_of(kernel: Kernel, axis: Expression) -> list[Level]:
    """An axis that runs through a layout's blocks becomes two loops, to keep addresses affine."""
    if axis is kernel.event_axis:
        bits = Level(axis, 1, FLAGS_AT_ONCE)
        is_marked = floor_divide(axis, THRESHOLDS.marked_flags) in kernel.equation.nodes
        words = THRESHOLDS.marked_flags // FLAGS_AT_ONCE if is_marked else FLAGS_AT_ONCE
        is_long = axis.high >= FLAGS_AT_ONCE * min(words, THRESHOLDS.walked_words)
        if kernel.equation.loops and is_long:  # it goes by runs of words
            return [Level(axis, FLAGS_AT_ONCE * words), Level(axis, FLAGS_AT_ONCE, words), bits]
        return [Level(axis, FLAGS_AT_ONCE), bits]
    if kernel.equation.loops:
        return [Level(axis)]
    block = unit = kernel.unit(axis)
    for read in kernel.operands if kernel.is_sum or kernel.equation.scatters else ():
        layout = kernel.plan.layouts[read.value]
        for index, size in zip(read.arguments, layout.blocks, strict=True):
            if index is axis and not layout.is_contiguous:
                block = max(block, size)
    if unit < block <= axis.high:
        return [Level(axis, block), Level(axis, unit, block // unit)]
    return [Level(axis, unit)]


def _streaming_block(kernel: Kernel, tile: Tile, least: Tile) -> Tile:
    """With nothing to keep in a cache: runs of memory just long enough to be worth a task."""
    block = dict(least)
    point_cycles = kernel.cycles(kernel.plan.typical) / max(1, prod(map(kernel.typical, block)))
    for axis in reversed(least):
        if axis.extent is Size.ROWS and (kernel.in_scan or tile[axis] < block[axis]):
            break
        wanted_growth = int(THRESHOLDS.task_cycles / (point_cycles * prod(block.values()))) + 1
        blocks = ceil(kernel.typical(axis) / block[axis])
        tasks = max(1, blocks // wanted_growth)
        block[axis] *= ceil(blocks / tasks)
        if tasks > 1:  # this axis was long enough, so those outside it need not grow
            break
    return block
