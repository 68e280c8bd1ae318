"""Makes Ctrl-C wait until an update has been counted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


class Interrupts:
    """While `held` is set, SIGINT waits for `release`. At any other time it acts at once.

    Python runs a handler just as native code returns: after the weights have changed, and before
    the trainer has noted that. Resuming from there would train on the batch twice.
    """

    def __init__(self) -> None:
        self.held = self._waiting = False
        self._previous: Callable[[int, FrameType | None], Any] | None = None

    def __enter__(self) -> Self:
        previous = signal.getsignal(signal.SIGINT)
        if callable(previous) and threading.current_thread() is threading.main_thread():
            self._previous = previous
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._previous)
        self.release()

    def release(self) -> None:
        self.held = False
        if self._waiting:
            self._waiting = False
            self._handle(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.held:
            self._waiting = True
        elif self._previous is not None:
            self._previous(number, frame)
