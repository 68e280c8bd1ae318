"""Nets and data that the tests of models, data, optimizers and training share.

They are few, so that the tests share compiled kernels too.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import neuropil as nl
from neuropil import layers, losses, ops


def classifier(dropout=0.0, batch_norm=False):
    net = nl.Net()
    hidden = layers.dense(net.add_input("x", 5), 7, name="hidden")
    if batch_norm:
        hidden = layers.batch_norm(hidden, name="norm")
    hidden = layers.tanh(hidden, name="squashed")
    if dropout:
        hidden = layers.dropout(hidden, dropout, name="dropped")
    losses.cross_entropy(layers.dense(hidden, 3, name="logits"), "label")
    return net


def labelled(count=50, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 5)).astype(np.float32)
    return x, x[:, :3].argmax(axis=1)


def regressor():
    net = nl.Net()
    losses.mse(layers.dense(net.add_input("x", 5), 1, name="line"), "y")
    return net


class Leaky(nl.Neuron):
    weight = nl.param(nl.init.xavier_normal, per="x")
    v = nl.state(0.5)

    def forward(self, x):
        self.v = 0.8 * self.v + ops.sum(self.weight * x)
        return ops.tanh(self.v)


def recurrent():
    net = nl.Net()
    x = net.add_input("x", 2, sequence=True)
    cell = net.add_ensemble("cell", Leaky(), 3)
    net.add_connections(x, cell, nl.all_to_all)
    losses.mse(layers.dense(cell, 1, name="out"), "y")
    return net


def sequences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return tuple([rng.standard_normal((n, width)) for n in lengths] for width in (2, 1))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def assert_close(actual, expected, tolerance):
    """By the relative error in norm."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def python_command(code, *arguments):
    """Runs code in a process that can import this module."""
    preamble = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    return [sys.executable, "-c", preamble + code, *map(str, arguments)]


def run_python(code, *arguments):
    done = subprocess.run(
        python_command(code, *arguments), capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Recorder(nl.callbacks.Callback):
    def __init__(self):
        self.losses, self.events = [], []

    def on_step(self, trainer, loss):
        self.losses.append(loss)
        self.events.append(("step", trainer.iteration, trainer.epoch))

    def on_epoch(self, trainer, metrics):
        self.events.append(("epoch", trainer.iteration, trainer.epoch))

    def on_end(self, trainer):
        self.events.append(("end", trainer.iteration, trainer.epoch))
