"""The workloads in JAX, at its best: channels last, time first, one jitted step that donates.

A layer is a function of its weights, what it keeps between calls, and its input.
"""

from itertools import cycle
from math import prod

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

from benchmarks import workloads as w

_generator = np.random.default_rng(0)


def drawn(*shape, fan_in):
    return jnp.asarray((2 * _generator.random(shape, np.float32) - 1) / fan_in**0.5)


def affine(shape, bias_shape, fan_in):
    return drawn(*shape, fan_in=fan_in), drawn(*bias_shape, fan_in=fan_in)


def stateless(function, *weights):
    return weights, (), lambda weights, kept, x: (function(x, *weights), kept)


def chain(stack, shape, streamed=False):
    parts = [part(layer, before, streamed) for layer, before in w.with_shapes(stack, shape)]
    weights, kept, functions = zip(*parts, strict=True)

    def apply(weights, kept, x):
        still_kept = []
        for function, own_weights, own_kept in zip(functions, weights, kept, strict=True):
            x, own_kept = function(own_weights, own_kept, x)
            still_kept.append(own_kept)
        return x, tuple(still_kept)

    return weights, kept, apply


def normalize(weights, running, x):
    moments = x.mean((0, 1, 2)), x.var((0, 1, 2))
    running = tuple(0.9 * old + 0.1 * new for old, new in zip(running, moments, strict=True))
    return (x - moments[0]) * lax.rsqrt(moments[1] + 1e-5) * weights[0] + weights[1], running


def pool(x, size, stride):
    rows, height, width, channels = x.shape
    if size == stride:  # a maximum over reshaped axes has a much quicker gradient
        whole = x[:, : height - height % size, : width - width % size]
        return whole.reshape(rows, height // size, size, width // size, size, channels).max((2, 4))
    return lax.reduce_window(
        x, -np.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), "VALID"
    )


def shifted(x, kernel):
    height, width = (n - kernel + 1 for n in x.shape[1:3])
    return [x[:, i : i + height, j : j + width] for i, j in np.ndindex(kernel, kernel)]


def convolution(layer, channels):
    kernel, pads, depth = layer.kernel, [(layer.padding,) * 2] * 2, channels // layer.groups
    weights = affine((kernel, kernel, depth, layer.filters), (layer.filters,), depth * kernel**2)

    def apply(x, weight, bias=0.0):
        if layer.groups == channels == layer.filters and layer.stride == 1:
            # XLA's grouped convolution is far slower on a CPU than a sum of shifted images.
            taps = shifted(jnp.pad(x, [(0, 0), *pads, (0, 0)]), kernel)
            return sum(map(jnp.multiply, taps, weight.reshape(-1, channels)), bias)
        return bias + lax.conv_general_dilated(
            x, weight, (layer.stride,) * 2, pads,
            dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=layer.groups,
        )  # fmt: skip

    return stateless(apply, *weights[: 1 + layer.bias])


def lstm_cell(math, drive, memory):
    admit, keep, candidate, reveal = jnp.split(drive, 4, axis=-1)
    memory = math.sigmoid(keep) * memory + math.sigmoid(admit) * math.tanh(candidate)
    return math.sigmoid(reveal) * math.tanh(memory), memory


def spiking_cell(math, drive, voltage):
    voltage = w.LEAK * voltage + drive
    spikes = threshold(voltage - 1)
    return spikes, voltage - spikes


@jax.custom_jvp
def threshold(excess):
    return jnp.where(excess > 0, 1.0, 0.0).astype(excess.dtype)


@threshold.defjvp
def _threshold_slope(primals, tangents):
    return threshold(*primals), tangents[0] / jnp.square(1 + w.STEEPNESS * abs(primals[0]))


