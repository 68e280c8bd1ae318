"""Seeds, and streams that run many steps at once and show their states."""

import numpy as np
import pytest
import torch

import neuropil as nl
from neuropil import layers, losses, ops, optim, parallel

DEVICES = pytest.mark.parametrize("device", ["cpu", "reference"])


class Noisy(nl.Neuron):
    v = nl.state(0.25)
    latest = nl.state(-1.0)  # its neuron never reads it

    def forward(self, x, echo):
        self.v = 0.8 * self.v + x + 0.3 * echo + 0.1 * ops.normal()
        self.latest = x
        return ops.tanh(self.v)


def noisy_net():
    net = nl.Net()
    cells = net.add_ensemble("cells", Noisy(), 3)
    net.add_connections(layers.dense(net.add_input("x", 2, sequence=True), 3), cells, nl.one_to_one)
    net.add_connections(cells, cells, nl.one_to_one, delay=3)
    losses.mse(cells, "y")
    return net


X = np.random.default_rng(0).normal(size=(2, 9, 2))


def test_a_seed_gives_another_trial_and_compiles_nothing(monkeypatch):
    model = nl.Model(noisy_net(), seed=4)
    first, weights = model.predict(X), model.state_dict()
    monkeypatch.setattr(type(model._engine.device), "compile", None)
    other = model.predict(X, seed=5)
    assert np.abs(first - other).mean() > 0.01
    np.testing.assert_array_equal(model.predict(X, seed=4), first)
    np.testing.assert_array_equal(model.predict(X), first)
    model.seed = 5
    np.testing.assert_array_equal(model.predict(X), other)
    np.testing.assert_equal(model.state_dict(), weights)
    with pytest.raises(ValueError, match="seed"):
        model.predict(X, seed=-1)


@pytest.mark.parametrize("cluster", [None, parallel.Threads(2)], ids=["alone", "threads"])
def test_a_trainer_follows_a_new_seed(cluster, tmp_path):
    batch, model = (X, np.zeros((2, 9, 3))), nl.Model(noisy_net(), device="reference")
    trainer = nl.Trainer(model, optim.SGD(0.0), batch_size=2, cluster=cluster)
    trainer.step(batch)
    before = model.gradients(batch)[0]
    model.seed = 7
    expected = model.gradients(batch)[0]
    assert expected != pytest.approx(before, rel=1e-4)
    assert trainer.step(batch) == pytest.approx(expected, rel=1e-6)
    model.save(tmp_path / "model")
    assert nl.Model.load(tmp_path / "model").seed == 7


@DEVICES
def test_a_stream_cut_anywhere_is_predict(device):
    model = nl.Model(noisy_net(), dtype="float64", device=device)
    expected = model.predict(X, ["cells", "cells.v", "cells.latest"], seed=3)
    stream = model.stream(seed=3)
    for cut in range(1, 8):
        pieces = [stream.run(X[:, :cut]), stream.step(X[:, cut])[:, None]]
        for name in "cells.v", "cells.latest":
            np.testing.assert_allclose(stream.state[name], expected[name][:, cut], rtol=1e-12)
        pieces.append(stream.run(X[:, cut + 1 :], ["cells"])["cells"])
        np.testing.assert_allclose(np.concatenate(pieces, 1), expected["cells"], rtol=1e-12)
        stream.reset()
    stream.reset(seed=8)
    np.testing.assert_allclose(stream.run(list(X)), model.predict(X, seed=8), rtol=1e-12)


def test_a_run_goes_on_with_the_past_and_with_another_sequence():
    net, random = nl.Net(), np.random.default_rng(0)
    own = layers.attention(net.add_input("x", 4, sequence=True), 2, causal=True)
    layers.attention(own, 2, context=net.add_input("source", 4, sequence="source"))
    model = nl.Model(net, dtype="float64", device="reference")
    x, source = random.normal(size=(2, 40, 4)), [random.normal(size=(n, 4)) for n in (3, 6)]
    stream = model.stream()
    pieces = [stream.run({"x": x[:, :5], "source": source}), stream.run({"x": x[:, 5:]})]
    expected = model.predict({"x": x, "source": source})
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected, rtol=1e-9)


class Doubling(nl.Neuron):
    v = nl.state(1.0)

    def forward(self):
        self.v = 2 * self.v
        return self.v


