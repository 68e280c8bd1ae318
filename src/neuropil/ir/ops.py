"""Every operation that an expression can hold, and all that the compiler needs to know of it.

A back end has a table of its own for the code of each, and a test checks that it covers this one.
Snapshots store the names of the operations that begin in `Form.TRACED`, so those never change.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial, reduce
from typing import Any

import numpy as np

from neuropil.ir.tensor import Array, Kind

HASH_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""Shift, exclusive or, multiply: the constants are those of MurmurHash3's finalizer."""


class Form(IntEnum):
    """The stages through which an expression passes."""

    TRACED = 0
    EXPANDING = 1
    EQUATIONS = 2
    PROGRAM = 3
    PLAN = 4
    LOWERING = 5
    LOOPS = 6


@dataclass(frozen=True)
class Op:
    kind: Kind | None
    """Of the result. With `None` it is that of what the operation reads or chooses."""
    arity: int | None
    """The count of arguments, unless that is free."""
    meaning: Callable[..., Any] | None = None
    """In NumPy, of the arguments and then of the node's own value if it has one. Leaves, reads and
    reductions have none, since they depend on where they are."""
    slopes: tuple[Callable[..., Any] | None, ...] = ()
    """For each argument that gets a gradient: a rule that makes it from the result's gradient `g`,
    the result `y` and the arguments. Rules work on the `Term` of `gradient/derivatives.py`."""
    cycles: float = 0.0
    """The rough cost of one vector of results."""
    is_unbounded: bool = False
    """Ordinary arguments can give a result that is not finite."""
    first: Form = Form.EXPANDING
    last: Form = Form.LOOPS
    """It may stand in the forms from `first` to `last`."""


def _hash(left: Array, right: Array) -> Array:
    bits = (np.asarray(left, np.int64) ^ right).astype(np.uint32)
    for shift, factor in HASH_STEPS:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return np.asarray(bits >> 1, np.int64)


def _affine(*operands: Any) -> Any:
    *atoms, (coefficients, offset) = operands
    terms = zip(atoms, coefficients, strict=True)
    return sum((x if factor == 1 else x * np.int64(factor) for x, factor in terms), offset)


def _exprel(x: Array) -> Array:
    half = np.exp(x / 2)  # the result is still finite a little after `expm1` has overflowed
    large = np.where(x < 1000, half * (half / x), half * half)
    return np.where(x == 0, 1, np.where(x > 80, large, np.expm1(x) / x))


def _exprel_slope(g: Any, y: Any, x: Any) -> Any:
    """Near 0 both closed forms lose their digits, so there it is a series."""
    series: Any = 0.0
    for k in range(19, 0, -1):
        series = x * series + k / math.factorial(k + 1)
    inverse = 1.0 / x
    far = (x < 0.0).choose((x.apply("exp") - y) / x, y * (1.0 - inverse) + inverse)
    return g * (x.apply("abs") < 1.0).choose(series, far)


def _unchanged(first: Any, *_: Any) -> Any:
    return first


# An instruction reaches a back end as it is. A function is first turned into instructions, by
# `loops/functions/`. A mark steers gradients, and is dropped once they exist.
_instruction = partial(Op, Kind.FLOAT, cycles=0.5, first=Form.TRACED)
_function = partial(_instruction, last=Form.PLAN)
_mark = partial(_instruction, last=Form.EQUATIONS)
_condition = partial(Op, Kind.BOOL, first=Form.TRACED)
_index = partial(Op, Kind.INT)
_machine = partial(_instruction, first=Form.LOWERING)

