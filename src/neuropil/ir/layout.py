"""Where each element of a tensor lies in memory.

A dimension may be cut into blocks. The blocks are ordered like any other dimension, and the
positions within them come last, those of the `lane` dimension very last. With 16 rows to a block,
an image is `[row // 16][y][x][channel][row % 16]`; a filter bank is `[f // 8][u][v][c][f % 8]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from neuropil.ir.expression import Expression
from neuropil.ir.indexing import affine, floor_divide, modulo, times_size
from neuropil.ir.tensor import Array, Extent, Size, concrete_shape

_CACHE_WAY = 1024
"""Elements that lie this far apart compete for one set of the first cache."""
_FAR = 4096


def _skewed(stride: int) -> int:
    """A little longer, if runs of memory at this distance would otherwise evict each other."""
    if stride >= _FAR and stride % 16 == 0:  # 25 lines on: any few such runs spread out evenly
        return stride + (400 - stride) % _CACHE_WAY if (stride + 128) % 512 < 256 else stride
    return stride + 16 if stride % 256 == 0 else stride


@dataclass(frozen=True)
class Layout:
    shape: tuple[Extent, ...]
    order: tuple[int, ...]
    """The static dimensions, outermost first. Rows and steps come before them."""
    blocks: tuple[int, ...]
    lane: int | None
    plain: bool = False
    """In C order with no gaps, as a user's array is. A vector read may run over its end."""
    ring: int | None = None
    """If set, there is room for only so many steps, and each takes the place of the oldest."""

    @cached_property
    def _strides(self) -> tuple[list[int], list[int], int]:
        """Between blocks and within them, by dimension; and the size of all that is static."""
        outer, inner = [0] * len(self.shape), [0] * len(self.shape)
        stride = 1
        for dimension in sorted(range(len(self.shape)), key=lambda d: d != self.lane):
            inner[dimension] = stride
            stride *= self.blocks[dimension]
        for dimension in reversed(self.order):
            outer[dimension] = stride
            stride *= -(-cast(int, self.shape[dimension]) // self.blocks[dimension])
            if stride != outer[dimension] and not self.plain:
                stride = _skewed(stride)
        return outer, inner, stride

    def strides(self, steps: int) -> list[int]:
        """Between the blocks of each dimension."""
        outer, _, static = self._strides
        kept = steps if self._keeps_steps else self.ring or 1
        leading = {Size.ROWS: static * kept, Size.STEPS: static * (self.ring != 1)}
        return [
            leading[n] if isinstance(n, Size) else s for n, s in zip(self.shape, outer, strict=True)
        ]

    @property
    def _keeps_steps(self) -> bool:
        return Size.STEPS in self.shape and not self.ring

    def elements(self, rows: int, steps: int) -> int:
        if Size.ROWS not in self.shape:
            return self._strides[2]
        return -(-rows // self.blocks[0]) * self.strides(steps)[0]

    def address(self, index: Sequence[Expression]) -> Expression:
        return affine(term for part in enumerate(index) for term in self.address_terms(*part))

    def address_terms(self, dimension: int, position: Expression) -> list[tuple[Expression, int]]:
        """What one dimension adds to an address: multiples of its block, and of the rest."""
        outer, inner, static = self._strides
        extent, block = self.shape[dimension], self.blocks[dimension]
        whole, stride = floor_divide(position, block), outer[dimension]
        if extent is Size.ROWS:
            whole = times_size(whole, Size.STEPS) if self._keeps_steps else whole
            stride = static * (self.ring or 1)
        elif extent is Size.STEPS:
            whole, stride = modulo(whole, self.ring) if self.ring else whole, static
        rest = [(modulo(position, block), inner[dimension])] if block > 1 else []
        return [(whole, stride), *rest]

    def view(self, memory: Array, rows: int = 1, steps: int = 1) -> Array | None:
        """The tensor in its own shape, if one stride for each dimension can describe it."""
        shape, strides = concrete_shape(self.shape, rows, steps), self.strides(steps)
        if self.lane is not None and (block := self.blocks[self.lane]) > 1:
            if shape[self.lane] > block and strides[self.lane] != block:
                return None
            strides[self.lane] = 1
        return _strided(memory, shape, strides)

    def _pieces(
        self, memory: Array, values: Array, rows: int, steps: int
    ) -> list[tuple[Array, Array]]:
        """Matching views of both: the whole blocks of the lane dimension, and the rest of it."""
        if (view := self.view(memory, rows, steps)) is not None:
            return [(view, values)]
        lane, strides = cast(int, self.lane), self.strides(steps)
        values, block = np.moveaxis(values, lane, -1), self.blocks[lane]
        strides = [*strides[:lane], *strides[lane + 1 :], strides[lane], 1]
        whole, rest = divmod(values.shape[-1], block)
        blocked = _strided(memory, (*values.shape[:-1], whole + bool(rest), block), strides)
        head = values[..., : whole * block].reshape(*values.shape[:-1], whole, block)
        pieces = [(blocked[..., :whole, :], head)]
        return [*pieces, (blocked[..., whole, :rest], values[..., -rest:])] if rest else pieces

    def pack(self, values: Array, memory: Array, rows: int = 1, steps: int = 1) -> None:
        """For layouts with at most one blocked dimension, as `view` and `unpack` are."""
        values = np.broadcast_to(values, concrete_shape(self.shape, rows, steps))
        for inside, outside in self._pieces(memory, values, rows, steps):
            inside[...] = outside

    def unpack(self, memory: Array, rows: int = 1, steps: int = 1) -> Array:
        values = np.empty(concrete_shape(self.shape, rows, steps), memory.dtype)
        for inside, outside in self._pieces(memory, values, rows, steps):
            outside[...] = inside
        return values


def _strided(memory: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return np.ndarray(shape, memory.dtype, memory, 0, [n * memory.itemsize for n in strides])


def plain_layout(shape: tuple[Extent, ...]) -> Layout:
    order = tuple(d for d, extent in enumerate(shape) if isinstance(extent, int))
    return Layout(shape, order, (1,) * len(shape), len(shape) - 1 if shape else None, plain=True)
