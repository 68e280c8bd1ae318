"""Loads the runtime, and lends its pools of threads to one run at a time."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from functools import cache
from pathlib import Path

from neuropil import system
from neuropil.backends.cpu.buffers import aligned_zeros
from neuropil.backends.cpu.code import load_code
from neuropil.backends.cpu.target import Target, host

Word = ctypes.c_int64
"""A call with these, made beforehand, takes half as long as one with Python's numbers."""
_LINE = 128
_EXPORTS = ("run", "prepare_pool", "add_worker", "each_step", "each_block")


def _text(name: str) -> str:
    return Path(__file__).with_name(f"{name}.ll").read_text("utf-8")


def modes_text(target: Target) -> str:
    return _text("arm" if target.is_arm else "x86" if target.is_x86 else "one_mode")


def runtime_text(target: Target) -> str:
    threads = _text("windows" if target.is_windows else "posix")
    return "\n".join([_text("pool"), _text("runner"), threads, modes_text(target)])


def _keep_for_ever(kept: object) -> None:
    """Workers never end, so their code and memory must outlast even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


class Runtime:
    def __init__(self) -> None:
        text = runtime_text(host())
        self.library = load_code({text: lambda: (text, None)}, _EXPORTS)[text].library
        self._run = ctypes.CFUNCTYPE(Word, Word, Word, Word, Word)(self.library["run"])
        self._idle: dict[int, list[Word]] = defaultdict(list)
        system.after_fork(self._idle.clear)  # a child has none of the workers
        _keep_for_ever(self)

    def _new_pool(self, threads: int) -> Word:
        memory = aligned_zeros((6 + threads) * _LINE)
        _keep_for_ever(memory)
        pool = Word(memory.ctypes.data + -memory.ctypes.data % _LINE)
        ctypes.CFUNCTYPE(None, Word, Word)(self.library["prepare_pool"])(pool, threads)
        for _ in range(threads - 1):
            ctypes.CFUNCTYPE(None, Word)(self.library["add_worker"])(pool)
        return pool

    def run(self, threads: int, calls: int | Word, count: int | Word, state: int | Word) -> int:
        idle = self._idle[threads]
        try:
            pool = idle.pop()
        except IndexError:
            pool = self._new_pool(threads)
        try:
            faults: int = self._run(pool, calls, count, state)
            return faults
        finally:
            idle.append(pool)


@cache
def runtime() -> Runtime:
    return Runtime()
