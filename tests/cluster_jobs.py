"""Nets and data that the tests of all clusters share. Ranks of `mpiexec` import this too."""

from contextlib import nullcontext

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim

COUNT, BATCH = 41, 10  # the last batch has one example, so some workers have none
OPTIMIZERS = {"float32": lambda: optim.SGD(0.05, momentum=0.9), "float64": lambda: optim.Adam(0.01)}


def mixed(split=False):
    """Several inputs, a recurrent layer, batch norm and dropout."""
    net = nl.Net()
    series, table = net.add_input("series", 2, sequence=True), net.add_input("table", 3)
    summary = layers.last_step(layers.rnn(series, 4, name="cell"))
    with net.subgroup(1) if split else nullcontext():
        # Batch norm cancels a bias, whose gradient is then only rounding, which Adam magnifies.
        hidden = layers.dense(layers.concat([summary, table]), 6, bias=False, name="hidden")
        hidden = layers.dropout(layers.tanh(layers.batch_norm(hidden, name="norm")), 0.25)
        losses.cross_entropy(layers.dense(hidden, 3, name="logits"), "label")
    return net


def mixed_data(count=COUNT):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((count, 3))
    series = [rng.standard_normal((length, 2)) for length in rng.integers(1, 6, count)]
    return series, table, table.argmax(axis=1)


def mixed_trainer(dtype="float32", split=False, **options):
    model = nl.Model(mixed(split), dtype=dtype)
    return nl.Trainer(model, OPTIMIZERS[dtype](), batch_size=BATCH, **options)


def counter(count=COUNT, **options):
    """Its weight `k` falls by 1 over the batch's rows whenever example `k` is trained on."""
    net = nl.Net()
    net.add_loss(layers.dense(net.add_input("x", count), 1, bias=False, name="seen"))
    model = nl.Model(net)
    model.params["seen.weight"].value = 0
    return nl.Trainer(model, optim.SGD(1.0), batch_size=BATCH, **options)


def assert_each_example_was_used_once(trainer, count=COUNT):
    weights = np.sort(-trainer.model.params["seen.weight"].value.ravel())
    last = count % BATCH
    np.testing.assert_allclose(weights, [1 / BATCH] * (count - last) + [1 / last] * last, rtol=1e-5)
    assert trainer.iteration == -(-count // BATCH)


def assert_same_weights(actual, expected, tolerance=1e-5):
    actual, expected = actual.model.state_dict(), expected.model.state_dict()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)


class Raises(nl.callbacks.Callback):
    def __init__(self, iteration, error=None):
        self.iteration, self.error = iteration, error or OSError("the disk is on fire")

    def on_step(self, trainer, loss):
        if trainer.iteration == self.iteration:
            raise self.error
