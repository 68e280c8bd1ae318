"""Trains a recurrent circuit, given as an edge list, to tell which way a wave moves round a ring.

Cells of several types sit on the ring. Each type either excites or inhibits, and that is fixed.
All that is learned is one strength for each pair of types, a time constant and a bias for each
type, and a readout. The wiring here is drawn at random; a measured one fits in the same way.
"""

import argparse

import numpy as np

import neuropil as nl
from neuropil import layers, losses, ops, optim

COLUMNS, TYPES, FAN_IN, STEPS = 32, 8, 24, 24
SIGNS = np.array([1, 1, 1, 1, 1, -1, -1, -1])  # of each type


class Rate(nl.Neuron):
    strength = nl.param(nl.init.uniform(0, 0.1), per="others", bounds=(0, None))
    speed = nl.param(nl.init.uniform(0.2, 0.8), bounds=(0.05, 1))
    bias = nl.param(0.1)
    v = nl.state(0.0)

    def __init__(self, signs):
        self.sign = nl.param(signs, per="others", trainable=False)

    def forward(self, light, others):
        drive = light + ops.sum(self.sign * self.strength * others) + self.bias
        self.v = self.v + self.speed * (drive - self.v)
        return ops.maximum(0.0, self.v)


def wiring(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions in (types, columns). Each pair of types has its own offset along the ring."""
    sinks = np.repeat(np.arange(TYPES * COLUMNS), FAN_IN)
    source_types = random.integers(TYPES, size=len(sinks))
    offsets = random.integers(-2, 3, (TYPES, TYPES))[sinks // COLUMNS, source_types]
    return source_types * COLUMNS + (sinks + offsets) % COLUMNS, sinks


def build(sources: np.ndarray, sinks: np.ndarray) -> nl.Net:
    source_types, sink_types = sources // COLUMNS, sinks // COLUMNS
    share = {"strength": sink_types * TYPES + source_types, "speed": (1,), "bias": (1,)}
    net = nl.Net()
    light = net.add_input("light", COLUMNS, sequence=True)
    cells = net.add_ensemble("cells", Rate(SIGNS[source_types]), (TYPES, COLUMNS), share=share)
    net.add_connections(light, cells, lambda kind, column: column, to="light")
    net.add_connections(cells, cells, nl.Edges(sources, sinks), to="others", delay=1)
    activity = layers.global_avg_pool(layers.mean_over_time(cells))
    losses.cross_entropy(layers.dense(layers.batch_norm(activity), 2), "direction")
    return net


def waves(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    direction = random.integers(2, size=count)
    velocity = (2 * direction - 1) * random.uniform(0.3, 1, count)
    start = random.uniform(0, COLUMNS, count)
    shift = start[:, None] + velocity[:, None] * np.arange(STEPS)
    light = np.sin(2 * np.pi * (np.arange(COLUMNS) - shift[..., None]) / 8)
    return light + random.normal(0, 0.5, light.shape), direction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    sources, sinks = wiring(random)
    model = nl.Model(build(sources, sinks))
    train, test = waves(random, 1024), waves(random, 256)
    print(f"accuracy before training: {model.test(test)['accuracy']:.1%}")
    rate = optim.schedules.cosine(1e-2, options.epochs * 1024 // 32)
    nl.Trainer(model, optim.Adam(rate), batch_size=32).fit(train, epochs=options.epochs)
    print(f"accuracy after training: {model.test(test)['accuracy']:.1%}")
    strengths = model.params["cells.strength"].value.reshape(TYPES, TYPES)
    print(f"{len(sources)} synapses share these weights (rows receive, columns send):")
    print(np.array2string(SIGNS * strengths, precision=2, suppress_small=True))


if __name__ == "__main__":
    main()
