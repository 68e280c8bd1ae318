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


DEVICE_ALLOCATORS: dict[str, Allocator] = {"cpu": heap}
"""A back end with memory of its own enters its allocator here."""


def device_allocator(device: str) -> Allocator:
    if device not in DEVICE_ALLOCATORS:
        known = " or ".join(map(repr, DEVICE_ALLOCATORS))
        raise ValueError(f"workspaces have no memory on device {device!r}; use {known}")
    return DEVICE_ALLOCATORS[device]
