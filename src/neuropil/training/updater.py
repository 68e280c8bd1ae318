"""Makes one update. It owns the optimizer's state, and knows nothing of epochs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from neuropil.backends.protocol import Peers, Storage
from neuropil.data.batch import Batch
from neuropil.ir.request import BUILT_IN_SETTINGS, Fault, Port, Request, StoredKey
from neuropil.ir.tensor import LARGEST_INDEX, Array
from neuropil.model import faults
from neuropil.model.engine import FIRST_ROW, FIRST_STEP, ITERATION, SEED, Compiled, Engine
from neuropil.model.totals import Totals
from neuropil.model.training_step import rules_for, step_request
from neuropil.optim import Optimizer
from neuropil.optim.rules import fields_in, setting_values, switched_on
from neuropil.optim.schedules import Schedule
from neuropil.optim.stored import initial_states

_LOSS = Port("loss")

Variant = bool | tuple[str, ...]
"""Whether a step also computes the metrics; or the parameters whose gradients are given."""


@dataclass(eq=False)
class _Plan:
    compiled: Compiled
    updated: tuple[str, ...]
    scheduled: list[tuple[int, Schedule]] = field(default_factory=list)
    written: Hashable = None
    """The versions that its settings were written for."""


@dataclass(frozen=True)
class Part:
    """A worker's part in a step that several compute together."""

    replicated: bool
    subgroup: int | None
    parameters: frozenset[str]
    """Those that it updates."""


