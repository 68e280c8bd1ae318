"""What each operation means, in NumPy. The interpreter and the making of tables both use it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from neuropil.ir.expression import Expression, walk
from neuropil.ir.tensor import Array, Kind, Tensor

HASH_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""Shift, exclusive or, multiply: the constants are those of MurmurHash3's finalizer."""


def _hash(left: Array, right: Array) -> Array:
    bits = (np.asarray(left, np.int64) ^ right).astype(np.uint32)
    for shift, factor in HASH_STEPS:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return np.asarray(bits >> 1, np.int64)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "power": np.power, "negate": np.negative, "abs": np.abs, "sign": np.sign,
    "maximum": np.maximum, "minimum": np.minimum, "greatest": np.maximum, "least": np.minimum,
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh,
    "sin": np.sin, "cos": np.cos, "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "less": np.less, "less_equal": np.less_equal, "equal": np.equal, "isnan": np.isnan,
    "not": np.logical_not, "or": np.logical_or, "where": np.where,
    "and": lambda *parts: reduce(np.logical_and, parts),
    "nonnegative": lambda x: x >= 0,
    "clamp": lambda x, last: np.maximum(np.minimum(x, last), 0),
    "to_int": lambda x: np.asarray(x).astype(np.int32).astype(np.int64),
    "hash": _hash,
}  # fmt: skip


def evaluate(
    roots: Sequence[Expression],
    known: Mapping[Expression, Any],
    arrays: Mapping[Tensor, Array] | None = None,
    dtype: Any = np.float64,
) -> list[Array]:
    """`known` gives the axes, sizes and reductions, as arrays that broadcast together."""
    values = dict(known)
    with np.errstate(all="ignore"):
        for current in walk(roots, lambda found: found not in known):
            if current not in values:
                arguments = [values[argument] for argument in current.arguments]
                values[current] = _operate(current, arguments, arrays or {}, dtype)
    return [np.asarray(values[root]) for root in roots]


def _operate(
    current: Expression, arguments: list[Any], arrays: Mapping[Tensor, Array], dtype: Any
) -> Any:
    match current.op:
        case "constant":
            return np.asarray(current.value, dtype if current.kind is Kind.FLOAT else None)
        case "load":
            array = arrays[current.value] if current.value.data is None else current.value.data
            if array.ndim == 1:
                return array.take(arguments[0], mode="clip")
            limits = zip(arguments, array.shape, strict=True)
            return array[tuple(np.clip(index, 0, extent - 1) for index, extent in limits)]
        case "affine":
            coefficients, offset = current.value
            terms = zip(arguments, coefficients, strict=True)
            return sum((x if factor == 1 else x * np.int64(factor) for x, factor in terms), offset)
        case "floor_divide":
            return arguments[0] // current.value
        case "modulo":
            return arguments[0] % current.value
        case "to_float":
            return np.asarray(arguments[0], dtype)
    return _OPERATIONS[current.op](*arguments)
