"""Neurons as users write them, against the same computation in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check, draw, each_device, each_setup, wired

import neuropil as nl
from neuropil import layers, losses, ops, optim


class Weighted(nl.Neuron):
    weight = nl.param(nl.init.he_normal, per="x")
    bias = nl.param(0.0)

    def forward(self, x):
        return ops.sum(self.weight * x) + self.bias


class Spiking(nl.Neuron):
    feed = nl.param(nl.init.he_normal, per="x")
    loop = nl.param(nl.init.he_normal, per="spikes")
    v = nl.state(0.0)

    def __init__(self, decay=0.9):
        self.decay = decay

    def forward(self, x, spikes):
        v = self.decay * self.v + ops.sum(self.feed * x) + ops.sum(self.loop * spikes)
        spike = ops.surrogate(ops.where(v > 1, 1.0, 0.0), like=(v - 1) / (1 + 10 * abs(v - 1)))
        self.v = v - spike
        return spike


class Peephole(nl.Neuron):
    c = nl.state(0.25)
    peep = nl.param(nl.init.normal(0, 0.5), shape=3)

    def forward(self, from_input, from_hidden):
        i, f, g, o = from_input + from_hidden
        keep = ops.sigmoid(f + self.peep[0] * self.c)
        self.c = keep * self.c + ops.sigmoid(i + self.peep[1] * self.c) * ops.tanh(g)
        return ops.sigmoid(o + self.peep[2] * self.c) * ops.tanh(self.c)


@each_setup
def test_recurrent_spiking_neurons(setup):
    def build(x):
        cells = wired(x, Spiking(0.8), 9, nl.all_to_all)
        x.net.add_connections(cells, cells, nl.all_to_all, delay=1)
        return cells

    def peer(p, x):
        v = spike = x.new_zeros(len(x), 9)
        spikes = []
        for now in x.unbind(1):
            v = 0.8 * v + now @ p["cell.feed"].T + spike @ p["cell.loop"].T
            smooth = (v - 1) / (1 + 10 * abs(v - 1))
            spike = (v > 1) + (smooth - smooth.detach())
            v = v - spike
            spikes.append(spike)
        return torch.stack(spikes, 1)

    check(setup, build, peer, (5,), steps=12)


@each_setup
def test_peephole_lstm(setup):
    def build(x):
        inputs = wired(x, Weighted(), (4, 7), nl.all_to_all, name="ih")
        cells = wired(inputs, Peephole(), 7, lambda i: np.s_[:, i])
        hidden = wired(cells, Weighted(), (4, 7), nl.all_to_all, name="hh", delay=1)
        x.net.add_connections(hidden, cells, lambda i: np.s_[:, i])
        return cells

    def peer(p, x):
        h, c, results = x.new_zeros(len(x), 7), x.new_full((len(x), 7), 0.25), []
        peep = p["cell.peep"].T
        for now in x.unbind(1):
            sums = now @ p["ih.weight"].mT + h @ p["hh.weight"].mT
            i, f, g, o = sums + (p["ih.bias"] + p["hh.bias"])[:, None]
            c = (f + peep[0] * c).sigmoid() * c + (i + peep[1] * c).sigmoid() * g.tanh()
            h = (o + peep[2] * c).sigmoid() * c.tanh()
            results.append(h)
        return torch.stack(results, 1)

    check(setup, build, peer, (3,), steps=6)


@each_setup
def test_a_delay_reads_0_before_the_start(setup):
    def build(x):
        return wired(x, ops.exp, 3, nl.one_to_one, delay=2)

    check(setup, build, lambda p, x: F.pad(x, (0, 0, 2, -2)).exp(), (3,), steps=5)


@each_setup
def test_a_convolution_written_with_a_mapping(setup):
    def build(x):
        window = lambda f, y, x: np.s_[:, y - 1 : y + 2, x - 1 : x + 2]  # noqa: E731
        return wired(x, Weighted(), (4, 5, 7), window, share=(1, 2), fill=0.0)

    check(setup, build, lambda p, x: F.conv2d(x, p["cell.weight"], p["cell.bias"], 1, 1), (3, 5, 7))


@each_setup
def test_a_table_mapping_with_parameters_shared_by_labels(setup):
    starts, kinds = [4, 0, 4, 2, 7, 1], np.array([2, 0, 0, 2, 3, 2])

    def build(x):
        window = lambda i: slice(starts[i], starts[i] + 3)  # noqa: E731
        return wired(x, Weighted(), 6, window, share={"weight": kinds, "bias": (0,)})

    def peer(p, x):
        assert (p["cell.weight"].shape, p["cell.bias"].shape) == ((4, 3), ())
        return (x.unfold(1, 3, 1)[:, starts] * p["cell.weight"][kinds]).sum(2) + p["cell.bias"]

    check(setup, build, peer, (10,))


@each_setup
def test_recurrent_edges_with_weights_shared_by_labels(setup):
    sources, sinks, kinds = np.random.default_rng(0).integers([[7], [6], [4]], size=(3, 25))

    class Rate(nl.Neuron):
        weight = nl.param(nl.init.he_normal, per="others")

        def forward(self, drive, others):
            return ops.tanh(drive + ops.sum(self.weight * others))

    def build(x):
        cells = wired(x, Rate(), 7, nl.one_to_one, share={"weight": kinds})
        x.net.add_connections(cells, cells, nl.Edges(sources, sinks), delay=1)
        return cells

    def peer(p, x):
        rates = [torch.zeros_like(x[:, 0])]
        for now in x.unbind(1):
            terms = rates[-1][:, sources] * p["cell.weight"][kinds]
            rates.append(now.index_add(1, torch.tensor(sinks), terms).tanh())
        return torch.stack(rates[1:], 1)

    check(setup, build, peer, (7,), steps=4)


@each_setup
def test_edges_with_the_same_sinks_combine_edge_by_edge(setup):
    left, right, sinks = np.random.default_rng(0).integers(5, size=(3, 17))

    def build(x):
        cells = wired(x, lambda a, b: ops.sum(a * b), 5, nl.Edges(left, sinks))
        x.net.add_connections(x, cells, nl.Edges(right, sinks))
        return cells

    def peer(p, x):
        return torch.zeros_like(x).index_add(1, torch.tensor(sinks), x[:, left] * x[:, right])

    check(setup, build, peer, (5,))


@each_device
def test_a_statistic_is_the_mean_of_what_is_assigned_and_only_training_assigns_it(device):
    class Tracker(nl.Neuron):
        level = nl.statistic(5.0)
        gain = nl.param(1.0)

        def forward(self, x):
            self.level = x
            return self.gain * self.level

    net, labels = nl.Net(), np.array([0, 1, 0])
    cells = wired(net.add_input("x", 3), Tracker(), 3, nl.one_to_one, share={"level": labels})
    losses.mse(cells, "x")
    model, x = nl.Model(net, device=device), draw(np.random.default_rng(0), 7, 3)
    assert np.array_equal(model.predict(x), np.full((7, 3), 5))
    assert np.array_equal(model.predict(x, phase="train"), x)
    nl.Trainer(model, optim.SGD()).step(x)
    assert_close(model.state_dict()["cell.level"], [x[:, ::2].mean(), x[:, 1].mean()], "float32")


@each_setup
def test_batch_mean_follows_share_in_a_neuron_with_no_fields(setup):
    def build(x):
        centred = lambda x: (x - ops.batch_mean(x)) * ops.batch_count()  # noqa: E731
        return wired(x, centred, (3, 4), nl.one_to_one, share=(0,))

    check(setup, build, lambda p, x: (x - x.mean((0, 1))) * len(x) * 3, (3, 4))


@each_device
def test_bounds_hold_after_an_update_and_untrainable_parameters_stay(device):
    class Bounded(nl.Neuron):
        gain = nl.param(0.5, bounds=(0, None))
        offset = nl.param(np.array([1.0, 2.0]), trainable=False)

        def forward(self, x):
            return self.gain * x + self.offset

    net = nl.Net()
    net.add_loss(wired(net.add_input("x", 2), Bounded(), 2, nl.one_to_one))
    model = nl.Model(net, device=device)
    nl.Trainer(model, optim.SGD(1.0)).step(np.array([[3.0, -3.0]]))
    assert model.params["cell.gain"].value.tolist() == [0, 3.5]
    assert model.params["cell.offset"].value.tolist() == [1, 2]


def test_arguments_are_fed_by_name_in_order_or_left_to_their_default():
    class Digits(nl.Neuron):
        def forward(self, a, b, *rest, last, unfed=7):
            return sum(10**place * x for place, x in enumerate([a, b, *rest, last, unfed]))

    net = nl.Net()
    x = net.add_input("x", 6)
    cell = net.add_ensemble("cell", Digits(), ())
    for position, to in enumerate(["b", "rest", None, "last", None], 1):
        net.add_connections(x, cell, lambda position=position: position, to=to)
    assert nl.Model(net, device="reference").predict(np.arange(6)[None]) == 745213


@each_device
def test_losses_add_by_weight_divisor_and_phase(device):
    net = nl.Net()
    x = net.add_input("x", 2)
    positive = layers.apply(lambda x: x > 0, x)
    net.add_loss(x, weight=2.0)
    net.add_loss(x, divide_by=positive, phase="train")
    net.add_metric("positives", positive)
    model, batch = nl.Model(net, device=device), np.array([[1.0, 2.0], [-3.0, 9.0]])
    assert model.test(batch) == pytest.approx({"loss": 9, "positives": 1.5})
    assert model.gradients(batch, ["x"])[0] == pytest.approx(9 + 3)
