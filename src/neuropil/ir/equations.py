"""Equations: pure definitions of whole tensors, element by element.

y[row, f, i] = sum(c, u) w[f, c, u] * x[row, c, i + u]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import inf

from neuropil.ir.arithmetic import rewrite, substitute
from neuropil.ir.expression import (
    TRUE,
    UNBOUNDED,
    Expression,
    axes_of,
    constant,
    load,
    loads_in,
    size,
    walk,
)
from neuropil.ir.indexing import conjuncts, minus, plus
from neuropil.ir.ops import REDUCTIONS
from neuropil.ir.request import Fault
from neuropil.ir.tensor import Kind, Role, Tensor

FAULTS = Tensor("faults", (3,), Kind.INT, Role.FAULTS)
"""A flag for each bit of `Fault`."""


FLAGS_AT_ONCE = 64
"""A kernel reads so many bytes of a tensor of conditions as the bits of one word."""


class Mode(Enum):
    ASSIGN = "="  # each element once; the index is the equation's axes
    SCATTER = "+="  # the tensor starts as zeros, and the index may repeat
    PUT = ":="  # only the elements at the index change; where it repeats, any value wins
    FLAG = "|="  # raises the flag at the index if the condition holds anywhere
    # Only plans for the CPU have these. `compiler/events/` describes them.
    SPREAD = "+>"  # a scatter in parts, which clears its own tensor and may add to later steps
    ADD = "+>>"  # the same, but it clears only at the first step, since its reader does it later
    CLEAR = "=>"  # assigns zero to what the equation has just read
    MARK = "?="  # stores the step, if the condition holds at any point with this index
    APPEND = "<<"  # at the end of a list, whose count the equation's last store keeps


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    index: tuple[Expression, ...]
    value: Expression
    mode: Mode = Mode.ASSIGN
    guard: Expression = TRUE
    """Where it is made at all. An equation's stores share it. It has flags, or is true."""

    def at(self, index: Sequence[Expression]) -> Expression:
        """What is assigned to that element."""
        return substitute(self.value, dict(zip(self.index, index, strict=True)))

    @property
    def element(self) -> Expression:
        """The load that reads back what is stored."""
        return load(self.tensor, self.index)


