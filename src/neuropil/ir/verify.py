"""Checks that hold of equations after every pass. A failure is a bug in the compiler."""

from __future__ import annotations

from neuropil.errors import CompilerError
from neuropil.ir.equations import Equation, Exchange, Gate, Mode, Program, equations_in
from neuropil.ir.expression import REDUCTIONS, walk
from neuropil.ir.printing import show_equation
from neuropil.ir.tensor import Kind, Role, Tensor


def _require(holds: bool, rule: str, equation: Equation) -> None:
    if not holds:
        raise CompilerError("\n".join([f"broken rule: {rule}", *show_equation(equation)]))


def verify_equation(equation: Equation) -> None:
    for store in equation.stores:
        free = store.value.axes.union(*[index.axes for index in store.index])
        _require(free <= set(equation.axes), "every axis is bound", equation)
        kind = Kind.BOOL if store.mode is Mode.FLAG else store.tensor.kind
        _require(store.value.kind is kind, "a value has its tensor's kind", equation)
        if store.mode is Mode.ASSIGN:
            shape = tuple(axis.extent for axis in equation.axes)
            whole = store.index == equation.axes and shape == store.tensor.shape
            _require(whole, "an assignment covers its tensor", equation)
    for found in equation.loads:
        whole = all(index.kind is Kind.INT for index in found.arguments)
        _require(whole, "indices are whole numbers", equation)
    for found in equation.reductions:
        first = equation.reductions[0]
        same = found.value == first.value and found.arguments[0] is first.arguments[0]
        _require(same, "reductions share axes and guard", equation)
        _require(set(found.value).isdisjoint(equation.axes), "no axis is bound twice", equation)
        nested = any(inner.op in REDUCTIONS for inner in walk(found.arguments))
        _require(not nested, "reductions do not nest", equation)


def verify_program(program: Program) -> None:
    """Each equation is sound, and each computed tensor is defined exactly once."""
    receives = [s for s in program.stages if isinstance(s, Exchange) and s.kind == "receive"]
    defined = {tensor for stage in receives for tensor in stage.writes}
    for equation in program.equations:
        verify_equation(equation)
        _require(defined.isdisjoint(equation.writes), "a tensor is defined once", equation)
        defined.update(equation.writes)
    for equation in program.equations:
        known = all(t in defined for t in equation.reads if t.role is Role.COMPUTED)
        _require(known, "what is read is defined", equation)


def verify_order(program: Program) -> None:
    """Nothing is read before it is written or once overwritten, nor changed before the gate."""
    written: set[Tensor] = set()
    overwritten: set[Tensor] = set()
    for stage in program.stages:
        if isinstance(stage, Gate):
            if overwritten:
                raise CompilerError("broken rule: nothing is overwritten before the gate")
            continue
        if not isinstance(stage, Equation):
            written.update(stage.writes)
        for equation in equations_in([stage]):
            ready = all(t in written for t in equation.reads if t.role is Role.COMPUTED)
            _require(ready, "what is read has been written", equation)
            _require(overwritten.isdisjoint(equation.reads), "no read is overwritten", equation)
            written.update(equation.writes)
            overwritten.update(t.overwrites for t in equation.writes if t.overwrites)
