"""Where a workspace's bytes come from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Allocator = Callable[[int], Array]
"""Gives that many bytes, from an aligned address. They live for as long as any view of them."""

ALIGNMENT = 64


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def heap(size: int) -> Array:
    # Pages that are never touched cost nothing, and NumPy asks for huge ones.
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def mapped_file(path: Path) -> Allocator:
    """Maps the start of a file. The file grows and never shrinks, so older mappings stay good."""

    def allocate(size: int) -> Array:
        path.touch()
        return np.memmap(path, np.uint8, "r+", shape=(size,))

    return allocate
