"""What a trainer needs of parallel training. `neuropil.parallel` provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from neuropil.data.forms import Data
from neuropil.ir.tensor import Array

if TYPE_CHECKING:
    from neuropil.training.callbacks import Callback
    from neuropil.training.interrupts import Interrupts
    from neuropil.training.trainer import Trainer


class Epochs(Protocol):
    """One call of `fit` on its data."""

    extent: str
    """The data's form and length. Other data begins the epoch anew."""
    length: int | None
    """The count of batches in an epoch, if it is known."""

    def check_validation(self, data: Data, epochs: int) -> None:
        """Finds what it can now, and not after an epoch of training."""

    def train(
        self, callbacks: Sequence[Callback], last_iteration: float, interrupts: Interrupts
    ) -> dict[str, float] | None:
        """The rest of an epoch. Returns its metrics, or `None` if it stopped before its end."""

    def is_stopping(self) -> bool:
        """Whether `stop()` was called, on any worker."""

    def finish(self) -> None:
        """As `fit` ends, unless it raises."""


class Team(Protocol):
    """A strategy at work on a cluster, for one trainer."""

    def together(self) -> AbstractContextManager[None]:
        """Goes around each call that all workers take part in, so that an error reaches all."""

    def epochs(self, data: Data) -> Epochs: ...

    def step(self, batch: Data) -> float: ...

    def test(self, data: Data) -> dict[str, float]: ...

    def saved(self) -> AbstractContextManager[dict[str, Array]]:
        """What a snapshot needs beside the trainer's own. Inside, the model is whole."""

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Takes back what `saved` gave, on any count of workers. A misfit is a `ValueError`."""


class Cluster:
    """Says where workers run."""

    rank: int
    size: int


class Strategy:
    """Says what workers exchange."""

    def _team(self, trainer: Trainer, cluster: Cluster | None) -> Team | None:
        """`None` if training in one process gives the same result."""
        raise NotImplementedError

    def _description(self) -> dict[str, Any] | None:
        """Its name in `STRATEGIES` and its arguments, unless it is a user's own."""
        return None


STRATEGIES: dict[str, Callable[..., Strategy]] = {}
"""The built-in ones, by the names that snapshots use."""
DEFAULT_STRATEGY = "AllReduce"


def check_choice(strategy: object, cluster: object) -> None:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be one such as parallel.Sharing(), not {strategy!r}")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be one such as parallel.Threads(2), not {cluster!r}")
