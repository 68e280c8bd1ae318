"""Trains a convolutional net on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

It reads the data set's four .gz files, which Debian has as the package dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim

BATCH = 64


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")
    return images[:, None], read_idx(folder / f"{part}-labels-idx1-ubyte.gz")


def build() -> nl.Net:
    net = nl.Net()
    x = layers.apply(lambda pixel: (pixel - 73) / 90, net.add_input("image", (1, 28, 28)))
    for filters in (16, 32):
        x = layers.max_pool2d(layers.relu(layers.conv2d(x, filters, 3, padding=1)), 2)
    hidden = layers.relu(layers.dense(layers.flatten(x), 128))
    losses.cross_entropy(layers.dense(layers.dropout(hidden, 0.2), 10), "label")
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    try:
        train, test = read_part(options.folder, "train"), read_part(options.folder, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: install dataset-fashion-mnist or name a folder")

    model = nl.Model(build())
    rate = optim.schedules.cosine(3e-3, options.epochs * -(-len(train[0]) // BATCH))
    trainer = nl.Trainer(model, optim.Adam(rate), batch_size=BATCH)
    for _ in range(options.epochs):
        history = trainer.fit(train, validation=test)
        print(f"epoch {trainer.epoch}: test accuracy {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
