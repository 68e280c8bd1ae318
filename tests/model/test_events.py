"""Circuits at events, against plain loops in NumPy."""

import numpy as np
import pytest
from harsh_conditions import set_thresholds

import neuropil as nl
from neuropil import layers, losses, ops
from neuropil.compiler.events import edges
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.model import long_calls, stream

NEURONS, SYNAPSES = 300, 9000
SPIKES = nl.record("cells", events=True)
RANDOM = np.random.default_rng(0)
SOURCES, SINKS = RANDOM.integers(NEURONS, size=(2, SYNAPSES))
WEIGHTS = RANDOM.integers(-8, 6, SYNAPSES) / 16  # sums of these are exact in any order
DELAYS = {"one": 1, "long": 7, "for each edge": RANDOM.integers(1, 9, SYNAPSES)}


class Cell(nl.Neuron):
    weight, alive, noise = nl.param(WEIGHTS, per="spikes"), nl.param(1.0), nl.param(0.0)
    v = nl.state()

    def forward(self, drive, spikes):
        v = self.v + drive + ops.sum(self.weight * spikes) + self.noise * ops.normal()
        self.v = ops.where(v > 1, 0.0, ops.maximum(v, -1))
        return ops.where(v > 1, 1.0, 0.0) * self.alive


def circuit(delay=1, events=None, **options):
    net = nl.Net()
    drive = net.add_input("drive", NEURONS, sequence=True)
    cells = net.add_ensemble("cells", Cell(), NEURONS)
    net.add_connections(drive, cells, nl.one_to_one)
    net.add_connections(cells, cells, nl.Edges(SOURCES, SINKS), delay=delay, events=events)
    return nl.Model(net, **options)


def by_loop(drive, delay, alive=1):
    v, spikes, arriving = np.zeros(NEURONS), [], np.zeros((len(drive) + 9, NEURONS))
    for step, current in enumerate(drive):
        v = v + current + arriving[step]
        spikes.append((v > 1) * alive)
        v = np.where(v > 1, 0, np.maximum(v, -1))
        np.add.at(arriving, (step + delay, SINKS), WEIGHTS * spikes[-1][SOURCES])
    return np.array(spikes, float)


def drive_of(kind):
    drive = np.zeros((400, NEURONS))
    if kind == "every neuron at every step":
        drive[:] = 64
    if kind == "a burst after a long quiet":
        drive[370:374] = 64
    if kind == "ordinary":
        drive[:] = np.random.default_rng(1).integers(0, 3, NEURONS) / 32
    return drive


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(
    "kind", ["silence", "ordinary", "every neuron at every step", "a burst after a long quiet"]
)
@pytest.mark.parametrize("rows", [1, 3])
def test_no_event_is_lost(kind, delay, rows, monkeypatch):
    set_thresholds(monkeypatch, listed_events=1000, part_edges=1000)  # a burst overflows the lists
    drives = np.stack([drive_of(kind), drive_of("ordinary"), drive_of("silence")][:rows])
    found = circuit(DELAYS[delay], threads=3).predict(drives, SPIKES)
    for events, drive in zip(found, drives, strict=True):
        expected = by_loop(drive, DELAYS[delay])
        assert events.shape == expected.shape and expected.any() == drive.any()
        np.testing.assert_array_equal([events.steps, events.positions], np.nonzero(expected))
        np.testing.assert_array_equal(events.values, 1)


@pytest.mark.parametrize("events", [None, True, False])
def test_explain_shows_where_events_are_used(events):
    text = circuit(events=events).explain(1, 100, output="cells")
    assert ("only where there are events" in text) == (events is not False)


def test_events_are_refused_where_no_work_could_be_skipped():
    class Distance(nl.Neuron):
        def forward(self, x):
            return ops.sum((x - 1) ** 2)

    net = nl.Net()
    x, cells = net.add_input("x", 5), net.add_ensemble("cells", Distance(), 3)
    with pytest.raises(nl.NetError, match="events of the connection"):
        net.add_connections(x, cells, nl.all_to_all, events="yes")
    net.add_connections(x, cells, nl.all_to_all, events=True)
    with pytest.raises(nl.NetError, match=r"events=True.*zero"):
        nl.Model(net)


def test_other_trials_compile_nothing_and_sort_no_edges(monkeypatch):
    model, drive = circuit(), drive_of("ordinary")[None]
    model.predict(drive, SPIKES)
    monkeypatch.setattr(edges, "segment", None)
    monkeypatch.setattr(model._engine.device, "compile", None)
    model.params["cells.alive"].value = alive = np.arange(NEURONS) % 3 > 0
    [events] = model.predict(2 * drive[:, :333], SPIKES)
    np.testing.assert_array_equal(events.dense(), by_loop(2 * drive[0, :333], 1, alive))
    model.params["cells.noise"].value = np.full(NEURONS, 0.1)
    counts = [len(model.predict(drive, SPIKES, seed=seed)[0].steps) for seed in (1, 2, 1)]
    assert counts[0] == counts[2] != counts[1]


