"""Scalar expressions: what indices, equations and loops are made of. `ops.py` lists the operations.

Nodes are interned, so equal expressions are one object and `is` compares them. Build them with
`ir.indexing` (whole numbers and conditions) and `ir.arithmetic` (the rest), which simplify.

A load outside its tensor gives some element of it, never anything else: back ends clamp every
index that they cannot prove to be inside.
"""

from __future__ import annotations

import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from neuropil.errors import CompilerError
from neuropil.ir.ops import OPS, REDUCTIONS
from neuropil.ir.tensor import Extent, Kind, Role, Size, Tensor

UNBOUNDED = (-inf, inf)


class Family(IntEnum):
    """What an axis runs over. Axes of one family, place and extent are the same axis.

    That makes equal parts of a net equal nodes, so that they are computed once.
    """

    ROW = 0
    STEP = 1
    DIMENSION = 2  # of a tensor, and so of an ensemble
    WINDOW = 3
    REDUCED = 4  # a window's, inside a reduction
    TRANSPOSED = 5  # summed over by a gradient
    OWN = 6  # made by `new_axis`, and equal to no other


class Axis(NamedTuple):
    """The value of an axis node. Its name is for people to read."""

    name: str
    extent: Extent
    identity: tuple[int, ...]
    """Its family, and its place in that. Axes are sorted by this."""

    def __repr__(self) -> str:
        return repr((self.name, self.extent))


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
        extent: Extent = self.value.extent
        return extent

    @property
    def is_step(self) -> bool:
        """Whether it is the axis of a tensor's steps."""
        return self.op == "axis" and self.value.identity[0] is Family.STEP

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is interned too."""
        return make_node, (self.op, self.kind, self.arguments, self.value, (self.low, self.high))

    def __repr__(self) -> str:
        return f"<{self.op} {self.value!r}>"


_interned: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_own_axes = itertools.count()


def make_node(
    op: str,
    kind: Kind,
    arguments: tuple[Expression, ...] = (),
    value: Any = None,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Expression:
    """The one node with these parts, unsimplified."""
    # By its text, a constant NaN equals itself and -0.0 differs from 0.0.
    key = (op, arguments, repr(value) if op == "constant" else value)
    if (known := _interned.get(key)) is not None:
        return known
    if op not in OPS or OPS[op].arity not in (None, len(arguments)):
        raise CompilerError(f"there is no operation {op!r} of {len(arguments)} arguments")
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
    elif op == "one_lane":
        made.axes -= {value[0]}
    elif op == "transform":
        made.axes -= frozenset(value[0])
    with _interning:
        return _interned.setdefault(key, made)


@lru_cache(maxsize=1024)
def _whole_constant(value: int) -> Expression:
    return make_node("constant", Kind.INT, value=value, bounds=(value, value))


def constant(value: float) -> Expression:
    if isinstance(value, bool):
        return make_node("constant", Kind.BOOL, value=value)
    if isinstance(value, int):
        return _whole_constant(value)
    return make_node("constant", Kind.FLOAT, value=float(value))


TRUE, FALSE = constant(True), constant(False)
ZERO, ONE = constant(0.0), constant(1.0)
ORIGIN = constant(0)


def _axis(name: str, extent: Extent, *identity: int) -> Expression:
    last = inf if isinstance(extent, Size) else max(extent - 1, 0)
    return make_node("axis", Kind.INT, value=Axis(name, extent, identity), bounds=(0, last))


def new_axis(name: str, extent: Extent) -> Expression:
    """A variable that runs over `[0, extent)` and equals no other, whatever its name."""
    return _axis(name, extent, Family.OWN, next(_own_axes))


def family_axis(family: Family, extent: Extent, *place: int) -> Expression:
    stems = {Family.DIMENSION: "n", Family.WINDOW: "w", Family.REDUCED: "k", Family.TRANSPOSED: "s"}
    return _axis(stems[family] + "_".join(map(str, place)), extent, family, *place)


def axes_of(shape: Iterable[Extent]) -> tuple[Expression, ...]:
    """The usual axes of a shape, all different: `row`, `step`, `step1`, then `n0`, `n1`."""
    axes: list[Expression] = []
    dimensions = itertools.count()
    for extent in shape:
        if isinstance(extent, Size):
            family = Family.ROW if extent is Size.ROWS else Family.STEP
            place = sum(axis.extent is extent for axis in axes)
            axes.append(
                _axis(f"{extent.name.removesuffix('s')}{place or ''}", extent, family, place)
            )
        else:
            axes.append(family_axis(Family.DIMENSION, extent, next(dimensions)))
    return tuple(axes)


ROW, STEP = axes_of((Size.ROWS, Size.STEPS))


def in_order(axes: Iterable[Expression]) -> tuple[Expression, ...]:
    """As a tensor has them: rows, steps, and then the axes of fixed extent."""

    def rank(axis: Expression) -> tuple[object, ...]:
        name = axis.extent.name if isinstance(axis.extent, Size) else ""
        return isinstance(axis.extent, int), axis.value.identity, axis.high, name

    return tuple(sorted(axes, key=rank))


def size(extent: Extent) -> Expression:
    if isinstance(extent, Size):
        return make_node("size", Kind.INT, value=extent, bounds=(extent.least, inf))
    return constant(extent)


def load(tensor: Tensor, index: Iterable[Expression] = ()) -> Expression:
    # Along an extent of one there is only one element to read.
    index = tuple(ORIGIN if n == 1 else i for i, n in zip(index, tensor.shape, strict=True))
    bounds = tensor.value_range if tensor.role is Role.TABLE else UNBOUNDED
    return make_node("load", tensor.kind, index, tensor, bounds)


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
    return [node for node in walk(roots) if node.op == "load"]
