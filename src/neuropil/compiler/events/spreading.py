"""Takes a sum along a list of edges from its sources: each event is spread to its sinks.

    y[t, n] = sum(edges e to n) w[e] * x[t - d[e], source[e]]
                      gives     for j if x:events[t, j], for edges e from j:
                                    y[t + d[e], sink[e]] += w[e] * x[t, j]

With a delay for each edge, the sums wait in a ring for their steps. Threads divide the sinks, so
each sum has the order of its sources on any count of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from neuropil.compiler.events.activity import busy_part, is_busy, like, with_plain_sum
from neuropil.compiler.events.edges import by_source, count_parts, listed_by, source_index
from neuropil.compiler.events.flags import Editor, fixed_extent
from neuropil.compiler.passes.rewrites import with_gathered_weights
from neuropil.compiler.plan.leaps import parts_for_leaps
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import less, logical_not, outermost, substitute, total, where
from neuropil.ir.equations import Equation, Mode, Store, define, part_width, step_offsets
from neuropil.ir.expression import (
    FALSE,
    ONE,
    ORIGIN,
    ZERO,
    Expression,
    axes_of,
    load,
    loads_in,
    new_axis,
)
from neuropil.ir.indexing import (
    all_of,
    conjuncts,
    flat_position,
    floor_divide,
    least,
    minus,
    nonnegative,
    plus,
    times,
)
from neuropil.ir.plan import Machine
from neuropil.ir.program import Scan, Stage
from neuropil.ir.tensor import Size, Tensor


@dataclass(frozen=True)
class _EdgeSum:
    equation: Equation
    read: Expression
    """Of the source."""
    example: list[Expression]
    """Its axes of rows and of steps."""
    axes: list[Expression]
    """Those that tell one edge from another."""
    index: dict[int, Expression]
    conditions: list[Expression]
    """The parts of the guard that say which edges exist."""
    inside: Expression
    """The rest of the guard."""
    delay: Expression | None
    """Each edge's own, beyond the shortest."""
    edges: int

    @property
    def sinks(self) -> list[Expression]:
        return [axis for axis in self.axes if axis in self.equation.axes]


def spreading(
    editor: Editor, machine: Machine, equation: Equation, choice: Expression, scan: Scan | None
) -> list[Stage]:
    """Empty if it is no such sum, or too little would be gained."""
    if not (found := _edge_sum(editor, equation, choice)):
        return []
    plan, example = editor.plan, found.example
    # The plain sum takes a vector of rows at once, or of steps if no cycle runs through it.
    width = plan.lanes if example[1:] and not scan else min(plan.typical[Size.ROWS], plan.lanes)
    least_edges = THRESHOLDS.event_fan_in * width * fixed_extent(found.sinks)
    is_short = fixed_extent(equation.reduction_axes) <= THRESHOLDS.most_spread_terms
    is_worth_it = is_short and found.edges >= max(least_edges, THRESHOLDS.event_edges)
    if not (is_worth_it or editor.sources.is_forced(choice)):
        return []
    share = THRESHOLDS.busy_edges_share / width if width > 1 else None
    parts = count_parts(found.edges, machine.threads)
    if scan and width == 1 and _is_late(editor, choice, scan):
        sinks = {fixed_extent(inner.axes) for inner in scan.body if inner.reductions}
        parts = parts_for_leaps(machine, sinks)
    if found.delay is not None:
        return _with_delays(editor, parts, found, choice, scan, share)
    term = equation.stores[0].value.arguments[1]
    busy = is_busy(editor, choice, example, share) if share else FALSE
    if not share and (direct := editor.sources.undelayed(choice)) is not choice:
        term, choice = substitute(term, {choice: direct}), direct
    guard, back = all_of([found.inside, logical_not(busy)]), new_axis("back", 1)
    spread, sums = _spread(editor, parts, found, choice, term, guard, example, back, bool(scan))
    return [spread, *with_plain_sum(equation, sums, busy)]


def _is_late(editor: Editor, choice: Expression, scan: Scan) -> bool:
    """Whether all events arrive so late that the scan may well take leaps."""
    reads = [r for r in loads_in([editor.sources.undelayed(choice)]) if r.value in scan.writes]
    return all(-step_offsets(read)[1] >= THRESHOLDS.shortest_leap for read in reads)


