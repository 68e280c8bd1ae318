"""Matches the columns of tables, such as pandas' and Polars', to those that training saw."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from neuropil.data.events import Events
from neuropil.errors import DataError
from neuropil.ir.traced import TracedEnsemble
from neuropil.language.checks import warn

Header = tuple[str, ...]
"""The names of a table's columns, each as its text."""

_Path = tuple[int, ...]
"""Where a table lies in nested lists."""
_UNNAMED = {float, int, bool, np.ndarray, Events}


class ColumnMatcher:
    """Reads one input's data once. With no `header` from training, the first one met rules."""

    def __init__(self, ensemble: TracedEnsemble, header: Header | None) -> None:
        self._ensemble, self._header = ensemble, header
        self._has_steps = bool(ensemble.sequence)
        self.seen: Header | None = None
        """The names that the input's columns have in this data, once they are in order."""
        self._has_warned = False
        self._moves: list[tuple[_Path, list[int]]] = []

    def in_order(self, value: Any, path: _Path = ()) -> Any:
        """The value, with each table in it having its columns where the net expects them."""
        if (given := self._header_of(value, len(path))) is not None:
            if (positions := self._positions(given)) is None:
                return value
            self._moves.append((path, positions))
            if isinstance(value, tuple):
                return [value[position] for position in positions]
            # Columns that are left out must not have a say in the type of the others.
            if len(value.shape) == 2 and hasattr(type(value), "to_numpy"):
                return (value.iloc if hasattr(type(value), "iloc") else value)[:, positions]
            return np.asarray(value)[..., positions]
        levels_left = self._has_steps + max(len(self._ensemble.shape), 1) - len(path)
        if not isinstance(value, (list, tuple)) or not levels_left:
            return value
        if set(map(type, value)) <= (_UNNAMED if levels_left > 1 else _UNNAMED | {list, tuple}):
            return value
        return [self.in_order(item, (*path, row)) for row, item in enumerate(value)]

    def restore_order(self, gradient: Any) -> None:
        """Moves the columns of the input's gradient to the order that the data had."""
        for path, positions in self._moves:
            if len(path) <= 1 + self._has_steps:
                part = gradient[path[0]][path[1:]] if path else gradient
                moved = part.reshape(-1, len(positions))[:, np.argsort(positions)]
                part[...] = moved.reshape(part.shape)

    def _header_of(self, value: Any, depth: int) -> Header | None:
        """Only the axes of an example have names. Examples and steps are read by position."""
        if depth < self._has_steps:
            return None
        kind, is_row = type(value), depth > self._has_steps
        labels: Iterable[object] = ()
        if hasattr(kind, "columns") and len(getattr(value, "shape", ())) == 2:
            labels = value.column_names if hasattr(kind, "column_names") else value.columns
        elif not is_row and type(getattr(value, "dtype", None)).__name__ == "Struct":
            labels = value.struct.fields  # Polars' Series of records
        elif is_row and is_named_tuple(value):
            labels = value._fields
        elif is_row and hasattr(kind, "iloc"):
            # An index of numbers or times is that of a stretch of a series, and not of a row.
            labels = value.index if all(isinstance(name, str) for name in value.index) else ()
        elif not depth and prod(self._ensemble.shape) == 1 and (name := series_name(value)):
            labels = [name]
        return tuple(map(str, labels)) or None

    def _positions(self, given: Header) -> list[int] | None:
        """Where the data has each of the input's columns, or `None` to read it as it is."""
        known = self._header = self._header or given
        self.seen = self.seen or known
        if given == known:
            return None
        missing = list((Counter(known) - Counter(given)).elements())
        others = list((Counter(given) - Counter(known)).elements())
        if not missing:
            if others:
                self._warn(f"does not take the columns {_listed(others)}, so they are left out")
            if repeated := [n for n, count in Counter(given).items() if count > 1 and n in known]:
                self._warn(f"has several columns named {repeated[0]!r}, which are taken in turn")
            places: dict[str, list[int]] = {}
            for position, name in enumerate(given):
                places.setdefault(name, []).append(position)
            return [places[name].pop(0) for name in known]
        if _is_numbering(given):
            return None
        if not _is_numbering(known):
            problem = f"lacks the columns {_listed(missing)}"
            problem += f" and has {_listed(others)}" * bool(others)
            if len(given) not in (len(known), *self._ensemble.shape):
                raise DataError(f"input {self._ensemble.name!r} {problem}")
            self._warn(f"{problem}, so it is read by position; rename them, or pass an array")
        self.seen = given
        return None

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"input {self._ensemble.name!r} {problem}")


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def series_name(value: Any) -> str | None:
    """The name of a pandas or Polars `Series`, if it has one."""
    kind = type(value)
    is_series = hasattr(kind, "to_frame") and hasattr(kind, "name")
    return (str(value.name) or None) if is_series and value.name is not None else None


def _is_numbering(header: Header) -> bool:
    """Whether the names are those that pandas or Polars makes up for a bare array."""
    return all(name in (str(n), f"column_{n}") for n, name in enumerate(header))


def _listed(names: list[str]) -> str:
    shortener = reprlib.Repr()
    shortener.maxlist, shortener.maxstring = 12, 200
    return shortener.repr(names)
