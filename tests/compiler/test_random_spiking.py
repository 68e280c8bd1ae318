import os

import numpy as np
import pytest
from harsh_conditions import (
    after_poisoning,
    treat_short_runs_as_long,
    treat_small_nets_as_large,
    use_events_wherever_they_fit,
)
from random_nets import assert_same
from random_spiking import random_spiking

import neuropil as nl
from neuropil.backends.cpu.writing import write_kernel
from neuropil.compiler.loops.kernel import kernels_of
from neuropil.ir.equations import Mode
from neuropil.ir.program import Scan
from neuropil.ir.request import Request

# A wider search: NEUROPIL_SEEDS=1000 pytest tests/compiler/test_random_spiking.py
DEFAULT_SEEDS = [*range(9), 10, 11, 89]
SEEDS = range(int(os.environ.get("NEUROPIL_SEEDS", 0))) or DEFAULT_SEEDS
CONDITIONS = [lambda _: None, treat_small_nets_as_large, treat_short_runs_as_long]


def plain(seed):
    """The interpreter, with dense data."""
    case = random_spiking(seed, False)
    data = {"x": [events.dense() for events in case.data["x"]]}
    return nl.Model(case.net, dtype="float64", device="reference"), data


def at_events(seed, monkeypatch, threads=None):
    """Half are told to use events. The others get them from sparse data and from spikes."""
    CONDITIONS[seed % 3](monkeypatch)
    use_events_wherever_they_fit(monkeypatch)
    case = random_spiking(seed, True if seed % 2 else None)
    return nl.Model(case.net, dtype="float64", threads=threads or 1 + seed // 2 % 3), case


def test_the_seeds_take_every_path(monkeypatch):
    modes, names, table_types, is_prefetched = set(), set(), set(), False
    leaps, flags_along = set(), set()
    for seed in DEFAULT_SEEDS:
        model, case = at_events(seed, monkeypatch)
        learning = Request("train", loss=True, gradients=tuple(model.params))
        for request in learning, Request(values=(case.cells.name,)):
            plan, machine = model._engine.device.plan(request, 1), model._engine.device.machine
            at_edges = (k for k in kernels_of(plan, machine) if k.equation.loops)
            is_prefetched = is_prefetched or any("prefetch" in write_kernel(k)[0] for k in at_edges)
            sums = (k for k in kernels_of(plan, machine) if k.is_sum and k.event_axis)
            flags_along.update((k.event_axis in k.free, k.event_axis.is_step) for k in sums)
            for scan in (stage for stage in plan.program.stages if isinstance(stage, Scan)):
                leaps.update((scan.backward, equation.stores[0].mode) for equation in scan.parted)
            for equation in plan.program.equations:
                table_types.update(t.data.dtype.name for t in equation.reads if t.data is not None)
                modes.update(store.mode for store in equation.stores if equation.flags)
                names.update(t.name[:2] + t.name.rpartition(":")[2] for t in equation.writes)
        monkeypatch.undo()
    assert modes >= {Mode.ASSIGN, Mode.SPREAD, Mode.ADD, Mode.PUT}
    assert is_prefetched and table_types == {"int16", "int32"}
    assert names >= {"d(at events", "ceat events", "cebusy", "cemarks"}
    assert flags_along >= {(True, False), (False, False)}
    assert leaps >= {(False, Mode.SPREAD), (False, Mode.ASSIGN), (True, Mode.ASSIGN)}


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_are_the_plain_methods(seed, monkeypatch):
    reference, dense = plain(seed)
    expected_loss, expected = reference.gradients(dense)
    model, case = at_events(seed, monkeypatch)
    loss, gradients = after_poisoning(model, lambda: model.gradients(case.data))
    assert loss == pytest.approx(expected_loss, rel=1e-9, abs=1e-12)
    for name in expected:
        assert_same(gradients[name], expected[name], 1e-9, name)


@pytest.mark.parametrize("seed", SEEDS)
def test_predictions_are_the_plain_methods_on_any_count_of_threads(seed, monkeypatch):
    (reference, dense), name = plain(seed), random_spiking(seed, False).cells.name
    expected, voltages = reference.predict(dense, [name, f"{name}.v"]), []
    for threads in 1, 3:
        model, case = at_events(seed, monkeypatch, threads)
        outputs = [nl.record(name, events=True), f"{name}.v"]
        found = after_poisoning(model, lambda: model.predict(case.data, outputs))  # noqa: B023
        for events, spikes in zip(found[name], expected[name], strict=True):
            np.testing.assert_array_equal([events.steps, events.positions], np.nonzero(spikes))
        assert_same(found[f"{name}.v"], expected[f"{name}.v"], 1e-9, "the voltages")
        voltages.append(np.concatenate(found[f"{name}.v"]))
    np.testing.assert_array_equal(*voltages)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stream_may_be_cut_between_an_event_and_its_arrival(seed, monkeypatch):
    (reference, dense), name = plain(seed), random_spiking(seed, False).cells.name + ".v"
    x = dense["x"][0][None].repeat(1 + seed % 5 // 3, 0)
    expected = reference.predict({"x": x}, name)
    stream = at_events(seed, monkeypatch)[0].stream()
    for cuts in [1], [2, 3, 4], [7]:
        stream.reset()
        parts = [stream.run({"x": part}, name) for part in np.split(x, cuts, 1)]
        assert_same(np.concatenate(parts, 1), expected, 1e-9, f"cut at {cuts}")
