"""The small interface that strategies are written against. Threads and MPI implement it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from neuropil.backends.protocol import Peers
from neuropil.ir.tensor import Array
from neuropil.model.engine import Engine
from neuropil.training.teams import Cluster

T = TypeVar("T")


class Crew(Protocol):
    """The workers, as one process sees them. Every process makes the same calls in one order."""

    size: int
    ranks: range
    """The workers in this process."""
    subgroups: int
    """Worker `rank` is part `rank % subgroups` of replica `rank // subgroups`."""
    sharded: bool
    """Each replica was given data of its own."""

    def placement(self, rank: int, model: Engine) -> tuple[str, int | None]:
        """A worker's device and count of threads."""

    def together(self) -> AbstractContextManager[None]:
        """Goes around all other calls. An error inside it is raised in every process."""

    def each(self, work: Callable[[int], T], entangled: bool = False) -> list[T]:
        """Runs `work(rank)` for this process's workers at once. `entangled`: it uses `peers`."""

    def gather(self, purpose: str, value: T) -> list[T]:
        """Each process's value, in order. It is cheapest if all are `None`."""

    def total(self, arrays: Sequence[Array]) -> Array:
        """The sum of a flat array from each worker, given this process's. It may overwrite them.

        It directly follows a `gather`, as `peers` does, so that no process is known to have failed.
        """

    def peers(self, rank: int) -> Peers: ...


class CrewCluster(Cluster):
    """A cluster whose workers last, and can talk at every step."""

    def _crew(self) -> Crew:
        raise NotImplementedError


def tree_sum(items: Sequence[T], add: Callable[[T, T], T]) -> T:
    """Adds neighbours in pairs, and then those sums, so that the rounding depends on rank alone."""
    while len(items) > 1:
        pairs = [items[first : first + 2] for first in range(0, len(items), 2)]
        items = [add(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return items[0]