@dataclass(frozen=True, eq=False)
class Equation:
    """Stores made at every point of `axes`. Their reductions share axes and guard, and do not nest.

    Until fusion, a reduction is the whole of its store's value.
    """

    axes: tuple[Expression, ...]
    stores: tuple[Store, ...]
    conditional: bool = False
    """Where its result goes unused, its operands may not be finite."""
    subgroup: int | None = None
    """The part of the net that computes it, unless every part does."""
    lane: Expression | None = None
    """The axis, free or summed, that runs along a vector. `plan/lanes.py` chooses it."""
    fused: tuple[str, ...] = ()
    """The names of all that it computes, stored or not, if it was merged from several."""
    needed: Expression = TRUE
    """Where this does not hold, nothing reads the results. `plan/triangles.py` finds it."""
    loops: tuple[Expression, ...] = ()
    """If its stores have a guard: the axes that one thread runs through, outermost first."""

    @cached_property
    def roots(self) -> list[Expression]:
        return [root for store in self.stores for root in (store.value, store.guard, *store.index)]

    @cached_property
    def nodes(self) -> list[Expression]:
        return walk(self.roots)

    @cached_property
    def loads(self) -> list[Expression]:
        return [node for node in self.nodes if node.op == "load"]

    @cached_property
    def reductions(self) -> list[Expression]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @property
    def reduction_axes(self) -> tuple[Expression, ...]:
        return self.reductions[0].value if self.reductions else ()

    @property
    def guard(self) -> Expression:
        return self.reductions[0].arguments[0] if self.reductions else self.stores[0].guard

    @cached_property
    def flags(self) -> Expression | None:
        """The part of its guard that reads a tensor of conditions."""
        for part in conjuncts(self.guard):
            if any(read.kind is Kind.BOOL for read in loads_in([part])):
                return part
        return None

    @cached_property
    def bounding_axes(self) -> frozenset[Expression]:
        """Those along which the guard leaves other terms, and not just all of them or none."""
        parts = [part for part in conjuncts(self.guard) if part is not self.flags]
        bounds = [part.axes for part in parts if not part.axes.isdisjoint(self.reduction_axes)]
        return frozenset().union(*bounds)

    @cached_property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(node.value for node in self.loads))

    @cached_property
    def writes(self) -> list[Tensor]:
        return [store.tensor for store in self.stores if store.mode not in (Mode.FLAG, Mode.CLEAR)]

    @cached_property
    def overwritten(self) -> list[Tensor]:
        """The stored tensors that it changes."""
        return [tensor.overwrites for tensor in self.writes if tensor.overwrites]

    @cached_property
    def reads_settings(self) -> bool:
        """Such an equation is computed in float64."""
        return any(tensor.role is Role.SETTINGS for tensor in self.reads)

    @property
    def scatters(self) -> bool:
        """Whether it stores at a computed index, by adding or by putting."""
        return self.stores[0].mode not in (Mode.ASSIGN, Mode.FLAG)

    @property
    def puts(self) -> bool:
        return self.stores[0].mode is Mode.PUT

    @cached_property
    def unrolled(self) -> dict[Expression, int]:
        """The axes that select a transform's element, each with the count of those."""
        return {
            axis: len(matrix)
            for node in self.nodes
            if node.op == "transform"
            for selector, matrix in zip(node.arguments, node.value[1], strict=False)
            for axis in selector.axes
        }

    def with_axes(self, axes: tuple[Expression, ...]) -> Equation:
        """The same, with its axes renamed."""
        if axes == self.axes:
            return self
        names = dict(zip(self.axes, axes, strict=True))
        lane = self.lane and names.get(self.lane, self.lane)
        return replace(self.rewritten(None, names), axes=axes, lane=lane)

    def rewritten(
        self,
        change: Callable[[Expression], Expression] | None = None,
        replaced: Mapping[Expression, Expression] | None = None,
    ) -> Equation:
        """With `arithmetic.rewrite` applied to every value and index."""
        new = rewrite(self.roots, change, replaced)
        if new == self.roots:
            return self
        roots = iter(new)
        stores = [
            replace(
                store,
                value=next(roots),
                guard=next(roots),
                index=tuple([next(roots) for _ in store.index]),
            )
            for store in self.stores
        ]
        return replace(self, stores=tuple(stores))

    def reading(self, copies: Mapping[Tensor, Tensor]) -> Equation:
        """With each of these tensors read from its copy."""
        if copies.keys().isdisjoint(self.reads):
            return self

        def moved(node: Expression) -> Expression:
            is_copied = node.op == "load" and node.value in copies
            return load(copies[node.value], node.arguments) if is_copied else node

        return self.rewritten(moved)


def flag(fault: Fault, condition: Expression) -> Store:
    return Store(FAULTS, (constant(fault.bit_length() - 1),), condition, Mode.FLAG)


def define(
    tensor: Tensor, axes: tuple[Expression, ...], value: Expression, subgroup: int | None = None
) -> Equation:
    return Equation(axes, (Store(tensor, axes, value),), subgroup=subgroup)


def part_width(count: int, parts: int) -> int:
    """Of each thread's share of so many elements. It is whole vectors and whole lines of cache."""
    return -(-count // (parts * FLAGS_AT_ONCE)) * FLAGS_AT_ONCE


def reads_own_last_step(equation: Equation, read: Expression) -> bool:
    """Whether an element is read only by the very point that replaces it, a step later."""
    modes = {store.mode for store in equation.stores}
    is_plain = not equation.reductions and modes <= {Mode.ASSIGN, Mode.MARK, Mode.CLEAR}
    if (
        not is_plain
        or read.value not in equation.writes
        or step_offsets(read) not in ((-1, -1), (1, 1))
    ):
        return False
    own = load(read.value, equation.axes).arguments
    return (read.arguments[0], read.arguments[2:]) == (own[0], own[2:])


def step_offsets(read: Expression) -> tuple[float, float]:
    """The least and the most steps ahead that a load reads. Often they are infinite."""
    if read.value.steps is None:
        return UNBOUNDED
    (step,) = axes_of([read.value.steps])
    offset = minus(read.arguments[1], step)
    return offset.low, offset.high


def reads_this_step(read: Expression) -> bool:
    """Whether it may."""
    least, most = step_offsets(read)
    return least <= 0 <= most


def steps_from_end(read: Expression, backward: bool = False) -> float:
    """How many of a scan's last steps hold all that a load reads. Usually that is infinite."""
    assert read.value.steps is not None
    step = read.arguments[1]
    distance = plus(step, 1) if backward else minus(size(read.value.steps), step)
    is_fixed = distance.positional and all(node.op != "size" for node in walk([distance]))
    return distance.high if is_fixed else inf
