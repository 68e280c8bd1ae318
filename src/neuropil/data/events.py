"""Sequences and batches that are given by their elements that are not zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from neuropil.data.extras import needing_extra
from neuropil.errors import DataError
from neuropil.ir.tensor import LARGEST_INDEX, Array
from neuropil.language.checks import has_masked

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Events:
    """One example's sequence, as its elements that are not zero.

    `shape` is `(steps, ...)`, and `positions` are flat within one step. `values` are 1 by default,
    and events at one place add up.
    """

    def __init__(
        self,
        steps: ArrayLike,
        positions: ArrayLike,
        values: ArrayLike | None = None,
        *,
        shape: Sequence[int],
    ) -> None:
        self.shape = _checked_shape(shape)
        self.steps = _places(steps, "step", self.shape[0])
        self.positions = _places(positions, "position", prod(self.shape[1:]))
        given = _numbers(np.float32(1) if values is None else values, "values")
        sizes = {len(self.steps), len(self.positions), *given.shape[:1]}
        if len(sizes) > 1 or given.ndim > 1:
            raise DataError(
                f"events need as many steps, positions and values, not {len(self.steps)}, "
                f"{len(self.positions)} and {'the default' if values is None else given.shape}"
            )
        self.values: Array = np.broadcast_to(
            given if given.dtype.kind == "f" else given.astype(float), len(self.steps)
        )

    @classmethod
    def from_times(
        cls, times: ArrayLike, positions: ArrayLike, *, dt: float, shape: Sequence[int]
    ) -> Events:
        """Step `k` has the times from `k * dt` up to the next step."""
        if not isinstance(dt, Real) or not 0 < dt < np.inf:
            raise DataError(f"dt must be a positive number, not {dt!r}")
        given, count = _numbers(times, "times"), _checked_shape(shape)[0]
        # 0.3 / 0.1 is just under 3, and a time that is meant to be on the grid must stay there.
        rounding = np.finfo(np.float32 if given.dtype == np.float32 else np.float64).eps
        steps = np.floor(given.astype(np.float64) / dt * (1 + rounding))
        if (outside := ~((steps >= 0) & (steps < count))).any():
            raise DataError(
                f"event {outside.argmax()} has the time {given.flat[outside.argmax()]}, "
                f"but {count} steps of {dt} run from 0 to {count * dt:g}"
            )
        return cls(steps, positions, shape=shape)

    def dense(self) -> Array:
        """An array of `shape`."""
        return np.asarray(SparseArray.of_sequences([self], self.shape))[0]  # type: ignore[no-any-return]

    def plot(self) -> Figure:
        """A Matplotlib figure with a raster of steps by positions."""
        with needing_extra("plot", "Events.plot"):
            from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
        size = float(np.clip(200 / prod(self.shape[1:]), 0.7, 6))
        axes.plot(
            self.steps, self.positions, "|", color="black", markersize=size, markeredgewidth=0.6
        )
        axes.set(xlim=(-0.5, self.shape[0] - 0.5), ylim=(-0.5, prod(self.shape[1:]) - 0.5))
        axes.set(xlabel="step", ylabel="neuron")
        return figure

    def __repr__(self) -> str:
        return f"<{len(self.steps):,} events in shape {self.shape}>"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    extents = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else ()
    if not extents or not all(
        isinstance(n, Integral) and 0 <= int(n) <= LARGEST_INDEX for n in extents
    ):
        raise DataError(f"the shape of events is (steps, ...), in whole numbers, not {shape!r}")
    return tuple(map(int, extents))


def _numbers(values: Any, what: str) -> Array:
    if has_masked(values) or (array := np.asarray(values)).dtype.kind not in "biuf":
        raise DataError(f"the {what} of events must be numbers, with none masked")
    return array


def _places(values: ArrayLike, what: str, count: int) -> Array:
    given = _numbers(values, f"{what}s")
    if given.ndim != 1:
        raise DataError(f"the {what}s of events must be one flat array, not of shape {given.shape}")
    is_whole = given.dtype.kind != "f" or given == np.floor(given)
    if given.size and not (given.min() >= 0 and given.max() < count and np.all(is_whole)):
        bad = ~((given >= 0) & (given < count) & is_whole)
        raise DataError(
            f"event {bad.argmax()} has the {what} {given[bad.argmax()]}, "
            f"but the shape allows whole numbers from 0 to {count - 1}"
        )
    return given.astype(np.int64)


def is_sparse_matrix(value: object) -> bool:
    """One of SciPy's."""
    return hasattr(value, "tocoo")


def as_events(sequence: Any) -> Events:
    """Events themselves, or a sparse matrix of steps by features."""
    if isinstance(sequence, Events):
        return sequence
    entries = sequence.tocoo()
    positions = (
        np.ravel_multi_index(entries.coords[1:], entries.shape[1:])
        if entries.ndim > 1
        else 0 * entries.coords[0]
    )
    return Events(entries.coords[0], positions, entries.data, shape=entries.shape)


@dataclass(frozen=True)
class SparseArray:
    """One input of a batch. It is made dense only in the memory that the kernels read."""

    places: Array
    """Flat, and perhaps repeated."""
    values: Array
    shape: tuple[int, ...]

    @classmethod
    def of_sequences(cls, sequences: Sequence[Events], shape: tuple[int, ...]) -> SparseArray:
        """Each is padded to `shape`."""
        width, room = prod(shape[1:]), prod(shape)
        places = [
            row * room + own.steps * width + own.positions for row, own in enumerate(sequences)
        ]
        values = np.concatenate([own.values for own in sequences])
        return cls(np.concatenate(places), values, (len(sequences), *shape))

    def write_to(self, target: Array) -> None:
        """`target` is contiguous."""
        flat = target.reshape(-1)
        flat.view(np.uint8).fill(0)  # as bytes, NumPy does it in two thirds of the time
        np.add.at(flat, self.places, self.values.astype(target.dtype, copy=False))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        self.write_to(array := np.empty(self.shape, dtype or self.values.dtype))
        return array

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """A run of rows or of steps stays sparse."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part.step is None for part in parts):
            return np.asarray(self)[index]
        places, shape = list(np.unravel_index(self.places, self.shape)), list(self.shape)
        inside = np.ones(len(self.places), bool)
        for axis, part in enumerate(parts):
            kept = range(shape[axis])[part]
            inside &= (places[axis] >= kept.start) & (places[axis] < kept.stop)
            places[axis], shape[axis] = places[axis] - kept.start, len(kept)
        flat = np.ravel_multi_index([each[inside] for each in places], shape)
        return SparseArray(np.asarray(flat), self.values[inside], tuple(shape))
