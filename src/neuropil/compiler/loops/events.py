"""The loops of a kernel that stores or adds only where flags are set.

y[sink[e]] += w[e], at events     gives     clear this part of y
                                            for each 64 flags, for each one that is set, for its e:
                                                read, add and write y[sink[e]]
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import cast

from neuropil.compiler.loops.addresses import safe_values
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.names import Point, Range, Values
from neuropil.compiler.loops.reduction import Body, Reduction, with_term
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.errors import CompilerError
from neuropil.ir.arithmetic import substitute
from neuropil.ir.equations import FLAGS_AT_ONCE, Mode, part_width
from neuropil.ir.expression import ORIGIN, ZERO, constant, load, size, walk
from neuropil.ir.indexing import affine, ceiling_divide, least, plus, times
from neuropil.ir.loops import Item, Loop, Prefetch, Read, Statement, Write
from neuropil.ir.tensor import Kind, Size, Tensor

_LINE = 16
"""Elements in a line of the cache."""


def store_at_events(reduction: Reduction, points: list[Point]) -> list[Statement]:
    kernel, (point,) = reduction.kernel, points
    stores, layouts = kernel.equation.stores, kernel.plan.layouts
    is_sum = stores[0].mode in (Mode.SPREAD, Mode.ADD)
    if any(reduction.masks) or reduction.outer_masks or not reduction.flags:
        raise CompilerError("the guard of a store must become loops")
    values = safe_values(kernel, [store.value for store in stores], reduction.facts)
    # The index comes from tables that the compiler made, and a ring has room for any step.
    index = safe_values(kernel, stores[-1].index, reduction.facts)

    def body(position: Point, _: bool, carried: Values) -> tuple[list[Statement], Values]:
        own, place = (reduction.unroller.at(point | position, *each) for each in (values, index))
        tensor, address = stores[-1].tensor, layouts[stores[-1].tensor].address(place)
        if stores[0].mode is Mode.PUT:
            return [Write([Item(tensor, address, own[0])])], carried
        old: Read = reduction.read(tensor, address)
        if is_sum:
            return [old, Write([Item(tensor, address, with_term(old.variable, own[0]))])], carried
        room = size(Size.EVENTS)
        end = (*place, least(old.variable, plus(room, -1)))
        pairs = zip(stores[:-1], own, strict=False)
        items = [Item(s.tensor, layouts[s.tensor].address(end), value) for s, value in pairs]
        count = Item(tensor, address, plus(least(old.variable, room), 1))
        return [old, Write([*items, count])], carried

    def ahead(kinds: slice, position: Point, bounds: Range) -> list[Statement]:
        roots = reduction.unroller.at(point | position, *values, load(stores[-1].tensor, index))
        return [loop for loop in _prefetches(reduction, roots, bounds)[kinds] if loop.body]

    def visit(each: Body, kinds: slice) -> list[Statement]:
        nodes = THRESHOLDS.unrolled_nodes + 1
        return reduction.loops(points, (), [], each, nodes, partial(ahead, kinds))[0]

    clearing = [_clear(reduction, point)] if is_sum else []
    if not _waits_in_a_large_ring(kernel):
        return clearing + visit(body, slice(None))
    # The places in the ring come from the tables, so a first pass fetches those for all events.
    return visit(lambda *_: ([], []), slice(1)) + clearing + visit(body, slice(1, None))


def _is_far(kernel: Kernel, tensor: Tensor) -> bool:
    elements = kernel.plan.layouts[tensor].elements(dict.fromkeys(kernel.plan.typical, 1))
    return elements >= THRESHOLDS.prefetched_elements


def _waits_in_a_large_ring(kernel: Kernel) -> bool:
    """Other sums are added to at every step, and so stay near."""
    tensor = kernel.equation.writes[0]
    return (kernel.plan.layouts[tensor].ring or 1) > 1 and _is_far(kernel, tensor)


def add_at_events(
    reduction: Reduction,
    ranges: list[Range],
    sums: Tensor,
    addresses: Callable[[list[Point]], Values],
    points: list[Point],
) -> list[Statement]:
    """For a sum whose flags run along its results: each event adds to its own in memory."""
    *_, latest, _, bit = reduction.counters

    def body(position: Point, _: bool, carried: Values) -> tuple[list[Statement], Values]:
        own = [point | position for point in points]
        reads = [reduction.read(sums, address) for address in addresses(own)]
        terms = [term for point in own for term in reduction.unroller.at(point, *reduction.terms)]
        pairs = zip(reads, terms, strict=True)
        items = [Item(sums, old.address, with_term(old.variable, term)) for old, term in pairs]
        return [*reads, Write(items)], carried

    def ahead(position: Point, _: Range) -> list[Statement]:
        """A block reads a short run of each step, which the processor does not foresee."""
        roots = [*reduction.terms, *[read for _, read in reduction.flags]]
        nodes = walk(
            at for point in points for at in reduction.unroller.at(point | position, *roots)
        )
        later = {latest: plus(latest, THRESHOLDS.prefetched_steps), reduction.names.lane: ORIGIN}
        lines = dict.fromkeys(
            Prefetch(read.value, substitute(read.arguments[0], later | {bit: constant(first)}))
            for read in nodes
            if read.op == "read" and read.value.has_rows and latest in read.axes
            if all(node.op != "read" for node in walk(read.arguments))  # which would go too far
            for first in range(0, FLAGS_AT_ONCE, FLAGS_AT_ONCE if read.kind is Kind.BOOL else _LINE)
        )
        return list(lines)

    return reduction.loops(points, ranges, [], body, THRESHOLDS.unrolled_nodes + 1, ahead)[0]


def _prefetches(reduction: Reduction, roots: Values, bounds: Range) -> list[Loop]:
    """Of all that one source's edges will need from tensors that are too large for the caches.

    The first loop fetches runs of memory, and the second the places that those point to. The loop
    over the edges has so many instructions for each that few of its misses overlap.
    """
    kernel, member, names = reduction.kernel, reduction.counters[-1], reduction.names
    runs: list[Statement] = []
    scattered: list[Statement] = []
    line = names.counter("line", lines := bounds.parts(constant(_LINE)))
    for read in (node for node in walk(roots) if node.op == "read" and member in node.axes):
        tensor, (address,) = read.value, read.arguments
        if not _is_far(kernel, tensor) or names.lane in address.axes:
            continue
        if any(node.op == "read" and member in node.axes for node in walk([address])):
            if kernel.equation.puts or _waits_in_a_large_ring(kernel):
                scattered.append(Prefetch(tensor, address))
        else:
            first = affine([(bounds.start, 1), (line, _LINE)])
            runs.append(Prefetch(tensor, substitute(address, {member: first})))
    return [Loop(line, ORIGIN, lines, runs), Loop(member, *bounds, scattered)]


def _clear(reduction: Reduction, point: Point) -> Statement:
    """The sums of the furthest step that these events reach, and at first of all steps up to it."""
    kernel, names, lanes = reduction.kernel, reduction.names, reduction.kernel.plan.lanes
    (store,), axes, back = kernel.equation.stores, kernel.equation.axes, kernel.equation.loops[0]
    *outer, part = axes[: axes.index(back)]
    count, span = cast(int, store.tensor.shape[-1]), int(back.high)
    width = part_width(count, int(part.high) + 1) // lanes
    vector, ahead = (
        names.counter("vector", constant(-(-count // lanes))),
        names.counter("ahead", constant(span + 1)),
    )
    first, index = times(point[part], width), [substitute(axis, point) for axis in outer]
    start = least(index[1], 1) if store.mode is Mode.ADD else ORIGIN
    if span:
        start, index[1] = times(least(index[1], 1), span), plus(index[1], ahead)
    position = affine([(vector, lanes), (names.lane, 1)])
    zero = Item(store.tensor, kernel.plan.layouts[store.tensor].address([*index, position]), ZERO)
    stop = least(plus(first, width), ceiling_divide(count, lanes))
    return Loop(ahead, start, constant(span + 1), [Loop(vector, first, stop, [Write([zero])])])
