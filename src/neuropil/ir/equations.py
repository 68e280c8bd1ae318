"""Equations: pure definitions of whole tensors, element by element.

    y[row, f, i] = sum(c, u) w[f, c, u] * x[row, c, i + u]

They are a set, not a sequence. They may form a cycle through reads of other steps, which
`compiler.order` turns into a `Scan`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Literal

from neuropil.ir.arithmetic import rewrite
from neuropil.ir.expression import REDUCTIONS, Expression, constant, load, walk
from neuropil.ir.request import Fault, Port, StoredKey
from neuropil.ir.tensor import Kind, Role, Tensor

FAULTS = Tensor("faults", (3,), Kind.INT, Role.FAULTS)
"""A flag for each bit of `Fault`."""


class Mode(Enum):
    ASSIGN = "="  # each element once; the index is the equation's axes
    SCATTER = "+="  # the tensor starts as zeros, and the index may repeat
    FLAG = "|="  # raises the flag at the index if the condition holds anywhere


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    index: tuple[Expression, ...]
    value: Expression
    mode: Mode = Mode.ASSIGN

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
    """The axis, free or summed, that runs along a vector. `compiler.lanes` chooses it."""
    fused: tuple[str, ...] = ()
    """The names of all that it computes, stored or not, if it was merged from several."""

    @cached_property
    def roots(self) -> list[Expression]:
        return [root for store in self.stores for root in (store.value, *store.index)]

    @cached_property
    def nodes(self) -> list[Expression]:
        return walk(self.roots)

    @cached_property
    def loads(self) -> list[Expression]:
        return [found for found in self.nodes if found.op == "load"]

    @cached_property
    def reductions(self) -> list[Expression]:
        return [found for found in self.nodes if found.op in REDUCTIONS]

    @property
    def reduction_axes(self) -> tuple[Expression, ...]:
        return self.reductions[0].value if self.reductions else ()

    @cached_property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(found.value for found in self.loads))

    @cached_property
    def writes(self) -> list[Tensor]:
        return [store.tensor for store in self.stores if store.mode is not Mode.FLAG]

    @property
    def scatters(self) -> bool:
        return self.stores[0].mode is Mode.SCATTER

    @cached_property
    def unrolled(self) -> dict[Expression, int]:
        """The axes that select a transform's element, each with the count of those."""
        return {
            axis: len(matrix)
            for found in self.nodes
            if found.op == "transform"
            for selector, matrix in zip(found.arguments, found.value[1], strict=False)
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
            replace(store, value=next(roots), index=tuple([next(roots) for _ in store.index]))
            for store in self.stores
        ]
        return replace(self, stores=tuple(stores))


def flag(fault: Fault, condition: Expression) -> Store:
    return Store(FAULTS, (constant(fault.bit_length() - 1),), condition, Mode.FLAG)


def define(
    tensor: Tensor, axes: tuple[Expression, ...], value: Expression, subgroup: int | None = None
) -> Equation:
    return Equation(axes, (Store(tensor, axes, value),), subgroup=subgroup)


@dataclass(frozen=True, eq=False)
class Scan:
    """A loop over steps. Its equations run in order for one step, and then for the next."""

    body: tuple[Equation, ...]
    backward: bool

    @property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for inner in self.body for tensor in inner.reads))

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for inner in self.body for tensor in inner.writes]


@dataclass(frozen=True, eq=False)
class Gate:
    """Ends the run if a flag is up. Nothing stored is overwritten before it."""

    @property
    def reads(self) -> list[Tensor]:
        return []

    writes = reads


@dataclass(frozen=True, eq=False)
class Exchange:
    """Native code returns here, and one of the methods of `backends.protocol.Peers` is called."""

    kind: Literal["start_sums", "finish_sums", "send", "receive", "merge_faults"]
    tensors: tuple[Tensor, ...] = ()
    subgroup: int = 0
    """The other end of a send or a receive."""

    @property
    def reads(self) -> list[Tensor]:
        return [] if self.kind == "receive" else list(self.tensors)

    @property
    def writes(self) -> list[Tensor]:
        return [] if self.kind == "send" else list(self.tensors)


Stage = Equation | Scan | Gate | Exchange


def equations_in(stages: Iterable[Stage]) -> Iterator[Equation]:
    for stage in stages:
        if isinstance(stage, Scan):
            yield from stage.body
        elif isinstance(stage, Equation):
            yield stage


@dataclass(frozen=True, eq=False)
class Program:
    stages: tuple[Stage, ...]
    """Plain equations in any order, until `compiler.order` has run."""
    inputs: dict[Port, Tensor] = field(default_factory=dict)
    outputs: dict[Port, Tensor] = field(default_factory=dict)
    stored: dict[StoredKey, Tensor] = field(default_factory=dict)
    settings: dict[str, Tensor] = field(default_factory=dict)
    fixed_steps: int | None = None
    """The length that an ensemble in use gives to all sequences."""
    all_subgroups: tuple[Equation, ...] = ()
    """If this is one part: the equations of all, from which each chooses the same layouts."""

    @property
    def equations(self) -> list[Equation]:
        return list(equations_in(self.stages))
