"""The lifetime of a workspace's arrays."""

from __future__ import annotations

from dataclasses import dataclass

from neuropil.memory.errors import ScopeError


@dataclass(eq=False)
class Cycle:
    """What all the arrays of one cycle share."""

    workspace: str
    number: int
    ending: str | None = None
    """Why its arrays are no longer valid."""


def require_valid(cycle: Cycle | None, origin: str) -> None:
    if cycle is not None and cycle.ending:
        raise ScopeError(
            f"this array, allocated at {origin} in cycle {cycle.number} of workspace "
            f"{cycle.workspace!r}, is no longer valid: {cycle.ending}. To keep an array, copy it "
            "in time with nl.memory.detach(array) or nl.memory.leverage(array)."
        )
