"""Notes which runs of many flags have an event, so that their readers can skip the others.

    x:events[t, n] = v > 1       gives     the same, and x:marks[t, n // 1024] = t wherever v > 1
    for j if x:events[t, j]                for j if x:marks[t, j // 1024] == t and x:events[t, j]

Marks are never cleared. One that an earlier run has left only makes a reader look at the flags.
"""

from __future__ import annotations

from dataclasses import replace

from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import where
from neuropil.ir.equations import Equation, Mode, Store
from neuropil.ir.expression import FALSE, TRUE, Expression, load, loads_in
from neuropil.ir.indexing import all_of, floor_divide, same_index
from neuropil.ir.layout import blocked_layout
from neuropil.ir.plan import Plan
from neuropil.ir.program import Scan
from neuropil.ir.tensor import Kind, Tensor


def mark_events(plan: Plan) -> Plan:
    run = THRESHOLDS.marked_flags
    readers = [e.flags for e in plan.program.equations if e.loops and e.flags]
    searched = {read.value for read in loads_in(readers) if read.kind is Kind.BOOL}
    marks: dict[Tensor, Tensor] = {}
    for scan in (stage for stage in plan.program.stages if isinstance(stage, Scan)):
        for writer in (e for e in scan.body if searched.intersection(e.writes)):
            *outer, last = writer.axes
            if writer.lane is last and last.high >= THRESHOLDS.least_marks * run:
                shape = (*[axis.extent for axis in outer], int(last.high) // run + 1)
                marks |= {
                    flags: Tensor(f"{flags.name}:marks", shape, Kind.INT)
                    for flags in writer.writes
                    if flags in searched and plan.layouts[flags].lane == len(outer)
                }

    def mark_of(read: Expression) -> Expression:
        return load(
            marks[read.value], (*read.arguments[:-1], floor_divide(read.arguments[-1], run))
        )

    def is_marked(flags: Expression) -> Expression:
        if flags.op == "where":
            return where(flags.arguments[0], *map(is_marked, flags.arguments[1:]))
        if flags.op == "load" and flags.value in marks:
            return same_index(mark_of(flags), flags.arguments[1])
        return FALSE if flags is FALSE else TRUE

    def changed(equation: Equation) -> list[Equation]:
        stores = list(equation.stores)
        if equation.loops and equation.flags and not marks.keys().isdisjoint(equation.reads):
            guard = all_of([equation.guard, is_marked(equation.flags)])
            stores = [replace(store, guard=guard) for store in stores]
        for store in (store for store in equation.stores if store.tensor in marks):
            mark = mark_of(store.element)
            stores.append(Store(mark.value, mark.arguments, store.value, Mode.MARK))
        return [replace(equation, stores=tuple(stores))]

    layouts = {t: blocked_layout(t.shape, range(2, len(t.shape)), None, 1) for t in marks.values()}
    return plan.with_each(changed).with_layouts(layouts) if marks else plan
