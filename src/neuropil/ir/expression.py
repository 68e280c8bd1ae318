"""Scalar expressions: what indices, equations and loops are made of.

Nodes are interned, so equal expressions are one object and `is` compares them. Build them with
`ir.indexing` (whole numbers and conditions) and `ir.arithmetic` (the rest), which simplify.

    leaf       constant | axis | size | variable
    read       load[tensor](index...)
    index      affine[coefficients, offset](atom...) | floor_divide[n] | modulo[n] | least
               | greatest | clamp(index, last) | hash(a, b) | to_int
    condition  nonnegative(index) | less | less_equal | equal | and | or | not
    float      add | subtract | multiply | divide | power | negate | maximum | minimum | to_float
               | exp | log | ... | surrogate(value, like) | stop_gradient
    any kind   where(condition, a, b) | choose(selector, option...)
    reduction  sum[axes](guard, body) | max[axes](guard, body) | argmax[axes](guard, body, position)
    transform  transform[axes, matrices](selector, selector, element)

A load outside its tensor gives some element of it, never anything else: back ends clamp every
index that they cannot prove to be inside.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import inf
from typing import Any

from neuropil.ir.tensor import Extent, Kind, Role, Size, Tensor

REDUCTIONS = frozenset({"sum", "max", "argmax"})
UNBOUNDED = (-inf, inf)


class Expression:
    """One node. `low` and `high` bound a whole number; `axes` are those it varies along."""

    __slots__ = (
        "__weakref__", "arguments", "axes", "digest", "high", "kind", "low", "op", "positional",
        "value",
    )  # fmt: skip

    op: str
    arguments: tuple[Expression, ...]
    value: Any
    kind: Kind
    low: float
    high: float
    axes: frozenset[Expression]
    positional: bool
    """It depends on axes, sizes and tables alone, and on no data."""
    digest: int
    """Orders nodes the same way in every process."""

    @property
    def extent(self) -> Extent:
        """Of an axis."""
        extent: Extent = self.value[1]
        return extent

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is interned too."""
        return node, (self.op, self.kind, self.arguments, self.value, (self.low, self.high))

    def __repr__(self) -> str:
        return f"<{self.op} {self.value!r}>"


_interned: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def node(
    op: str,
    kind: Kind,
    arguments: tuple[Expression, ...] = (),
    value: Any = None,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Expression:
    """The one node with these parts, unsimplified."""
    # By its text, a constant NaN equals itself and -0.0 differs from 0.0.
    key = (op, arguments, repr(value) if op == "constant" else value)
    found = _interned.get(key)
    if found is not None:
        return found
    made = Expression()
    made.op, made.kind, made.arguments, made.value = op, kind, arguments, value
    made.low, made.high = bounds
    made.axes = arguments[0].axes if arguments else frozenset()
    made.positional = op != "variable" and (type(value) is not Tensor or value.role is Role.TABLE)
    digests = [zlib.crc32(f"{op}{value!r}".encode())]
    for argument in arguments:
        made.positional &= argument.positional
        digests.append(argument.digest)
        if not argument.axes <= made.axes:
            made.axes = made.axes | argument.axes
    made.digest = hash(tuple(digests))
    if op == "axis":
        made.axes = frozenset((made,))
    elif op in REDUCTIONS or op == "any":
        made.axes -= frozenset(value)
    elif op == "transform":
        made.axes -= frozenset(value[0])
    with _interning:
        return _interned.setdefault(key, made)


@lru_cache(maxsize=1024)
def _whole_constant(value: int) -> Expression:
    return node("constant", Kind.INT, value=value, bounds=(value, value))


def constant(value: float) -> Expression:
    if isinstance(value, bool):
        return node("constant", Kind.BOOL, value=value)
    if isinstance(value, int):
        return _whole_constant(value)
    return node("constant", Kind.FLOAT, value=float(value))


TRUE, FALSE = constant(True), constant(False)
ZERO, ONE = constant(0.0), constant(1.0)
ORIGIN = constant(0)


def axis(name: str, extent: Extent) -> Expression:
    """A variable that runs over `[0, extent)`."""
    last = inf if isinstance(extent, Size) else max(extent - 1, 0)
    return node("axis", Kind.INT, value=(name, extent), bounds=(0, last))


def size(extent: Extent) -> Expression:
    if isinstance(extent, Size):
        return node("size", Kind.INT, value=extent, bounds=(int(extent is Size.STEPS), inf))
    return constant(extent)


ROW, STEP = axis("row", Size.ROWS), axis("step", Size.STEPS)


def axes_of(shape: Iterable[Extent], prefix: str = "n") -> tuple[Expression, ...]:
    """The usual axes of a shape: `row`, `step`, then `n0`, `n1` and so on."""
    axes, count = [], 0
    for extent in shape:
        if isinstance(extent, Size):
            axes.append(ROW if extent is Size.ROWS else STEP)
        else:
            axes.append(axis(f"{prefix}{count}", extent))
            count += 1
    return tuple(axes)


def load(tensor: Tensor, index: Iterable[Expression] = ()) -> Expression:
    # Along an extent of one there is only one element to read.
    index = tuple(ORIGIN if n == 1 else i for i, n in zip(index, tensor.shape, strict=True))
    bounds = tensor.value_range if tensor.role is Role.TABLE else UNBOUNDED
    return node("load", tensor.kind, index, tensor, bounds)


def walk(
    roots: Iterable[Expression], descend: Callable[[Expression], bool] | None = None
) -> list[Expression]:
    """Every node once, arguments first. It does not recurse, so depth is no limit."""
    order: list[Expression] = []
    seen: set[Expression] = set()
    path: list[Expression] = []
    pending = [iter(roots)]
    while pending:
        for current in pending[-1]:
            if current not in seen:
                seen.add(current)
                if current.arguments and (descend is None or descend(current)):
                    path.append(current)
                    pending.append(iter(current.arguments))
                    break
                order.append(current)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def loads_in(roots: Iterable[Expression]) -> list[Expression]:
    return [found for found in walk(roots) if found.op == "load"]
