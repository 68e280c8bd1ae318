"""What must hold of each form after every pass. A failure is a bug in the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf
from typing import TypeVar

from neuropil.errors import CompilerError
from neuropil.ir.equations import Equation, Mode, reads_own_last_step, step_offsets, steps_from_end
from neuropil.ir.expression import FALSE, ZERO, walk
from neuropil.ir.ops import REDUCTIONS, Form, ops_in
from neuropil.ir.plan import Plan
from neuropil.ir.printing import show_equation
from neuropil.ir.program import (
    EquationSet,
    Exchange,
    Gate,
    Interface,
    Program,
    Scan,
    equations_in,
    sweeps_in,
)
from neuropil.ir.tensor import Kind, Role, Size, Tensor

AnyForm = EquationSet | Program | Plan
SomeForm = TypeVar("SomeForm", bound=AnyForm)


def _require(holds: object, rule: str, equation: Equation | None = None) -> None:
    if not holds:
        shown = show_equation(equation) if equation else []
        raise CompilerError("\n".join([f"broken rule: {rule}", *shown]))


def verify(form: AnyForm) -> None:
    if isinstance(form, EquationSet):
        _verify_definitions(form, form.equations, Form.EQUATIONS)
        return
    program = form.program if isinstance(form, Plan) else form
    received = [
        t
        for s in program.stages
        if isinstance(s, Exchange)
        for t in s.writes
        if s.kind == "receive"
    ]
    level = Form.PLAN if isinstance(form, Plan) else Form.PROGRAM
    _verify_definitions(program, program.equations, level, received)
    _verify_order(program)
    _verify_gate(program)
    if isinstance(form, Plan):
        _verify_layouts(form)


def verified(form: SomeForm) -> SomeForm:
    """For the result of a last pass. A plan must by then clear what it scatters to."""
    verify(form)
    cleared: set[Tensor] = set()
    for equation in form.program.equations if isinstance(form, Plan) else ():
        if equation.stores[0].mode is Mode.SCATTER:
            _require(equation.writes[0] in cleared, "a scatter starts from zeros", equation)
        cleared.update(_cleared_by(equation))
    return form


def verify_nothing_lost(before: AnyForm, after: AnyForm) -> None:
    """No output reads a flag, an update or a message, so only the earlier form shows their loss."""
    old, new = (form.program if isinstance(form, Plan) else form for form in (before, after))
    if (
        isinstance(new, Program)
        and isinstance(old, Program)
        and new.all_subgroups != old.all_subgroups
    ):
        return  # it has just become one part of the net
    results = {port for port in old.outputs if port.kind != "gradient"}  # an update may take those
    results -= set(old.listed)
    _require(results <= new.outputs.keys(), "a pass keeps the outputs")
    _require(
        _effects(old, False) <= _effects(new, True), "a pass keeps flags, updates and exchanges"
    )


def _effects(form: EquationSet | Program, with_idle_flags: bool) -> set[object]:
    stores = [store for equation in form.equations for store in equation.stores]
    flags = [s for s in stores if s.mode is Mode.FLAG and (with_idle_flags or s.value is not FALSE)]
    stages = form.stages if isinstance(form, Program) else ()
    return {
        *[store.index for store in flags],
        *[store.tensor.overwrites for store in stores if store.tensor.overwrites],
        *[stage for stage in stages if isinstance(stage, Exchange)],
    }


def _cleared_by(equation: Equation) -> list[Tensor]:
    return equation.writes if equation.stores[0].value is ZERO else []


def _verify_definitions(
    interface: Interface, equations: Sequence[Equation], form: Form, received: Iterable[Tensor] = ()
) -> None:
    """Each equation is sound, and each tensor comes from exactly one place."""
    defined, allowed = set(received), ops_in(form)
    cleared: set[Tensor] = set()
    for equation in equations:
        _verify_equation(equation)
        for node in equation.nodes:
            if node.op not in allowed:
                _require(False, f"{node.op!r} does not occur in this form", equation)
            if node.op == "axis" and isinstance(node.extent, Size):
                _require(node.extent in interface.all_sizes, "a run gives every extent", equation)
        again = defined.intersection(equation.writes)
        is_new = not again or equation.loops or (equation.scatters and again <= cleared)
        cleared -= again
        cleared.update(_cleared_by(equation))
        _require(is_new, "a tensor is defined once", equation)
        defined.update(equation.writes)
    _require(defined.issuperset(interface.outputs.values()), "every output is defined")
    defined.update(
        interface.inputs.values(), interface.stored.values(), interface.settings.values()
    )
    for equation in equations:
        known = all(tensor in defined or tensor.role is Role.TABLE for tensor in equation.reads)
        _require(known, "what is read is defined", equation)


def _verify_equation(equation: Equation) -> None:
    bound = equation.axes + equation.reduction_axes
    _require(len(set(bound)) == len(bound), "no axis is bound twice", equation)
    _require(equation.lane in (None, *bound), "the lanes run along an axis", equation)
    for store in equation.stores:
        free = store.value.axes.union(store.guard.axes, *[index.axes for index in store.index])
        _require(free <= set(equation.axes), "every axis is bound", equation)
        kind = Kind.BOOL if store.mode in (Mode.FLAG, Mode.MARK) else store.tensor.kind
        _require(store.value.kind is kind, "a value has its tensor's kind", equation)
        if store.mode is Mode.ASSIGN:
            shape = tuple(axis.extent for axis in equation.axes)
            whole = store.index == equation.axes and shape == store.tensor.shape
            _require(whole, "an assignment covers its tensor", equation)
    for read in equation.loads:
        whole = all(index.kind is Kind.INT for index in read.arguments)
        _require(whole, "indices are whole numbers", equation)
    for reduction in equation.reductions:
        first = equation.reductions[0]
        same = reduction.value == first.value and reduction.arguments[0] is first.arguments[0]
        _require(same, "reductions share axes and guard", equation)
        nested = any(inner.op in REDUCTIONS for inner in walk(reduction.arguments))
        _require(not nested, "reductions do not nest", equation)


def _verify_order(program: Program) -> None:
    """Nothing is read before it is written, or once it is overwritten."""
    written: set[Tensor] = set()
    overwritten: set[Tensor] = set()
    sweeps = dict(sweeps_in(program.stages))
    for place, stage in enumerate(program.stages):
        # What a sweep puts aside in one stretch, it may read in the next.
        in_sweep = equations_in(program.stages[place : sweeps.get(place, place)])
        written.update(tensor for later in in_sweep if later.puts for tensor in later.writes)
        for equation in equations_in([stage]):
            carried = stage.writes if isinstance(stage, Scan) else []
            for read in equation.loads:
                is_ready = read.value in written or read.value.role is not Role.COMPUTED
                if isinstance(stage, Scan) and read.value in carried and read.value.steps:
                    least, most = step_offsets(read)
                    nearest = least if stage.backward else -most
                    is_ready = nearest > 0 or (nearest == 0 and is_ready)
                _require(is_ready, "what is read has been written", equation)
            is_stepping = not isinstance(stage, Scan) or stage.step in equation.axes
            _require(is_stepping, "all of a scan runs along its steps", equation)
            _require(overwritten.isdisjoint(equation.reads), "no read is overwritten", equation)
            written.update(equation.writes)
            overwritten.update(equation.overwritten)
        if isinstance(stage, Exchange):
            _require(
                written.issuperset(t for t in stage.reads if t.role is Role.COMPUTED),
                "what is exchanged has been written",
            )
            written.update(stage.writes)


def _verify_gate(program: Program) -> None:
    """All checks come before the gate, and all changes after it."""
    has_passed = False
    for stage in program.stages:
        has_passed |= isinstance(stage, Gate)
        for equation in equations_in([stage]):
            if equation.overwritten:
                _require(has_passed, "nothing stored changes before the gate", equation)
            elif any(store.mode is Mode.FLAG for store in equation.stores):
                _require(not has_passed, "checks come before the gate", equation)


def _verify_layouts(plan: Plan) -> None:
    scans = {t: s for s in plan.program.stages if isinstance(s, Scan) for t in s.writes}
    for stage in plan.program.stages:
        if isinstance(stage, Scan) and stage.leap:
            for read in stage.reads_across_parts():
                needed = max(map(abs, step_offsets(read))) + stage.leap.steps
                _require(needed <= (plan.layouts[read.value].ring or inf), "a ring outlasts a leap")
        for equation in equations_in([stage]):
            for tensor in equation.reads + equation.writes:
                has_layout = tensor in plan.layouts and plan.layouts[tensor].shape == tensor.shape
                _require(has_layout, "every tensor has a layout of its shape", equation)
            for read in equation.loads:
                if ring := plan.layouts[read.value].ring:
                    is_kept = steps_from_end(read, scans[read.value].backward) <= ring
                    if scans[read.value] is stage:
                        is_kept = max(map(abs, step_offsets(read))) < ring + reads_own_last_step(
                            equation, read
                        )
                    _require(is_kept, "a ring still holds what is read from it", equation)