def _edge_sum(editor: Editor, equation: Equation, choice: Expression) -> _EdgeSum | None:
    (store,), main = equation.stores, editor.sources.main_read(choice)
    (guard, term), summed = store.value.arguments, equation.reduction_axes
    example = [axis for axis in equation.axes if isinstance(axis.extent, Size)]
    rank = sum(isinstance(extent, int) for extent in main.value.shape)
    tables = [read for read in loads_in(main.arguments[-rank:]) if read.positional] if rank else []
    axes = [a for a in equation.axes + summed if any(a in read.axes for read in tables)]
    is_fixed = all(isinstance(axis.extent, int) for axis in (*axes, *summed))
    if not (is_fixed and store.tensor.has_rows and len(example) <= 2 and {*axes} & {*summed}):
        return None
    index = source_index(choice, rank, axes)
    conditions = [part for part in conjuncts(guard) if part.positional and part.axes <= {*axes}]
    inside = all_of(part for part in conjuncts(guard) if part not in conditions)
    delays = outermost(main.arguments[: len(example)], listed_by(axes))
    # The rest of the guard must not tell one edge from another, but for its delay.
    is_alike = substitute(inside, dict.fromkeys(delays, ORIGIN)).axes.isdisjoint(axes)
    if not index or len(delays) > 1 or not is_alike:
        return None
    # A term is computed when its event is sent, so it cannot read the step at which that arrives.
    others = substitute(term, {choice: load(Tensor("source", ()))})
    if delays and (delays[0].op != "load" or example[1] in others.axes):
        return None
    edges, delay = max(read.value.data.size for read in tables), next(iter(delays), None)
    return _EdgeSum(equation, main, example, axes, index, conditions, inside, delay, edges)


def _with_delays(
    editor: Editor,
    parts: int,
    found: _EdgeSum,
    choice: Expression,
    scan: Scan | None,
    share: float | None,
) -> list[Stage]:
    """The first step also spreads the events before it. Any other spreads one step's."""
    equation, delay, (row, step) = found.equation, found.delay, found.example
    assert delay is not None
    span = int(delay.high)
    back = new_axis("back", span + 1)
    age = minus(span, back)
    sent, arrival = substitute(choice, {delay: age}), plus(step, minus(delay, age))
    term = where(
        nonnegative(arrival), substitute(equation.reductions[0].arguments[1], {choice: sent})
    )
    is_due = nonnegative(minus(back, times(least(step, 1), span)))
    busy = is_busy(editor, sent, [row, step, back], share) if share else FALSE
    guard = all_of([substitute(found.inside, {delay: age}), is_due, logical_not(busy)])
    spread, sums = _spread(editor, parts, found, sent, term, guard, [row, arrival], back, True)
    calm = like(equation, "calm", sums)
    stages: list[Stage] = [spread, calm]
    if not scan:
        stages = [Scan((spread, calm), axes_of(equation.stores[0].tensor.shape)[1], backward=False)]
    if share:  # the plain sum runs while a busy step is within reach, and reads no other
        recent = Tensor(f"{equation.stores[0].tensor.name}:busy steps", (row.extent, step.extent))
        stages.append(define(recent, (row, step), total([back], where(busy, ONE, ZERO))))
        equation = equation.rewritten(None, {choice: busy_part(editor, choice, share)})
        busy = less(ZERO, load(recent, (row, step)))
    return [*stages, *with_plain_sum(equation, calm.stores[0].element, busy)]


def _spread(
    editor: Editor,
    parts: int,
    found: _EdgeSum,
    choice: Expression,
    term: Expression,
    guard: Expression,
    target: list[Expression],
    back: Expression,
    is_ring: bool,
) -> tuple[Equation, Expression]:
    """And the read of its sums. `target` is the row and step to add to."""
    equation, example, sinks = found.equation, found.example, found.sinks
    count, own = fixed_extent(sinks), flat_position(sinks, [int(axis.high) + 1 for axis in sinks])
    part = floor_divide(own, part_width(count, parts))

    # A state for each edge cannot be put in another order beforehand, so the edges take its order.
    term, is_listed = _without_gathers(editor, term), listed_by(found.axes)
    states = [read for read in loads_in([term]) if read.value.shape == (Size.ROWS, found.edges)]
    order = next((read.arguments[1] for read in states if is_listed(read.arguments[1])), None)
    listing = by_source(found.axes, found.conditions, found.read, found.index, part, parts, order)
    choice, term, sink, *target = listing.moved([choice, term, own, *target])
    guard = all_of([guard, listing.guard, editor.flags(choice, listing.dimension)])
    others = [axis for axis in equation.axes if axis not in example + sinks]
    shape = (*[axis.extent for axis in example + others], count)
    ring = 1 << int(back.high).bit_length() if is_ring else None
    sums = editor.settle(
        Tensor(f"{equation.stores[0].tensor.name}:at events", shape), len(shape) - 1, ring
    )
    loops = (back, *[a for a in equation.reduction_axes if a not in found.axes], *listing.loops)
    store = Store(sums, (*target, *others, sink), term, Mode.SPREAD, guard)
    spread = Equation((*example, *others, listing.part, *loops), (store,), loops=loops)
    *gathers, spread = with_gathered_weights(spread)
    editor.before += gathers
    return spread, load(sums, (*example, *others, own))


def _without_gathers(editor: Editor, term: Expression) -> Expression:
    """Weights that were put in the order of their sinks are read from the parameter again."""
    stores = {read: editor.sources.definitions.get(read.value) for read in loads_in([term])}
    return substitute(term, {
        read: store.at(read.arguments)
        for read, store in stores.items()
        if store and store.value.op == "load" and not store.tensor.has_rows
    })  # fmt: skip
