"""The two forms that every back end shares: a set of equations, and an ordered program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, cast

from neuropil.ir.equations import Equation
from neuropil.ir.expression import Expression
from neuropil.ir.request import Port, StoredKey
from neuropil.ir.tensor import Size, Sizes, Tensor

Steps = int | tuple[int, ...]
Change = Callable[[Equation], Iterable[Equation]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Interface:
    """The tensors through which a program meets whoever runs it."""

    inputs: dict[Port, Tensor] = field(default_factory=dict)
    outputs: dict[Port, Tensor] = field(default_factory=dict)
    stored: dict[StoredKey, Tensor] = field(default_factory=dict)
    settings: dict[str, Tensor] = field(default_factory=dict)
    sizes: tuple[Size, ...] = (Size.ROWS, Size.STEPS)
    """The extents that each run gives. These two always come first."""
    derived: dict[Size, Callable[[Sizes], int]] = field(default_factory=dict)
    """Those that follow from the others, each from the ones before it."""
    fixed_steps: dict[Size, int] = field(default_factory=dict)
    """The length that an ensemble in use gives to its sequence."""
    listed: tuple[Port, ...] = ()
    """Outputs that a device may give as lists of events, if that is quicker."""
    sparse_inputs: tuple[Tensor, ...] = ()
    always: tuple[Expression, ...] = ()
    """Conditions that hold in every run: all rows of a stream take all of its steps."""
    has_careful_form: bool = False
    """It relies on a careful run for a batch in which a rectified sum is not finite."""

    def sizes_for(self, rows: int, steps: Steps) -> Sizes:
        """`steps` is one count for all sequences, or one for each of `sizes` after the rows."""
        counts = steps if isinstance(steps, tuple) else [steps] * (len(self.sizes) - 1)
        sizes = dict(zip(self.sizes, (rows, *counts), strict=True))
        for size, rule in self.derived.items():
            sizes[size] = rule(sizes)
        return sizes

    @property
    def all_sizes(self) -> tuple[Size, ...]:
        """In the order in which kernels take them."""
        return (*self.sizes, *self.derived)


@dataclass(frozen=True, eq=False)
class EquationSet(Interface):
    """Equations in no order. They may form cycles through reads of other steps."""

    equations: tuple[Equation, ...]
    variables: dict[str, Tensor] = field(default_factory=dict)
    """The tensors whose gradients are wanted, by name."""
    derivatives: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Those still to be derived, each as the gradient of a total by a tensor."""

    def with_each(self, change: Change) -> EquationSet:
        """With each equation replaced by those that `change` makes of it."""
        return replace(self, equations=tuple(new for old in self.equations for new in change(old)))


class Leap(NamedTuple):
    """A thread takes one part of the neurons through so many steps of a scan's first equations."""

    steps: int
    parts: int
    equations: int


@dataclass(frozen=True, eq=False)
class Scan:
    """A loop over the axis `step`. Its equations run in order for one step, then for the next."""

    body: tuple[Equation, ...]
    step: Expression
    backward: bool
    leap: Leap | None = None
    """Only plans for the CPU have one. Taking one step after another is right all the same."""

    @property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for inner in self.body for tensor in inner.reads))

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for inner in self.body for tensor in inner.writes]

    @property
    def parted(self) -> tuple[Equation, ...]:
        return self.body[: self.leap.equations] if self.leap else ()

    def reads_of_others(self, equation: Equation) -> list[Expression]:
        """Of what the scan computes for other neurons than the one at hand."""
        written, shape = set(self.writes), tuple(axis.extent for axis in equation.axes)
        return [
            read
            for read in equation.loads
            if read.value in written
            if (read.value.shape, read.arguments[2:]) != (shape, equation.axes[2:])
        ]

    def reads_across_parts(self) -> list[Expression]:
        """Of what another thread may have taken a whole leap further."""
        written = {tensor for inner in self.parted for tensor in inner.writes}
        reads = [read for inner in self.parted for read in self.reads_of_others(inner)]
        reads += [read for inner in self.body[len(self.parted) :] for read in inner.loads]
        return [read for read in reads if read.value in written]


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


@dataclass(frozen=True, eq=False)
class Sweep:
    """The stages from here to the next `SweepEnd` run once for each stretch of these steps."""

    steps: Size
    backward: bool

    @property
    def reads(self) -> list[Tensor]:
        return []

    writes = reads


@dataclass(frozen=True, eq=False)
class SweepEnd:
    @property
    def reads(self) -> list[Tensor]:
        return []

    writes = reads


Stage = Equation | Scan | Gate | Exchange | Sweep | SweepEnd


def sweeps_in(stages: Sequence[Stage]) -> Iterator[tuple[int, int]]:
    """The places of each `Sweep` and of its end."""
    marks = [place for place, stage in enumerate(stages) if isinstance(stage, Sweep | SweepEnd)]
    return zip(marks[::2], marks[1::2], strict=True)


def in_run_order(stages: Sequence[Stage], sizes: Sizes) -> Iterator[tuple[Stage, Sizes]]:
    """Each stage as often as it runs, with the sizes that hold then."""
    done = 0
    for first, last in sweeps_in(stages):
        yield from ((stage, sizes) for stage in stages[done:first])
        sweep, length, done = cast(Sweep, stages[first]), sizes[Size.STRETCH], last + 1
        for number in range(sizes[Size.STRETCHES])[:: -1 if sweep.backward else 1]:
            start = number * length
            own = {**sizes, Size.START: start, Size.NUMBER: number}
            own[Size.STRETCH] = min(length, sizes[sweep.steps] - start)
            own |= {size: own[size.base] + size.margin for size in sizes if size.base}
            yield from ((stage, own) for stage in stages[first + 1 : last])
    yield from ((stage, sizes) for stage in stages[done:])


def equations_in(stages: Iterable[Stage]) -> Iterator[Equation]:
    for stage in stages:
        if isinstance(stage, Scan):
            yield from stage.body
        elif isinstance(stage, Equation):
            yield stage


def replace_equations(stages: Iterable[Stage], change: Change) -> Iterator[Stage]:
    for stage in stages:
        if isinstance(stage, Scan):
            yield replace(stage, body=tuple(new for old in stage.body for new in change(old)))
        else:
            yield from change(stage) if isinstance(stage, Equation) else [stage]


class LongForm(NamedTuple):
    """What a program would gain and lose by taking these steps a stretch at a time."""

    steps: Size
    step_elements: int
    """Of one example at one step, that would no longer be kept for all steps."""
    reach: int
    """The most steps that a stretch reads of its neighbour."""
    recomputes: bool


@dataclass(frozen=True, eq=False)
class Program(Interface):
    """Stages in the order in which they run."""

    stages: tuple[Stage, ...]
    all_subgroups: tuple[Equation, ...] = ()
    """If this is one part of a net: the equations of all parts, so that they agree on layouts."""
    long_forms: tuple[LongForm, ...] = ()

    @property
    def equations(self) -> list[Equation]:
        return list(equations_in(self.stages))

    def with_each(self, change: Change) -> Program:
        """With each equation replaced by those that `change` makes of it. All else stays put."""
        return replace(self, stages=tuple(replace_equations(self.stages, change)))