@DEVICES
def test_a_net_with_no_input_runs_from_a_set_state_and_past_its_steps(device):
    net = nl.Net()
    net.add_ensemble("cells", Doubling(), 2, steps=3)
    stream = nl.Model(net, device=device).stream()
    assert dict(stream.state).keys() == {"cells.v"}
    assert stream.state["cells.v"].tolist() == [[1, 1]]
    assert stream.run()[:, :, 0].tolist() == [[2, 4, 8]]
    assert stream.run(steps=4)[:, :, 0].tolist() == [[16, 32, 64, 128]]
    stream.state["cells.v"][:] = 0  # a copy
    stream.state["cells.v"] = stream.state["cells.v"] / 128
    assert stream.run(steps=1).tolist() == [[[2, 2]]]
    stream.reset()
    stream.state["cells.v"] = [[3, 5], [7, 9]]
    assert stream.run(steps=2).tolist() == [[[6, 10], [12, 20]], [[14, 18], [28, 36]]]


def test_what_does_not_fit_is_refused_and_the_state_is_kept():
    stream = nl.Model(noisy_net(), device="reference").stream()
    with pytest.raises(nl.DataError, match=r"shape \(examples, 3\), but the values have \(3,\)"):
        stream.state["cells.v"] = np.zeros(3)
    stream.run(X)
    kept = stream.state["cells.v"]
    for call, cause in [
        (lambda: stream.run([X[0], X[1, :4]]), "from 4 to 9 steps"),
        (lambda: stream.run(X, steps=5), "steps is 5, but the data has 9"),
        (lambda: stream.run(X[:1]), "holds the state of 2 examples"),
        (lambda: stream.state.__setitem__("cells.v", np.zeros((3, 3))), r"shape \(2, 3\)"),
        (lambda: stream.state.__setitem__("cells.v", np.nan), "must be finite"),
        (lambda: stream.state.__setitem__("cells.v", "0"), "takes numbers"),
    ]:
        with pytest.raises(nl.DataError, match=cause):
            call()
    with pytest.raises(KeyError, match=r"no state 'cell\.v'"):
        stream.state["cell.v"]
    np.testing.assert_array_equal(stream.state["cells.v"], kept)


def test_a_run_keeps_only_the_last_steps_of_a_state_in_a_cycle():
    model = nl.Model(noisy_net())
    model.stream().run(X)
    (compiled,) = model._engine._compiled.values()
    layouts = model._engine.device.plan(compiled.request, 1).layouts
    assert ("cells.v", 1) in {(tensor.name, layout.ring) for tensor, layout in layouts.items()}


def test_memory_and_explain_describe_a_prediction():
    model = nl.Model(noisy_net())
    outputs = None, "cells", nl.record("cells", last=True)
    training, predicting, last = (model.memory(4, 500, output=own)["arena"] for own in outputs)
    assert last < predicting < training and last < training / 2
    assert "gate" in model.explain()
    assert "gate" not in model.explain(output=["cells.v"])
    with pytest.raises(ValueError, match="no optimizer"):
        model.memory(optimizer=optim.Adam(), output="cells")


@DEVICES
@pytest.mark.parametrize("reset", ["subtract", "zero"])
def test_a_refractory_neuron_with_a_learned_decay_behind_a_synapse(device, reset):
    net = nl.Net()
    current = layers.synapse(net.add_input("x", 4, sequence=True), 0.5)
    settings = {"reset_mechanism": reset, "refractory": 2, "learn_beta": True}
    net.add_loss(layers.lif(current, 0.8, name="cells", **settings))
    model = nl.Model(net, dtype="float64", device=device)
    x = np.random.default_rng(0).uniform(0, 0.8, (3, 20, 4))

    beta = torch.full((4,), 0.8, dtype=torch.float64, requires_grad=True)
    current = v = torch.zeros(3, 4, dtype=torch.float64)
    last_spike, spikes = torch.full((3, 4), -9), []
    for step, given in enumerate(torch.from_numpy(x).unbind(1)):
        current, has_fired = 0.5 * current + given, v > 1
        decayed = beta * v - has_fired.double() if reset == "subtract" else beta * v * ~has_fired
        v = decayed + current * (step - last_spike > 2)
        smooth = torch.atan(torch.pi * (v - 1)) / torch.pi
        spikes.append((v > 1) + (smooth - smooth.detach()))
        last_spike = torch.where(v > 1, step, last_spike)
    spikes = torch.stack(spikes, 1)
    (spikes.sum() / 60).backward()

    assert 20 < spikes.sum() < 120
    np.testing.assert_array_equal(model.predict(x), spikes.detach())
    np.testing.assert_allclose(model.gradients(x)[1]["cells.beta"], beta.grad, rtol=1e-9)