def test_new_weights_reach_the_sorted_copy(monkeypatch):
    set_thresholds(monkeypatch, gathered_elements=4)
    model, drive = circuit(), drive_of("ordinary")[None]
    model.params["cells.weight"].value = 0 * WEIGHTS
    model.predict(drive, SPIKES)
    model.params["cells.weight"].value = WEIGHTS
    np.testing.assert_array_equal(model.predict(drive, SPIKES)[0].dense(), by_loop(drive[0], 1))


def test_a_stream_goes_on_after_ctrl_c(monkeypatch):
    monkeypatch.setattr(long_calls, "PIECE_SECONDS", 0)
    monkeypatch.setattr(long_calls, "FIRST_PIECE_ELEMENTS", 64 * NEURONS)
    drive, live = drive_of("ordinary")[None], circuit(DELAYS["for each edge"]).stream()
    run_checked, calls = stream.run_checked, []

    def interrupted(*arguments):
        calls.append(run_checked(*arguments))
        if len(calls) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(stream, "run_checked", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        live.run(drive, SPIKES)
    assert 0 < live.steps < 400
    parts = [*caught.value.results, *live.run(drive[:, live.steps :], SPIKES)]
    joined = np.concatenate([part.dense() for part in parts])
    np.testing.assert_array_equal(joined, by_loop(drive[0], DELAYS["for each edge"]))


def test_a_long_run_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(long_calls, "QUIET_SECONDS", 0)
    monkeypatch.setattr(long_calls, "FIRST_PIECE_ELEMENTS", 64 * NEURONS)
    monkeypatch.setattr(long_calls, "is_watched", lambda: True)
    circuit().predict(drive_of("ordinary")[None], SPIKES)
    assert "400/400" in capsys.readouterr().err


def test_more_steps_take_no_larger_arena():
    net = nl.Net()
    cells = net.add_ensemble("cells", Cell(), NEURONS, steps=1)
    net.add_connections(cells.state("v"), cells, nl.one_to_one, delay=1, before=2.0)
    net.add_connections(cells, cells, nl.Edges(SOURCES, SINKS), delay=3)
    model, sizes = nl.Model(net), []
    for steps in 20_000, 200_000:
        assert len(model.stream().run(output=SPIKES, steps=steps)[0].steps)
        sizes.append(model._engine.device.arena.memory.size)
    assert sizes[1] == sizes[0] < 16 * THRESHOLDS.listed_events


def test_a_long_input_of_events_is_dense_only_a_piece_at_a_time(monkeypatch):
    set_thresholds(monkeypatch, listed_events=1000)
    model, steps = circuit(), 300_000
    [events] = model.predict([nl.Events([steps - 1], [7], [2.0], shape=(steps, NEURONS))], SPIKES)
    assert (events.steps.tolist(), events.positions.tolist()) == ([steps - 1], [7])
    planned = model.memory(1, steps, output=SPIKES)["arena"]
    assert model._engine.device.arena.memory.size <= planned < 1.1 * long_calls.PIECE_BYTES


@pytest.mark.parametrize("window", [(3, 1, 1), (5, 2, 0)])
def test_a_sliding_window_over_events_and_its_gradient(window, monkeypatch):
    set_thresholds(monkeypatch, event_neurons=0, event_sources=0)
    net = nl.Net()
    x = net.add_input("x", (3, 7, 6), sequence=True)
    losses.mse(layers.conv2d(x, 20, *window), "y")
    model, plain = (nl.Model(net, dtype="float64", device=d) for d in ("cpu", "reference"))
    dense = (np.random.default_rng(2).random((2, 9, 3, 7, 6)) < 0.05).astype(float)
    given, y = list(map(long_calls.events_in, dense)), plain.predict(dense)
    np.testing.assert_allclose(model.predict(given), y, atol=1e-12)
    gradients = model.gradients({"x": given, "y": -y})[1]
    for name, expected in plain.gradients({"x": dense, "y": -y})[1].items():
        np.testing.assert_allclose(gradients[name], expected, atol=1e-12)


@pytest.mark.parametrize(("sources", "neurons"), [(33, 64), (129, 100), (700, 300)])
def test_each_event_adds_to_its_weights_gradient_without_drift(sources, neurons):
    """One source fires at all 40,000 steps. A plain running sum of so many would drift."""
    random, lengths, net = np.random.default_rng(2), [1000] * 39 + [999, 1], nl.Net()
    cells = layers.dense(net.add_input("x", sources, sequence=True), neurons, name="cells")
    net.add_loss(cells * 0.1)
    dense = [np.float32(random.random((steps, sources)) < 0.02) for steps in lengths]
    for example in dense:
        example[:, -1] = 1
    x = [nl.Events(*np.nonzero(example), shape=example.shape) for example in dense]
    gradients = [nl.Model(net, threads=threads).gradients({"x": x})[1] for threads in (1, 3)]
    counts = np.concatenate(dense).sum(0, np.float64)
    shares = gradients[0]["cells.weight"] / gradients[0]["cells.bias"][:, None]
    np.testing.assert_allclose(shares, np.tile(counts / sum(lengths), (neurons, 1)), rtol=1e-5)
    np.testing.assert_array_equal(*[each["cells.weight"] for each in gradients])
