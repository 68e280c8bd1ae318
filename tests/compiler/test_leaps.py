"""Circuits large enough for leaps and marks, at the thresholds that users get."""

from unittest import mock

import numpy as np
import pytest
from harsh_conditions import after_poisoning

import neuropil as nl
from neuropil import ops
from neuropil.backends.cpu import executable
from neuropil.ir.program import Scan

SIZES = {"many": 30_000, "few": 100}
STEPS, WATCHED = 60, [0, 17, 29_999]


class Cell(nl.Neuron):
    """Its numbers are small multiples of a power of two, so no order of a sum rounds."""

    v = nl.state()

    def __init__(self, bias, weights):
        self.bias = nl.param(bias)
        self.many_weight = nl.param(weights["many"], per="many")
        self.few_weight = nl.param(weights["few"], per="few")

    def forward(self, many, few):
        v = self.v + self.bias + ops.sum(self.many_weight * many) + ops.sum(self.few_weight * few)
        self.v = ops.where(v > 8, 0.0, v)
        return ops.where(v > 8, 1.0, 0.0)


def circuit(delay):
    """The net, and the spikes and voltages of its larger ensemble by NumPy."""
    random, net, wiring, biases = np.random.default_rng(0), nl.Net(), {}, {}
    for sink, size in SIZES.items():
        for source, sources in SIZES.items():
            count = max(5 * size, 5000)
            ends = random.integers(sources, size=count), random.integers(size, size=count)
            own = delay(random, count)
            wiring[source, sink] = *ends, random.integers(-8, 9, count) / 8, own
        biases[sink] = (random.random(size) < 10 / size) * random.integers(4, 20, size) / 8
        weights = {source: wiring[source, sink][2] for source in SIZES}
        net.add_ensemble(sink, Cell(biases[sink], weights), size, steps=STEPS)
    for (source, sink), (*ends, _, own) in wiring.items():
        pair = net.ensembles[source], net.ensembles[sink]
        net.add_connections(*pair, nl.Edges(*ends), to=source, delay=own, events=True)
    spikes, voltages = ({name: np.zeros((STEPS + 1, n)) for name, n in SIZES.items()} for _ in "sv")
    for step in range(STEPS):
        v = {name: voltages[name][step - 1] + biases[name] for name in SIZES}
        for (source, sink), (sources, sinks, weights, own) in wiring.items():
            np.add.at(v[sink], sinks, weights * spikes[source][np.maximum(step - own, -1), sources])
        for name in SIZES:
            spikes[name][step], voltages[name][step] = v[name] > 8, v[name] * (v[name] <= 8)
    return net, spikes["many"][:-1], voltages["many"][:-1]


DELAYS = {
    "one delay": lambda random, count: 7,
    "a delay for each edge": lambda random, count: random.integers(7, 12, count),
}


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("delay", DELAYS)
def test_parts_that_meet_only_after_the_delay_give_the_spikes_of_single_steps(delay, threads):
    net, spikes, voltages = circuit(DELAYS[delay])
    model = nl.Model(net, threads=threads)
    outputs = [nl.record("many", events=True), nl.record("many.v", neurons=WATCHED)]

    def run():
        stream = model.stream()
        return [stream.run(output=outputs, steps=steps) for steps in (3, 40, STEPS - 43)]

    with mock.patch.object(executable, "kernels_of", wraps=executable.kernels_of) as compiling:
        pieces = after_poisoning(model, run)
    assert spikes.sum() > 50
    np.testing.assert_array_equal(np.concatenate([p["many"][0].dense() for p in pieces]), spikes)
    watched = np.concatenate([piece["many.v"][0] for piece in pieces])
    np.testing.assert_array_equal(watched, voltages[:, WATCHED])
    stages = [stage for call in compiling.call_args_list for stage in call.args[0].program.stages]
    (scan,) = (stage for stage in stages if isinstance(stage, Scan))
    assert scan.leap.steps == 7 and scan.leap.equations < len(scan.body)
    assert any(tensor.name.endswith(":marks") for tensor in scan.reads)


@pytest.mark.parametrize(("delay", "leaps"), [(1, False), (7, True)])
def test_explain_shows_leaps_where_the_delay_allows_them(delay, leaps):
    text = nl.Model(circuit(lambda *_: delay)[0], threads=2).explain(1, output="many")
    assert (f"parts, which meet every {delay} steps" in text) == leaps
