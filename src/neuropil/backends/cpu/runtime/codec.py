"""Threshold encoding. The search through the residual is native, and the rest is per element sent.

A message is a header (length, count of elements sent, threshold) and then the smaller of two forms:
32-bit codes `position << 1 | sign` in rising order, or two bits for each element (0, plus, minus).
"""

from __future__ import annotations

import struct
from functools import cache

import numpy as np

from neuropil.backends.cpu.runtime.native import runtime
from neuropil.backends.limits import default_threads
from neuropil.ir.tensor import LARGEST_INDEX, Array

_HEADER = struct.Struct("<IIf")
_WORTH_A_THREAD = 1 << 16
_SHIFTS = np.array([0, 2, 4, 6], np.uint8)
_FLOATS = np.finfo(np.float32)

_all_threads = cache(default_threads)


def _check(array: Array, name: str) -> None:
    if array.dtype != np.float32 or array.ndim != 1 or not array.flags.carray:
        raise ValueError(f"{name} must be a flat, contiguous, writable array of float32")
    if array.size > LARGEST_INDEX:
        raise ValueError(f"{name} may have at most {LARGEST_INDEX:,} elements")


def _is_usable(threshold: float) -> bool:
    return float(_FLOATS.tiny) <= threshold <= float(_FLOATS.max)


def _is_list(length: int, count: int) -> bool:
    return 4 * count <= -(-length // 4)


def _find_large(residual: Array, threshold: np.float32, subtracts: bool, threads: int) -> Array:
    length = residual.size
    if not length:
        return np.empty(0, np.uint32)
    span = -(-length // max(1, min(threads, length // _WORTH_A_THREAD)))
    tasks = -(-length // span)
    codes = np.empty(length, np.uint32)  # only the pages that are written cost anything
    words = np.zeros(15 + tasks, np.uint64)  # the runner's state, one call, its arguments, counts
    state, native = words.ctypes.data, runtime()
    words[4:15] = (
        *(native.library["find_large"], state + 8 * 8, tasks, tasks),
        *(residual.ctypes.data, codes.ctypes.data, state + 15 * 8, length, span),
        *(int(threshold.view(np.uint32)), subtracts),
    )
    native.run(threads if tasks > 1 else 1, state + 4 * 8, 1, state)
    counts = enumerate(words[15:].tolist())
    return np.concatenate([codes[task * span :][:count] for task, count in counts])


def _add(codes: Array, threshold: float, out: Array) -> None:
    out[codes >> 1] += np.array([threshold, -threshold], np.float32)[codes & 1]


def encode(
    residual: Array, threshold: float, limit: int | None = None, threads: int | None = None
) -> bytes:
    """Takes what it sends off the residual. Of more than `limit`, it sends the largest."""
    _check(residual, "the residual")
    if not _is_usable(threshold):
        raise ValueError(f"the threshold must be a positive float32 number, not {threshold}")
    if limit is not None and limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit}")
    codes = _find_large(residual, np.float32(threshold), limit is None, threads or _all_threads())
    if limit is not None:
        if len(codes) > limit:
            codes = np.sort(codes[np.argpartition(-np.abs(residual[codes >> 1]), limit)[:limit]])
        _add(codes, -threshold, residual)
    header = _HEADER.pack(residual.size, len(codes), threshold)
    if _is_list(residual.size, len(codes)):
        return header + codes.astype("<u4", copy=False).tobytes()
    pairs = np.zeros((-(-residual.size // 4), 4), np.uint8)
    pairs.reshape(-1)[codes >> 1] = 1 + (codes & 1)
    return header + (pairs[:, 0] | pairs[:, 1] << 2 | pairs[:, 2] << 4 | pairs[:, 3] << 6).tobytes()


def _header(message: bytes) -> tuple[int, int, float]:
    if len(message) >= _HEADER.size:
        length, count, threshold = _HEADER.unpack_from(message)
        if len(message) - _HEADER.size == min(4 * count, -(-length // 4)):
            return length, count, threshold
    raise ValueError(f"the message is damaged: it cannot have {len(message)} bytes")


def message_count(message: bytes) -> int:
    return _header(message)[1]


def decode(message: bytes, out: Array) -> None:
    """Adds the message to `out`, or raises `ValueError` and leaves it as it was."""
    _check(out, "out")
    length, count, threshold = _header(message)
    if length != out.size:
        raise ValueError(f"the message is for {length} elements, but out has {out.size}")
    if not _is_usable(threshold):
        raise ValueError(f"the message is damaged: its threshold is {threshold}")
    if _is_list(length, count):
        codes = np.frombuffer(message, "<u4", offset=_HEADER.size)
        positions = codes >> 1
        if count and (positions[-1] >= length or (positions[1:] <= positions[:-1]).any()):
            raise ValueError("the message is damaged: an index is out of range or out of order")
        _add(codes, threshold, out)
        return
    pairs = (np.frombuffer(message, np.uint8, offset=_HEADER.size)[:, None] >> _SHIFTS & 3).ravel()
    if pairs.max() > 2 or pairs[length:].any() or np.count_nonzero(pairs) != count:
        raise ValueError("the message is damaged: its bitmap does not match its header")
    out += np.array([0, threshold, -threshold], np.float32)[pairs[:length]]
