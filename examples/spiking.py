"""Classifies handwritten digits, shown a row at a time, with spiking neurons.

Each neuron learns its own time constant. The spikes for one digit are drawn as a raster plot.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import neuropil as nl
from neuropil import layers, losses, ops, optim

STEPS_PER_ROW, BATCH = 3, 32


class Spiking(nl.Neuron):
    feed = nl.param(nl.init.he_normal, per="x")
    loop = nl.param(nl.init.normal(0, 0.02), per="spikes")
    log_tau = nl.param(nl.init.uniform(0.5, 2.5), bounds=(0, 4))  # the time constant, in steps
    v = nl.state(0.0)

    def forward(self, x, spikes):
        decay = ops.exp(-ops.exp(-self.log_tau))
        v = decay * self.v + ops.sum(self.feed * x) + ops.sum(self.loop * spikes)
        spike = ops.surrogate(ops.where(v > 1, 1.0, 0.0), like=(v - 1) / (1 + 5 * abs(v - 1)))
        self.v = v - ops.stop_gradient(spike)
        return spike


def build() -> nl.Net:
    net = nl.Net()
    row = net.add_input("row", 8, sequence=True)
    cells = net.add_ensemble("cells", Spiking(), 128)
    net.add_connections(row, cells, nl.all_to_all, to="x")
    net.add_connections(cells, cells, nl.all_to_all, to="spikes", delay=1)
    losses.cross_entropy(layers.dense(layers.mean_over_time(cells), 10), "digit")
    return net


def plot(model: nl.Model, rows: np.ndarray, path: Path) -> None:
    tau = np.exp(model.params["cells.log_tau"].value)
    order = np.argsort(tau)
    spikes = model.predict(rows[None], "cells")[0]
    figure = Figure(figsize=(8, 4), layout="constrained")
    raster, constants = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    raster.scatter(*np.nonzero(spikes[:, order]), marker="|", s=6, color="black")
    raster.set(xlabel="step", ylabel="neuron, by time constant")
    constants.plot(tau[order], range(len(tau)))
    constants.set(xlabel="time constant (steps)")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--plot", type=Path, default="raster.png")
    options = parser.parse_args()
    digits = load_digits()
    rows = np.repeat(digits.images / 16, STEPS_PER_ROW, axis=1)
    x, x_test, y, y_test = train_test_split(
        rows, digits.target, stratify=digits.target, random_state=0
    )

    model = nl.Model(build())
    rate = optim.schedules.cosine(1e-2, options.epochs * -(-len(x) // BATCH))
    trainer = nl.Trainer(model, optim.Adam(rate, clip_norm=1.0), batch_size=BATCH)
    trainer.fit((x, y), epochs=options.epochs)
    print(f"held-out accuracy: {model.test((x_test, y_test))['accuracy']:.1%}")
    plot(model, x_test[0], options.plot)
    print(f"raster plot: {options.plot}")


if __name__ == "__main__":
    main()