OPS: dict[str, Op] = {
    # What a neuron can use.
    "add": _instruction(2, operator.add, (_unchanged, _unchanged)),
    "subtract": _instruction(2, operator.sub, (_unchanged, lambda g, y, a, b: -g)),
    "multiply": _instruction(2, operator.mul, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)),
    "divide": _instruction(
        2, np.divide, (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
        cycles=4, is_unbounded=True,
    ),
    "negate": _instruction(1, operator.neg, (lambda g, y, x: -g,)),
    "abs": _instruction(1, np.abs, (lambda g, y, x: g * x.apply("sign"),)),
    "sqrt": _instruction(1, np.sqrt, (lambda g, y, x: g * 0.5 / y,), cycles=5, is_unbounded=True),
    "sign": _function(1, np.sign),
    # A tie goes to the first. Asking the result, not the second argument, frees that one's memory.
    "maximum": _function(
        2, np.maximum,
        (lambda g, y, a, b: g.only_if(~(a < y)), lambda g, y, a, b: g.only_if(a < y)),
    ),
    "minimum": _function(
        2, np.minimum,
        (lambda g, y, a, b: g.only_if(~(y < a)), lambda g, y, a, b: g.only_if(y < a)),
    ),
    "power": _function(
        2, np.power,
        (
            lambda g, y, a, b: g * (b * a ** (b - 1.0)).zero_with(b),
            lambda g, y, a, b: g * (y * a.apply("log")).zero_with(a),
        ),
        cycles=45, is_unbounded=True,
    ),
    "exp": _function(1, np.exp, (lambda g, y, x: g * y,), cycles=8, is_unbounded=True),
    "expm1": _function(
        1, np.expm1, (lambda g, y, x: g * x.apply("exp"),), cycles=10, is_unbounded=True
    ),
    "exprel": _function(1, _exprel, (_exprel_slope,), cycles=16, is_unbounded=True),
    "log": _function(1, np.log, (lambda g, y, x: g / x,), cycles=16, is_unbounded=True),
    "log1p": _function(1, np.log1p, (lambda g, y, x: g / (1.0 + x),), cycles=20, is_unbounded=True),
    "tanh": _function(1, np.tanh, (lambda g, y, x: g * (1.0 - y * y),), cycles=14),
    "sigmoid": _function(
        1, lambda x: 1 / (1 + np.exp(-x)), (lambda g, y, x: g * (y * (1.0 - y)),), cycles=12
    ),
    "softplus": _function(
        1, lambda x: np.logaddexp(x, 0), (lambda g, y, x: g * x.apply("sigmoid"),), cycles=28
    ),
    "erf": _function(
        1, lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
        (lambda g, y, x: g * (2 / math.sqrt(math.pi) * (-(x * x)).apply("exp")),), cycles=18,
    ),
    "sin": _function(1, np.sin, (lambda g, y, x: g * x.apply("cos"),), cycles=10),
    "cos": _function(1, np.cos, (lambda g, y, x: -(g * x.apply("sin")),), cycles=10),
    "atan": _function(1, np.arctan, (lambda g, y, x: g / (1.0 + x * x),), cycles=14),
    "floor": _instruction(1, np.floor),
    "floor_quotient": _function(2, np.floor_divide, cycles=24, is_unbounded=True),
    "floor_remainder": _function(
        2, np.remainder, (_unchanged, lambda g, y, a, b: -(g * a.apply("floor_quotient", b))),
        cycles=14, is_unbounded=True,
    ),
    "where": Op(
        None, 3, np.where,
        (None, lambda g, y, c, a, b: g.only_if(c), lambda g, y, c, a, b: g.only_if(~c)),
        cycles=0.5, first=Form.TRACED,
    ),
    "less": _condition(2, operator.lt),
    "less_equal": _condition(2, operator.le),
    "equal": _condition(2, operator.eq),
    "isnan": _condition(1, np.isnan),
    "not": _condition(1, np.logical_not),
    "or": _condition(2, np.logical_or),
    "and": _condition(None, lambda *parts: reduce(np.logical_and, parts)),
    "stop_gradient": _mark(1, _unchanged),
    "surrogate": _mark(2, _unchanged, (None, _unchanged)),  # the value, and what it slopes like

    # Marks of the compiler's own. `checked(value, is_bad, shown, node)` comes from that node of a
    # traced function, which reads at a computed index or requires a condition.
    # `flows(g)` is `g != 0`, but the derivative by `g` itself takes it to hold.
    "checked": _mark(4, _unchanged, (_unchanged,), first=Form.EXPANDING, last=Form.EXPANDING),
    "flows": _condition(1, lambda g: g != 0, first=Form.EQUATIONS, last=Form.EQUATIONS),

    # Leaves, whose value says which they are, and `load[tensor](index...)`.
    "constant": Op(None, 0),
    "axis": _index(0),
    "size": _index(0),
    "load": Op(None, None, cycles=0.5, last=Form.LOWERING),

    # Whole numbers. A value in brackets is the node's own.
    "affine": _index(None, _affine),  # [coefficients, offset]
    "floor_divide": _index(1, operator.floordiv),  # [divisor]
    "modulo": _index(1, operator.mod),  # [divisor]
    "product": _index(2, operator.mul),  # with a size
    "quotient": _index(2, operator.floordiv, first=Form.PROGRAM),  # likewise
    "remainder": _index(2, operator.mod, first=Form.PROGRAM),
    "least": _index(2, np.minimum),
    "greatest": _index(2, np.maximum),
    "clamp": _index(2, lambda x, last: np.maximum(np.minimum(x, last), 0)),
    "hash": _index(2, _hash, cycles=4),
    "to_int": _index(1, lambda x: np.asarray(x).astype(np.int32).astype(np.int64)),
    "to_float": Op(Kind.FLOAT, 1, _unchanged, cycles=0.5),
    "nonnegative": Op(Kind.BOOL, 1, lambda x: x >= 0),

    # Reductions: `sum[axes](guard, term)`. An `argmax` also has the position of each term.
    "sum": Op(Kind.FLOAT, 2, None, (None, _unchanged), cycles=0.5, last=Form.LOWERING),
    "max": Op(Kind.FLOAT, 2, None, (None, _unchanged), cycles=0.5, last=Form.LOWERING),
    "argmax": _index(3, last=Form.LOWERING),

    # See `loops/transforms.py`. It turns a `transform` into `choose(selector, option...)`.
    "transform": Op(Kind.FLOAT, 3, cycles=10, first=Form.PLAN, last=Form.PLAN),
    "choose": _machine(None, last=Form.LOWERING),

    # Only in loops, where `any` is over the lanes of a vector.
    "variable": Op(None, None, first=Form.LOWERING),
    "read": Op(None, 1, first=Form.LOWERING),  # [tensor](address), which no other point writes
    "column": Op(None, None, first=Form.LOWERING),  # [n](vector..., lane): row n of their transpose
    "lane_sums": _machine(None),  # (vector...): lane n has the sum of the lanes of vector n
    "one_lane": _machine(1),  # [lane, n](vector)
    "word": _index(2, first=Form.LOWERING),  # [tensor](address, count): so many flags, as bits
    "count_bits": _index(1, first=Form.LOWERING),
    "lowest_bit": _index(1, first=Form.LOWERING),  # its place
    "without_lowest_bit": _index(1, first=Form.LOWERING),
    "with_bit": _index(3, first=Form.LOWERING),  # (bits, place, word): set, unless the word is 0
    "any": _condition(1, first=Form.LOWERING),
    "fused": _machine(3, lambda a, b, c: a * b + c),
    "exactly_fused": _machine(3, lambda a, b, c: a * b + c),
    "copy_sign": _machine(2, np.copysign),
    "round": _machine(1, np.rint),
    "two_to": _machine(1, np.exp2),
    "exponent": _machine(1, lambda x: np.frexp(x)[1] - 1),
    "mantissa": _machine(1, lambda x: np.frexp(x)[0] * 2),
    # Exact and slow, and so only where the condition holds. See `llvm/routines.py`.
    "exact_remainder": _machine(3, lambda c, a, b: np.where(c, np.fmod(a, b), a)),
    "folded_angle": _machine(
        3, lambda c, x, quarters: np.where(c, np.arcsin(np.sin(x + quarters * np.pi / 2)), x)
    ),
}  # fmt: skip

REDUCTIONS = frozenset({"sum", "max", "argmax"})


def ops_in(form: Form) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if op.first <= form <= op.last)