class Updater:
    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        rows: int,
        carried: bool,
        part: Part | None = None,
    ) -> None:
        self.engine, self.optimizer, self._part = engine, optimizer, part
        self._generation = engine.generation
        self.iteration = 0
        self.history: dict[StoredKey, Storage] = {}
        self._usual_rows, self._carried = rows, carried
        # Adam's correction counts a parameter's own updates, so those it sits out are counted.
        self._missed = dict.fromkeys(engine.net.parameters, 0)
        self._updated: tuple[str, ...] = ()
        self._updated_since = 0

        self._plans: dict[tuple[Request, int], _Plan] = {}
        self._structure: Hashable = None
        self._plans_of_structure: dict[tuple[Variant, int], _Plan] = {}
        self._latest: tuple[Hashable, _Plan] | None = None

    def program(self, rows: int, metrics: bool) -> Compiled:
        with self.engine.lock:
            return self._plan(rows, metrics).compiled

    def update(
        self, batch: Batch, metrics: bool = False, totals: Totals | None = None, first_step: int = 0
    ) -> float:
        """Returns the loss before it. The outputs stay readable while the caller holds the lock."""
        engine = self.engine
        with engine.lock:
            plan = self._plan(batch.rows, metrics)
            executable = plan.compiled.executable
            if self._carried:
                executable.settings[FIRST_STEP] = first_step
            fault = self._run(plan, batch.inputs, batch.rows, batch.steps)
            if fault:
                raise self.explain(fault, plan.compiled, batch)
            if totals is not None:
                totals.add(executable)
            return executable.read_number(_LOSS)

    def run_share(
        self, batch: Batch, metrics: bool, first_row: int, first_step: int, peers: Peers | None
    ) -> tuple[Fault, Compiled]:
        """Trains on some rows of a larger batch. The caller holds the lock, and explains faults."""
        plan = self._plan(batch.rows, metrics)
        settings = plan.compiled.executable.settings
        settings[SEED] = self.engine.seed & LARGEST_INDEX
        settings[FIRST_ROW], settings[FIRST_STEP] = first_row, first_step
        return self._run(plan, batch.inputs, batch.rows, batch.steps, peers), plan.compiled

    def apply(self, gradients: Mapping[str, Array]) -> None:
        batch = Batch({Port("gradient", name): g for name, g in gradients.items()}, 1, 1, range(1))
        with self.engine.lock:
            plan = self._plan(1, tuple(gradients))
            if fault := self._run(plan, batch.inputs, 1, 1):
                raise self.explain(fault, plan.compiled, batch)

    def missed(self) -> dict[str, int]:
        """For each parameter, the count of updates that left it out."""
        recent, updated = self.iteration - self._updated_since, set(self._updated)
        return {name: n if name in updated else n + recent for name, n in self._missed.items()}

    def resume(self, iteration: int, missed: Mapping[str, int]) -> None:
        self.iteration = self._updated_since = self.engine.iteration = iteration
        self._missed = {name: missed.get(name, 0) for name in self._missed}
        self._latest = None

    def adopt(self, optimizer: Optimizer) -> None:
        """Goes on with another optimizer of the same kind. What is compiled is kept."""
        self.optimizer, self._latest, self._structure = optimizer, None, None
        for plan in self._plans.values():
            plan.written = None

    def read_history(self) -> dict[StoredKey, Array]:
        return {key: kept.read() for key, kept in self.history.items()}

    def write_history(self, arrays: Mapping[StoredKey, Array]) -> None:
        """What is not among them begins anew."""
        for key in self.history.keys() - arrays.keys():
            self._reset_state(key)
        for key, values in arrays.items():
            self.write_state(key, values)

    def write_state(self, key: StoredKey, values: Array) -> None:
        if key not in self.history:
            self.history[key] = self.engine.device.allocate(key[0])
        self.history[key].write(values)

    def drop_stale_programs(self) -> None:
        """Lets go of programs that point into storage which the engine has released."""
        if self._generation != self.engine.generation:
            self._generation = self.engine.generation
            self._plans, self._plans_of_structure, self._latest = {}, {}, None

    def keep_programs(self) -> None:
        """Says that the engine has released nothing that this worker's own part uses."""
        self._generation = self.engine.generation

    def _run(
        self,
        plan: _Plan,
        inputs: Mapping[Port, Array],
        rows: int,
        steps: int,
        peers: Peers | None = None,
    ) -> Fault:
        executable, iteration = plan.compiled.executable, self.iteration
        settings = executable.settings
        settings[ITERATION] = iteration & LARGEST_INDEX
        for position, schedule in plan.scheduled:
            settings[position] = schedule(iteration)
        fault = executable.run(inputs, rows, steps, peers)
        if not fault or fault == Fault.UPDATE:
            self.iteration = iteration + 1
            self.engine.writes += 1
        self.engine.iteration = self.iteration
        return fault

    def explain(self, fault: Fault, compiled: Compiled, batch: Batch) -> Exception:
        """The error that names the culprit, which is found by running the batch again."""
        if fault & Fault.INDEX:
            return faults.index_error(self.engine, compiled, batch)
        if fault & Fault.LOSS:
            return faults.loss_error(self.engine, compiled, batch)
        return faults.update_error(self.engine, compiled, batch)

    def _plan(self, rows: int, variant: Variant) -> _Plan:
        """With its settings written. Unless something changed, it is the latest one."""
        key = (rows, variant, self.optimizer._version, self.engine.version)
        latest = self._latest
        if latest is not None and latest[0] == key:
            return latest[1]
        plan = self._find_plan(rows, variant)
        if plan.updated != self._updated:
            self._missed, self._updated_since = self.missed(), self.iteration
            self._updated = plan.updated
        versions = (*key[2:], self._updated_since)
        if plan.written != versions:
            self._write_settings(plan)
            plan.written = versions
        self._latest = (key, plan)
        return plan

    def _find_plan(self, rows: int, variant: Variant) -> _Plan:
        engine, optimizer, part = self.engine, self.optimizer, self._part
        self.drop_stale_programs()
        tunings = [(own.frozen, own.gradient_clip is None) for own in engine.tuning.values()]
        structure = (optimizer._constants_version, switched_on(optimizer), tuple(tunings))
        if structure != self._structure:
            self._structure, self._plans_of_structure = structure, {}
        # Workers exchange buffers as they lie, so all of them must keep to one class.
        row_class = engine.device.row_class(max(self._usual_rows, 0 if part else rows))
        if (variant, row_class) not in self._plans_of_structure:
            if isinstance(variant, tuple):
                rules = rules_for(engine, optimizer, variant)
                request = Request("train", rules=rules, given_gradients=True)
            else:
                request = step_request(engine, optimizer, self._carried)
                request = replace(request, metrics=variant and bool(engine.net.metrics))
                if part is not None:
                    request = replace(request, replicated=part.replicated, subgroup=part.subgroup)
            if (request, row_class) not in self._plans:
                self._plans[request, row_class] = self._compile(request, row_class)
            self._plans_of_structure[variant, row_class] = self._plans[request, row_class]
        return self._plans_of_structure[variant, row_class]

    def _compile(self, request: Request, row_class: int) -> _Plan:
        engine, initial = self.engine, initial_states(self.optimizer)
        for name, rule in request.rules:
            if self._part is not None and name not in self._part.parameters:
                continue
            for state in fields_in(rule):
                if (name, state) not in self.history:
                    self.history[name, state] = engine.device.allocate(name)
                    if initial[state]:
                        self._reset_state((name, state))
        compiled = engine.compile(request, row_class, engine.stored | self.history)
        return _Plan(compiled, tuple(name for name, _ in request.rules))

    def _reset_state(self, key: StoredKey) -> None:
        shape, initial = self.engine.net.parameters[key[0]].shape, initial_states(self.optimizer)
        self.history[key].write(np.full(shape, initial[key[1]], self.engine.dtype))

    def _write_settings(self, plan: _Plan) -> None:
        executable, values = plan.compiled.executable, dict(setting_values(self.optimizer))
        plan.scheduled = []
        for position, name in enumerate(executable.program.settings):
            if name in BUILT_IN_SETTINGS:
                continue
            if name in values:
                value = values[name]
            else:
                kind, _, parameter = name.partition(":")
                tuning = self.engine.tuning[parameter]
                value = self._missed[parameter] if kind == "missed" else getattr(tuning, kind)
            if isinstance(value, Schedule):
                plan.scheduled.append((position, value))
            else:
                executable.settings[position] = value
