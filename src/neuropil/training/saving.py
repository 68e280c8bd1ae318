"""A trainer's part of a snapshot: all that it needs to go on as if never stopped."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from neuropil.errors import SnapshotError
from neuropil.ir.request import Port
from neuropil.ir.tensor import Array
from neuropil.model.checks import whole
from neuropil.model.model import Model
from neuropil.model.saving import Path, details_of, engine_from, snapshot_of
from neuropil.model.snapshot import read_snapshot, write_snapshot
from neuropil.optim import stored
from neuropil.training.teams import STRATEGIES, Cluster, Strategy

if TYPE_CHECKING:
    from neuropil.training.trainer import Trainer

T = TypeVar("T", bound="Trainer")
_TEAM = "@team/"


def save(trainer: Trainer, path: Path) -> None:
    team = trainer._team
    with nullcontext({}) if team is None else team.saved() as arrays:
        if trainer._writes_files:
            _write(trainer, path, {_TEAM + name: values for name, values in arrays.items()})


def _write(trainer: Trainer, path: Path, of_team: dict[str, Array]) -> None:
    updater, place = trainer._updater, trainer._place
    optimizer, update = stored.describe(trainer.optimizer)
    with updater.engine.lock:
        snapshot = snapshot_of(updater.engine)
        arrays = {**snapshot.arrays, **of_team, "@totals": np.array(place.totals.sums)}
        arrays |= {f"@state/{f}/{name}": kept.read() for (name, f), kept in updater.history.items()}
        arrays |= {f"@carry/{port.name}": values for port, values in place.pieces.carry.items()}
        details = {
            "optimizer": optimizer,
            "batch_size": trainer.batch_size,
            "shuffle": bool(trainer.shuffle),
            "time_steps": trainer.time_steps,
            "iteration": updater.iteration,
            "missed": {name: count for name, count in updater.missed().items() if count},
            "epoch": trainer.epoch,
            "extent": place.extent,
            "examples": place.examples,
            "batches": place.batches,
            "first_step": place.pieces.first_step,
        }
    if trainer.strategy is not None and (strategy := trainer.strategy._description()):
        details["strategy"] = strategy
    functions = {} if update is None else {"update": update}
    whole_details = snapshot.details | {"trainer": details}
    write_snapshot(
        path, replace(snapshot, arrays=arrays, functions=functions, details=whole_details)
    )


def load(
    kind: type[T],
    path: Path,
    device: str,
    threads: int | None,
    strategy: Strategy | None,
    cluster: Cluster | None,
) -> T:
    snapshot = read_snapshot(path)
    model = Model._around(engine_from(snapshot, path, device, threads))
    if "trainer" not in snapshot.details:
        raise SnapshotError(
            f"{os.fspath(path)} holds a model and no trainer: open it with Model.load"
        )
    with details_of(path):
        details = snapshot.details["trainer"]
        optimizer = stored.restore(details["optimizer"], snapshot.functions.get("update"))
        options = {key: details[key] for key in ("batch_size", "shuffle", "time_steps")}
        if strategy is None and "strategy" in details:
            strategy = STRATEGIES[details["strategy"]["name"]](**details["strategy"]["arguments"])
        trainer = kind(model, optimizer, **options)
    if strategy is not None or cluster is not None:
        # A cluster that does not suit the strategy is no fault of the file's.
        trainer = kind(model, optimizer, **options, strategy=strategy, cluster=cluster)
    with details_of(path):
        _restore_counts(trainer, details)
        _restore_totals(trainer, snapshot.arrays["@totals"])
        for key in snapshot.arrays:
            if key.startswith("@state/"):
                _restore_state(trainer, key, snapshot.arrays[key])
            elif key.startswith("@carry/"):
                port = Port("carry", key.removeprefix("@carry/"))
                trainer._place.pieces.carry[port] = np.array(snapshot.arrays[key])
        if trainer._team is not None:
            keys = [key for key in snapshot.arrays if key.startswith(_TEAM)]
            trainer._team.restore({key.removeprefix(_TEAM): snapshot.arrays[key] for key in keys})
    return trainer


def _restore_counts(trainer: Trainer, details: dict[str, Any]) -> None:
    keys = ("iteration", "epoch", "examples", "batches", "first_step")
    counts = {key: whole(key, details[key], 0) for key in keys}
    missed = {name: whole("missed", count, 0) for name, count in details["missed"].items()}
    if max(counts.values()) >= 2**53 or max(missed.values(), default=0) > counts["iteration"]:
        raise ValueError("a count is too large")
    if counts["first_step"] and trainer.time_steps is None:
        raise ValueError("it stopped within a sequence, but has no time_steps")
    place = trainer._place
    trainer._updater.resume(counts["iteration"], missed)
    trainer._epoch, place.extent = counts["epoch"], str(details["extent"])
    place.examples, place.batches = counts["examples"], counts["batches"]
    place.pieces.first_step = counts["first_step"]


def _restore_totals(trainer: Trainer, sums: Array) -> None:
    totals = trainer._place.totals
    if sums.shape != (len(totals.sums),):
        raise ValueError("the epoch's totals do not fit the net's losses and metrics")
    totals.sums = [float(value) for value in sums]


def _restore_state(trainer: Trainer, key: str, values: Array) -> None:
    updater = trainer._updater
    _, field, name = key.split("/", 2)
    known = field in stored.initial_states(trainer.optimizer)
    if not known or values.shape != updater.engine.net.parameters[name].shape:
        raise ValueError(f"the array {key!r} fits no state of the optimizer")
    updater.write_state((name, field), values)
