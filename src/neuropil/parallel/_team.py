"""What all strategies do alike on threads and MPI: one loop in each process leads its workers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from neuropil.data.forms import Data, Needs
from neuropil.ir.request import Port
from neuropil.ir.tensor import Array
from neuropil.model.engine import Compiled
from neuropil.parallel import _agreement, _feeds, _testing
from neuropil.parallel._crew import Crew
from neuropil.parallel._epochs import CrewEpochs
from neuropil.parallel._shares import Step
from neuropil.parallel._workers import Job, Outcome, Sums, Worker, joined_carry, loss_of
from neuropil.training.stats import Phase

if TYPE_CHECKING:
    from neuropil.training.trainer import Trainer


class CrewTeam:
    """A strategy fills in `workers`, `update` and `load`, and overrides what else it needs."""

    workers: dict[int, Worker]
    shares_history = True
    """Whether all workers have the same optimizer state."""

    def __init__(self, trainer: Trainer, crew: Crew) -> None:
        self.trainer, self.crew = trainer, crew
        self.engine, self.updater = trainer.model._engine, trainer._updater
        self.rows = -(-trainer.batch_size // (crew.size // crew.subgroups))
        self.own_parameters = list(self.engine.net.parameters)
        self.is_settled = True
        """All workers agree with the trainer, as they do not within a round."""
        self._is_inside = self._has_compared_nets = False
        self._seen_settings: object = None
        self._seen_writes: int | None = None

    def update(self, step: Step, job: Job) -> tuple[list[Outcome], list[Sums]]:
        """Trains. Returns the workers' outcomes, and the sums of the updates that are now final."""
        raise NotImplementedError

    def load(self) -> None:
        """Brings the workers up to the trainer, which something else has changed."""
        raise NotImplementedError

    def settle(self) -> list[Sums]:
        """Makes all updates so far final."""
        return []

    def begin_fit(self) -> None:
        pass

    def end_fit(self) -> None:
        pass

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self, needs_model: bool) -> None:
        pass

    def pause(self) -> None:
        """Makes the trainer's model whole."""

    def recover(self) -> None:
        """After an error that all processes have heard of."""

    def restore(self, arrays: Mapping[str, Array]) -> None:
        pass

    @contextmanager
    def saved(self) -> Iterator[dict[str, Array]]:
        self.crew.gather("save", None)
        yield {}

    @contextmanager
    def together(self) -> Iterator[None]:
        if self._is_inside:
            yield
            return
        self._is_inside = True
        try:
            with self.crew.together():
                yield
                self._collect_stats()
        except BaseException:
            self.is_settled, self._seen_writes = True, None
            self.recover()
            raise
        finally:
            self._is_inside = False

    def epochs(self, data: Data) -> CrewEpochs:
        self.agree()
        return CrewEpochs(self, data)

    def step(self, batch: Data) -> float:
        self.agree()
        step = _feeds.read_step(self.crew, batch, self.needs(metrics=False))
        job, sums = Job(False, self.trainer.time_steps), []
        while True:
            self.ready(job)
            sums += self.advance(step, job)
            if not job.pieces.first_step:
                break
        sums += self.settle()
        self.pause()
        return loss_of(self.engine.net, np.sum(sums, axis=0).tolist(), metrics=False)

    def test(self, data: Data) -> dict[str, float]:
        self.agree()
        return _testing.test(self.crew, self.testers(), data)

    def testers(self) -> dict[int, Worker]:
        """The workers, with the trainer's whole model."""
        return self.workers

    def needs(self, metrics: bool) -> Needs:
        return self.compile(metrics).needs

    def compile(self, metrics: bool) -> Compiled:
        """On this thread, one worker after another: all but the first find their kernels made."""
        for worker in self.workers.values():
            worker.engine.version = self.engine.version
        return [worker.compile(metrics) for worker in self.workers.values()][0]  # noqa: RUF015

    def ready(self, job: Job) -> bool:
        """Comes right before a step. Returns whether any worker wants to stop."""
        if not self.is_settled:
            return False
        self.compile(job.metrics)
        return self.agree()

    def agree(self) -> bool:
        """Passes on what the user has changed. Returns whether any worker wants to stop."""
        trainer, engine = self.trainer, self.engine
        settings = (engine.version, trainer.optimizer._version, trainer.shuffle)
        news = (trainer._stopping, settings != self._seen_settings, self._is_behind())
        heard = [each for each in self.crew.gather("a step", news if any(news) else None) if each]
        stops, has_settings, has_weights = (any(each[k] for each in heard) for k in range(3))
        if len(self.crew.ranks) < self.crew.size:
            if not self._has_compared_nets:
                _agreement.require_same_net(self.crew, engine.net)
                self._has_compared_nets = True
            if has_settings or has_weights:
                _agreement.require_same_settings(self.crew, trainer)
        self._seen_settings = settings
        if has_weights:
            start = perf_counter()
            with engine.lock:
                self.take_first_replicas_values()
                self.load()
                self.caught_up()
            self.note("broadcast", start)
        return stops

    def advance(self, step: Step, job: Job) -> list[Sums]:
        """One update. With `time_steps` it moves `job.pieces` on."""
        pieces = job.pieces
        pieces.require_fit(step.steps, all(len(v) == step.rows for v in pieces.carry.values()))
        with self.engine.lock:
            outcomes, sums = self.update(step, job)
            self.caught_up()
        count_dense_bytes(self.trainer, 1)
        if job.time_steps is not None:
            pieces.first_step = (pieces.first_step + outcomes[0].batch.steps) % step.steps
            pieces.carry = self._whole_carry(outcomes) if pieces.first_step else {}
        return sums

    def caught_up(self) -> None:
        self._seen_writes = self.engine.writes

    def note(self, phase: Phase, start: float) -> float:
        """Records a phase that all of this process's workers have spent together."""
        end = perf_counter()
        for worker in self.workers.values():
            worker.lane.note(phase, start, end)
        return end

    def take_first_replicas_values(self) -> None:
        if len(self.crew.ranks) == self.crew.size:
            return
        engine, own = self.engine, set(self.own_parameters)
        engine.seed = self.crew.gather("comparing seeds", engine.seed)[0]
        arrays = {(name, ""): engine.read(name) for name in self.own_parameters}
        if self.shares_history:
            arrays |= {
                key: kept.read() for key, kept in self.updater.history.items() if key[0] in own
            }
        if (first := _agreement.from_first_replica(self.crew, arrays)) is not None:
            for name in self.own_parameters:
                engine.write(name, first[name, ""])
            if self.shares_history:
                self.updater.write_history({key: v for key, v in first.items() if key[1]})

    def _is_behind(self) -> bool:
        return self.engine.writes != self._seen_writes

    def _whole_carry(self, outcomes: list[Outcome]) -> dict[Port, Array]:
        """Every process keeps all rows, so that a snapshot resumes on any count of workers."""
        gathered = self.crew.gather("carrying state", [outcome.carry for outcome in outcomes])
        carries = [carry for each in gathered for carry in each]
        whole: dict[Port, Array] = {}
        for part in range(self.crew.subgroups):
            whole |= joined_carry(carries[part :: self.crew.subgroups])
        return whole

    def _collect_stats(self) -> None:
        """All processes leave a gather at about the same moment, which ties their clocks."""
        self.crew.gather("the end of a call", None)
        now = perf_counter()
        lanes = {rank: worker.take_lane() for rank, worker in self.workers.items()}
        for their_now, theirs in self.crew.gather("the stats", (now, lanes)):
            for rank, lane in theirs.items():
                self.trainer.stats._lanes[rank].absorb(lane, now - their_now)


def count_dense_bytes(trainer: Trainer, updates: int) -> None:
    engine = trainer.model._engine
    elements = sum(prod(engine.net.parameters[name].shape) for name in engine.trainable())
    trainer.stats._dense_bytes += 4 * elements * updates
