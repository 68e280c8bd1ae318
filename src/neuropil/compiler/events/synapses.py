"""A state that changes only where there are events is updated there, in place.

    w[t, e] = where(x[t, source[e]] > 0, f(w[t - 1, e]), w[t - 1, e])
                      gives     w[e] = its start
                                scan: for j if x:events[t, j], for edges e from j: w[e] := f(w[e])

So it is with spike-timing plasticity. Nothing may need its earlier steps, as a gradient would.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from neuropil.compiler.events.edges import by_source, count_parts, source_index
from neuropil.compiler.events.flags import Editor, fixed_extent
from neuropil.compiler.passes.zeros import with_zeros
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import either, is_zero, logical_not, substitute, where
from neuropil.ir.equations import (
    Equation,
    Mode,
    Store,
    define,
    part_width,
    step_offsets,
    steps_from_end,
)
from neuropil.ir.expression import (
    FALSE,
    ORIGIN,
    ROW,
    ZERO,
    Expression,
    axes_of,
    load,
    loads_in,
)
from neuropil.ir.indexing import all_of, flat_position, floor_divide
from neuropil.ir.plan import Plan
from neuropil.ir.program import Scan, Stage, equations_in
from neuropil.ir.tensor import Size, Tensor


class _State(NamedTuple):
    earlier: Store
    """The copy of its last step."""
    following: Store
    is_real: Expression
    value: Expression
    """At a real step."""
    causes: list[Expression]
    """The reads of which one must not be zero, for it to change."""


def update_at_events(plan: Plan, threads: int) -> Plan:
    while (editor := Editor(plan)).sources.sparse:
        scans = [s for s in plan.program.stages if isinstance(s, Scan) and not s.backward]
        found = (
            (scan, state)
            for scan in scans
            for e in scan.body
            if (state := _state_of(editor, scan, e))
        )
        if not (first := next(found, None)):
            break
        plan = _in_place(editor, threads, *first)
    return plan


def _state_of(editor: Editor, scan: Scan, equation: Equation) -> _State | None:
    store, axes, sources = equation.stores[0], equation.axes[2:], editor.sources
    if len(equation.stores) > 1 or equation.scatters or store.value.op != "where":
        return None
    is_real, value, after_end = store.value.arguments
    causes = sources.reads_in(value)
    (unchanged,) = with_zeros([value], causes)
    earlier = sources.definitions.get(unchanged.value) if unchanged.op == "load" else None
    if not (causes and earlier and unchanged is earlier.element and after_end is ZERO):
        return None
    for cause in list(causes):
        rest = [other for other in causes if other is not cause]
        causes = rest if with_zeros([value], rest) == [unchanged] else causes
    own = [read for read in loads_in([earlier.value]) if read.value is store.tensor]
    is_state = [(step_offsets(r), r.arguments[2:]) for r in own] == [
        ((-1, -1), store.element.arguments[2:])
    ]
    is_fixed = axes and all(isinstance(axis.extent, int) for axis in axes)
    if not (is_state and is_fixed and is_real.axes <= {ROW, scan.step}):
        return None
    is_own = all(r is unchanged for r in equation.loads if r.value is earlier.tensor)
    count = fixed_extent(axes)
    is_worth_it = editor.plan.row_block <= 4 and count >= THRESHOLDS.event_edges
    for cause in causes:
        main = sources.main_read(cause)
        index = source_index(cause, _rank(main), axes)
        if not index or substitute(cause, dict.fromkeys(index.values(), ORIGIN)).axes & {*axes}:
            return None
        is_worth_it &= count >= THRESHOLDS.event_fan_in * fixed_extent(axes_of(main.value.shape))
    state = _State(earlier, store, is_real, value, causes)
    is_wanted = is_worth_it or any(map(sources.is_forced, causes))
    can_be = causes and is_own and _is_unseen(editor.plan, scan, state)
    return state if is_wanted and can_be else None


def _rank(read: Expression) -> int:
    return sum(isinstance(extent, int) for extent in read.value.shape)


def _is_last(read: Expression) -> bool:
    """Whether it reads the last step of all, or of its own row."""
    step = read.arguments[1]
    is_length = step.op == "affine" and step.value == ((1,), -1) and step.arguments[0].op == "load"
    return steps_from_end(read) == 1 or (
        is_length and step.arguments[0].value.name.startswith("lengths")
    )


def _is_unseen(plan: Plan, scan: Scan, state: _State) -> bool:
    """Whether only its own scan reads its steps, and the rest of the program at most the last."""
    earlier, following = state.earlier.tensor, state.following.tensor
    for stage in plan.program.stages:
        for equation in equations_in([stage]):
            for read in (read for read in equation.loads if read.value in (earlier, following)):
                if read.value is earlier:
                    is_fine = stage is scan and step_offsets(read) == (0, 0)
                else:
                    is_fine = earlier in equation.writes if stage is scan else _is_last(read)
                if not is_fine:
                    return False
    exchanged = (
        t for s in plan.program.stages if not isinstance(s, Equation | Scan) for t in s.reads
    )
    return {earlier, following}.isdisjoint([*plan.program.outputs.values(), *exchanged])


def _in_place(editor: Editor, threads: int, scan: Scan, state: _State) -> Plan:
    earlier, following = state.earlier.tensor, state.following.tensor
    row, step, *axes = state.following.index
    shape = (Size.ROWS, *following.shape[2:])
    held = editor.settle(Tensor(following.name, shape), len(shape) - 1)

    def from_held(node: Expression) -> Expression:
        if node.op != "load" or node.value not in (earlier, following):
            return node
        own_row, own_step, *rest = node.arguments
        element = load(held, (own_row, *rest))
        return where(substitute(state.is_real, {row: own_row, step: own_step}), element)

    def update(cause: Expression, earlier_causes: Sequence[Expression]) -> Equation:
        """Of the elements that none of the earlier causes has changed."""
        main = editor.sources.main_read(cause)
        position = flat_position(axes, [int(axis.high) + 1 for axis in axes])
        parts = count_parts(edges := fixed_extent(axes), threads)
        part = floor_divide(position, part_width(edges, parts))
        listing = by_source(axes, [], main, source_index(cause, _rank(main), axes), part, parts)
        old = load(held, (row, *axes))
        done = reduce(either, [logical_not(is_zero(other)) for other in earlier_causes], FALSE)
        (value,) = with_zeros([state.value], earlier_causes)
        value = where(done, old, substitute(value, {state.earlier.element: old}))
        cause, value, *index = listing.moved([cause, value, *axes])
        guard = all_of([state.is_real, listing.guard, editor.flags(cause, listing.dimension)])
        put = Store(held, (row, *index), value, Mode.PUT, guard)
        return Equation((row, step, listing.part, *listing.loops), (put,), loops=listing.loops)

    def replacement(equation: Equation, around: Scan | None) -> Sequence[Stage]:
        new = [] if {earlier, following} & {*equation.writes} else [equation.rewritten(from_held)]
        if around is scan and equation is scan.body[-1]:  # all that reads the old values has run
            start = substitute(state.earlier.value, {step: ORIGIN})
            editor.before.append(define(held, axes_of(shape), start))
            new += [update(cause, state.causes[:n]) for n, cause in enumerate(state.causes)]
        return new

    return editor.edited(replacement)
