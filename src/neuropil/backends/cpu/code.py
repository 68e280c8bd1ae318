"""Machine code in this process, and its cache on disk.

The cache is the user's cache folder, or `NEUROPIL_CACHE`. A file is written whole or not at all and
carries its own checksum, so a damaged, shared or read-only cache costs time and nothing else.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from neuropil.backends.cpu.target import host

Writer = Callable[[], tuple[str, Any]]
"""Gives LLVM's text, and details to keep with its code."""

_SWITCH_INTERVAL = 1e-4
_library_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Code:
    library: Any
    """Gives the address of each exported name. The code goes when this does."""
    details: Any


@cache
def _compiler_digest() -> bytes:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(f"{host()} {llvmlite.__version__}".encode())
    for folder in ("ir", "compiler", "backends/cpu"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(path.name.encode() + stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write(path: Path, entry: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(path.name.encode() + entry).digest() + entry)
        os.replace(file.name, path)


def _compile(path: Path, text: str, details: Any) -> bytes:
    entry = json.dumps(details).encode() + b"\n" + host().object_code(text)
    _write(path, entry)
    return entry


def _link(entry: bytes, names: Sequence[str]) -> Code:
    header, _, object_code = entry.partition(b"\n")
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    return Code(builder.link(_engine(), f"neuropil{next(_library_numbers)}"), json.loads(header))


@contextmanager
def _background() -> Iterator[Executor]:
    """A thread for LLVM, which compiles one text while Python writes the next."""
    # That thread needs the interpreter for a moment between calls, and would wait 5 ms each time.
    interval, pool = sys.getswitchinterval(), ThreadPoolExecutor(1)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    try:
        yield pool
    finally:
        if interval > 2 * _SWITCH_INTERVAL:  # else another thread's compilation has set it
            sys.setswitchinterval(interval)
        pool.shutdown(cancel_futures=True)


def load_code(writers: Mapping[str, Writer], names: Sequence[str]) -> dict[str, Code]:
    """By signature. A writer is called only if the cache lacks its code."""
    folder = Path(os.environ.get("NEUROPIL_CACHE") or platformdirs.user_cache_dir("neuropil"))
    paths = {
        key: folder / hashlib.sha256(_compiler_digest() + key.encode()).hexdigest()
        for key in writers
    }
    entries = {key: entry for key, path in paths.items() if (entry := _read(path))}
    if missing := [key for key in writers if key not in entries]:
        with _background() as pool:
            jobs = {key: pool.submit(_compile, paths[key], *writers[key]()) for key in missing}
            entries.update({key: job.result() for key, job in jobs.items()})
    return {key: _link(entry, names) for key, entry in entries.items()}
