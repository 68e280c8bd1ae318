"""Tensors: the named arrays that equations read and define."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LARGEST_INDEX = 2**31 - 1
"""Whole numbers in vector lanes and in tables have 32 bits."""


class Size(Enum):
    """An extent that is known only at run time."""

    ROWS = "rows"
    STEPS = "steps"


Extent = int | Size


class Kind(Enum):
    FLOAT = "float"
    INT = "int"
    BOOL = "bool"


class Role(Enum):
    """Where a tensor's contents come from."""

    COMPUTED = "computed"  # an equation defines it
    INPUT = "input"  # handed over for each run
    STORED = "stored"  # kept between runs: parameters, statistics, optimizer state
    TABLE = "table"  # whole numbers known at compile time
    SETTINGS = "settings"  # the float64 numbers that may change between runs
    FAULTS = "faults"  # the flags that a run raises


@dataclass(eq=False)
class Tensor:
    """An array, compared by identity. Rows come first in `shape`, then steps, if it has them."""

    name: str
    shape: tuple[Extent, ...]
    kind: Kind = Kind.FLOAT
    role: Role = Role.COMPUTED
    data: Array | None = None
    like: Tensor | None = None
    """A tensor of the same shape whose layout this one should have."""
    overwrites: Tensor | None = None
    """The stored tensor whose next value this is."""

    @property
    def has_rows(self) -> bool:
        return Size.ROWS in self.shape

    @cached_property
    def value_range(self) -> tuple[int, int]:
        """Of a table, widened to include 0."""
        assert self.data is not None
        return int(self.data.min(initial=0)), int(self.data.max(initial=0))

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"


def table(name: str, values: Array) -> Tensor:
    """A table of whole numbers, each of which must fit in 32 bits."""
    data = np.asarray(values, np.int32, order="C")
    return Tensor(name, data.shape, Kind.INT, Role.TABLE, data)


def concrete_shape(shape: Iterable[Extent], rows: int, steps: int) -> tuple[int, ...]:
    return tuple(rows if n is Size.ROWS else steps if n is Size.STEPS else n for n in shape)
