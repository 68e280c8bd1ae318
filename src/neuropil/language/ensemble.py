"""The parts of a net. `Net` makes them, and they can only be read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING

from neuropil.ir.expression import axes_of
from neuropil.ir.traced import EdgeList, Span
from neuropil.language.definition import Definition
from neuropil.language.edges import Edges
from neuropil.language.mappings import Pattern, same_position

if TYPE_CHECKING:
    from neuropil.language.net import Net

AnyMapping = Pattern | Edges | Callable[..., object]


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """An array of neurons of one kind, or an input. `shape` is that of one example at one step."""

    name: str
    shape: tuple[int, ...]
    net: Net
    classes: int | None
    subgroup: int
    _origin: str
    _definition: Definition | None
    _incoming: list[Connection] = field(default_factory=list)
    _outgoing: list[Connection] = field(default_factory=list)

    @property
    def sequence(self) -> bool:
        """Whether it has a value for each time step, given the connections made so far."""
        return self.name in self.net._sequences

    @property
    def params(self) -> list[str]:
        """The names of its parameters."""
        if self._definition is None:
            return []
        fields = self._definition.fields
        learned = [name for name, declared in fields.items() if declared.role == "parameter"]
        return list(map(self._definition.parameter_name, learned))

    @property
    def connections(self) -> list[Connection]:
        """Those that feed it."""
        return list(self._incoming)

    def __repr__(self) -> str:
        return f"<{'sequence' if self.sequence else 'ensemble'} {self.name!r} {self.shape}>"


@dataclass(frozen=True, eq=False, repr=False)
class Connection:
    """Feeds one argument of the sink's `forward`, and tells what was inferred from `mapping`."""

    source: Ensemble
    sink: Ensemble
    mapping: AnyMapping
    padding: tuple[tuple[int, int], ...]
    """How far windows reach before and after each axis of the source."""
    _argument: str
    _wiring: tuple[Span, ...] | EdgeList
    _fill: float | None
    _delay: int
    _all_steps: bool
    _origin: str

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of the window at one step, or `None` for edges."""
        if isinstance(self._wiring, EdgeList):
            return None
        return tuple(span.length for span in self._wiring if span.length is not None)

    @property
    def size(self) -> int | None:
        """The count of elements in `shape`, or `None` for edges."""
        return None if self.shape is None else prod(self.shape)

    @property
    def is_dim_fixed(self) -> tuple[bool, ...]:
        """For each axis of the sink, whether the window stays where it is along it."""
        if isinstance(self._wiring, EdgeList):
            return tuple(extent == 1 for extent in self.sink.shape)
        moving = {axis for span in self._wiring for axis in span.start.axes}
        return tuple(axis not in moving for axis in axes_of(self.sink.shape))

    @property
    def is_one_to_one(self) -> bool:
        """Whether each neuron reads the scalar at its own position."""
        shape = self.sink.shape
        return self.source.shape == shape and self._wiring == same_position(shape)

    @property
    def recurrent(self) -> bool:
        """Whether it has a delay."""
        return self._delay > 0

    def __repr__(self) -> str:
        return f"<connection from {self.source.name!r} to {self._argument} of {self.sink.name!r}>"
