"""Which workspaces each thread knows, and which of them it has open."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from neuropil.memory.workspace import Workspace


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Workspace | None] = []
        """An entry for each `with` that has not ended; the last is current."""
        self.named: WeakValueDictionary[str, Workspace] = WeakValueDictionary()
        self.kept: dict[str, Workspace] = {}
        """Those that `get` made, which nobody else need hold."""

    def leave(self, workspace: Workspace | None) -> None:
        # Generators can end their `with` blocks out of order.
        del self.stack[-1 - self.stack[::-1].index(workspace)]

    def open_workspaces(self) -> list[Workspace]:
        """In the order in which their cycles began."""
        return [workspace for workspace in dict.fromkeys(self.stack) if workspace is not None]


this_thread = _Scopes()


def current() -> Workspace | None:
    """This thread's current workspace."""
    return this_thread.stack[-1] if this_thread.stack else None


@contextmanager
def scope_out() -> Iterator[None]:
    """Makes no workspace current. Those that are open stay open."""
    this_thread.stack.append(None)
    try:
        yield
    finally:
        this_thread.leave(None)
