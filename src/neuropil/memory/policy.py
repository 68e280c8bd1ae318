"""A workspace's settings: how large it becomes, and when."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Literal, get_args

Learning = Literal["first_loop", "over_time", "none"]
Spill = Literal["external", "reallocate", "fail"]


@dataclass(frozen=True)
class Policy:
    initial_size: int
    min_size: int
    max_size: int | None
    overallocation: float
    learning: Learning
    cycles: int | None
    spill: Spill
    ring: int | None

    def __post_init__(self) -> None:
        self._check_count("initial_size", 0)
        self._check_count("min_size", 0)
        for name, least in ("max_size", self.min_size), ("cycles", 1), ("ring", 1):
            if getattr(self, name) is not None:
                self._check_count(name, least)
        share: object = self.overallocation
        if not (isinstance(share, Real) and 0 <= self.overallocation < inf):
            raise ValueError(f"overallocation must be a number of 0 or more, not {share!r}")
        for name, choices in ("learning", get_args(Learning)), ("spill", get_args(Spill)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.cycles is not None and self.learning != "over_time":
            raise ValueError(f"cycles needs learning='over_time', not {self.learning!r}")

    def _check_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")

    def size_for(self, needed: int) -> int:
        size = max(needed + int(needed * self.overallocation), self.min_size)
        return int(size if self.max_size is None else min(size, self.max_size))

    def resizes_after(self, cycle: int, has_size: bool, spilled: bool) -> bool:
        if has_size and spilled and self.spill == "reallocate":
            return True
        if self.learning == "first_loop":
            return not has_size
        if self.cycles is None:
            return False
        # If nothing was allocated by the appointed cycle, the first that allocates decides.
        return cycle == self.cycles or (cycle > self.cycles and not has_size)