def recurrent(layer, inputs, streamed):
    cells = {w.Lstm: (lstm_cell, 1), w.Spiking: (spiking_cell, 1)}
    advance, states = cells.get(type(layer), (w.Adapting.advance, 3))
    width = layer.gates * layer.units
    weights = *affine((inputs, width), (width,), inputs), drawn(layer.units, width, fan_in=width)

    def start(rows):
        return tuple(jnp.zeros((rows, layer.units)) for _ in range(1 + states))

    def apply(weights, kept, x):
        feed, bias, loop = weights

        def one_step(carried, fed):
            carried = advance(jax.nn, fed + carried[0] @ loop, *carried[1:])
            return carried, carried[0]

        if streamed:
            return one_step(kept, x @ feed + bias)[::-1]
        return lax.scan(one_step, start(x.shape[1]), x @ feed + bias)[1], kept

    return weights, start(1) if streamed else (), apply


def part(layer, shape, streamed):
    """The layer's first weights, what it keeps at first, and its function."""
    match layer:
        case w.Relu():
            return stateless(jax.nn.relu)
        case w.BatchNorm():
            count = shape[0]
            running = jnp.zeros(count), jnp.ones(count)
            return (jnp.ones(count), jnp.zeros(count)), running, normalize
        case w.Pool(size, stride):
            return stateless(lambda x: pool(x, size, stride))
        case w.Residual(stack):
            weights, kept, inner = chain(stack, shape)

            def add_input(weights, kept, x):
                change, kept = inner(weights, kept, x)
                return x + change, kept

            return weights, kept, add_input
        case w.Local(filters, kernel):
            grid, fan_in = layer.output(shape)[1:], shape[0] * kernel**2
            return stateless(
                lambda x, weight, bias: (
                    bias
                    + jnp.einsum("nijk,ijkf->nijf", jnp.concat(shifted(x, kernel), axis=3), weight)
                ),
                *affine((*grid, fan_in, filters), (*grid, filters), fan_in),
            )
        case w.Conv():
            return convolution(layer, shape[0])
        case w.Sparse(units, fan_in):
            sources = layer.sources(*shape)
            return stateless(
                lambda x, weight, bias: (weight * x.T[sources]).sum(1).T + bias,
                *affine((units, fan_in, 1), (units,), fan_in),
            )
        case w.Distance(units):
            centres = drawn(units, *shape, fan_in=1)
            return stateless(lambda x, centres: -abs(x[:, None] - centres).sum(2), centres)
        case w.Recurrent():
            return recurrent(layer, *shape, streamed)
        case w.Dense(units):
            return stateless(
                lambda x, weight, bias: x.reshape(*x.shape[: -len(shape)], -1) @ weight + bias,
                *affine((prod(shape), units), (units,), prod(shape)),
            )
    raise TypeError(f"no such layer: {layer}")


def arrays(batch, workload):
    features, labels = batch
    if workload.steps:
        features, labels = features.swapaxes(0, 1), labels.T
    elif len(workload.shape) == 3:
        features = np.moveaxis(features, 1, 3)
    return jnp.asarray(features), jnp.asarray(labels)


def prepare(workload, threads):
    weights, kept, apply = chain(workload.layers, workload.shape, workload.task == "stream")
    batches = cycle([arrays(batch, workload) for batch in workload.batches()])
    if workload.task in ("predict", "stream"):
        jitted = jax.jit(apply)

        def predict():
            nonlocal kept
            logits, kept = jitted(weights, kept, next(batches)[0])
            return np.asarray(logits)

        return predict

    adam = workload.optimizer == "adam"
    optimizer = optax.adam(w.RATE) if adam else optax.sgd(w.RATE, w.MOMENTUM)
    state = weights, kept, optimizer.init(weights)

    def forward(weights, kept, features, labels):
        logits, kept = apply(weights, kept, features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), kept

    def advance(state, batch):
        weights, kept, history = state
        (loss, kept), gradients = jax.value_and_grad(forward, has_aux=True)(weights, kept, *batch)
        changes, history = optimizer.update(gradients, history)
        return (optax.apply_updates(weights, changes), kept, history), loss

    jitted = jax.jit(advance, donate_argnums=0)

    def train(some_batches):
        nonlocal state
        for batch in some_batches:
            state, loss = jitted(state, batch)
        return loss.item()

    if workload.task == "fit":
        return lambda: train(w.shuffled_batches(*workload.examples(w.FIT_ROWS), workload.batch))
    return lambda: train([next(batches)])
