"""Compares nets with PyTorch, which always computes in float64."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import neuropil as nl
from neuropil import layers

TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


class Setup(NamedTuple):
    device: str
    dtype: str
    threads: int
    batches: tuple[int, ...] = (1, 7, 65)

    def model(self, net, seed=0):
        return nl.Model(net, seed=seed, device=self.device, dtype=self.dtype, threads=self.threads)


SETUPS = [
    Setup("reference", "float64", 1),
    Setup("cpu", "float32", 3),
    Setup("cpu", "float64", 2, batches=(65,)),  # small batches would compile a second program
]
each_setup = pytest.mark.parametrize("setup", SETUPS, ids=lambda s: f"{s.device}-{s.dtype}")
each_device = pytest.mark.parametrize("device", ["reference", "cpu"])


def assert_close(actual, expected, dtype, what="the result"):
    """By the relative error in norm."""
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    assert np.shape(actual) == expected.shape, what
    error, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    assert error <= TOLERANCE[dtype] * norm, f"{what} is off by {error:.3g} in {norm:.3g}"


def draw(random, *shape):
    """Normal numbers that float32 holds exactly."""
    return random.standard_normal(shape, np.float32).astype(np.float64)


def tensors(arrays):
    floats = {name for name, array in arrays.items() if array.dtype.kind == "f"}
    return {
        name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
        if name in floats
        else torch.tensor(array)
        for name, array in arrays.items()
    }


def disturb(model, random):
    """Moves the parameters off their start, where ones and zeros would hide mistakes."""
    for parameter in model.params.values():
        parameter.value = parameter.value + 0.1 * draw(random, *parameter.value.shape)


def assert_gradients(ours, total, leaves, dtype):
    theirs = torch.autograd.grad(total, [leaves[name] for name in ours], materialize_grads=True)
    for name, expected in zip(ours, theirs, strict=True):
        assert_close(ours[name], expected, dtype, f"the gradient of {name}")


def check(setup, build, peer, *shapes, steps=None, classes=None, phase="train", batches=None):
    """Checks the result and gradients of `build(*inputs)` against `peer(weights, *inputs)`."""
    random, net = np.random.default_rng(0), nl.Net()
    inputs = [
        net.add_input(f"x{number}", shape, sequence=steps is not None, classes=classes)
        for number, shape in enumerate(shapes)
    ]
    result = build(*inputs)
    probe = net.add_input("probe", result.shape, sequence=result.sequence)
    layers.multiply(result, probe, name="score")
    model = setup.model(net)
    disturb(model, random)
    wrt = [*model.params, *(x.name for x in inputs if classes is None)]
    for rows in batches or setup.batches:
        lead = (rows,) if steps is None else (rows, steps)
        data = {
            x.name: random.integers(classes, size=lead + x.shape)
            if classes
            else draw(random, *lead, *x.shape)
            for x in inputs
        }
        leaves = tensors(model.state_dict() | data)
        expected = peer(leaves, *[leaves[x.name] for x in inputs])
        assert_close(model.predict(data, result.name, phase=phase), expected, setup.dtype)
        data["probe"] = draw(random, *expected.shape)
        _, gradients = model.gradients(data, wrt, of="score", phase=phase)
        assert list(gradients) == wrt
        total = (expected * torch.tensor(data["probe"])).sum()
        assert_gradients(gradients, total, leaves, setup.dtype)


class Formula(nl.Neuron):
    """A neuron with no fields."""

    def __init__(self, function):
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def wired(x, neuron, shape, mapping, *, name="cell", share=(), **options):
    """One ensemble with one connection."""
    neuron = neuron if isinstance(neuron, nl.Neuron) else Formula(neuron)
    cell = x.net.add_ensemble(name, neuron, shape, share=share)
    x.net.add_connections(x, cell, mapping, **options)
    return cell
