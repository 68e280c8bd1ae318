"""The job that the cluster benchmarks share: Fashion-MNIST, 784-256-10, Adam, batches of 128."""

import gzip
from pathlib import Path

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH, HIDDEN, RATE = 128, 256, 1e-3


def read(part, folder=FOLDER):
    """`part` is "train" or "t10k". Pixels are scaled to [0, 1]."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def new_trainer(seed, strategy, cluster):
    net = nl.Net()
    hidden = layers.relu(layers.dense(net.add_input("image", 784), HIDDEN))
    losses.cross_entropy(layers.dense(hidden, 10), "label")
    model = nl.Model(net, seed=seed, threads=1)
    return nl.Trainer(model, optim.Adam(RATE), batch_size=BATCH, strategy=strategy, cluster=cluster)
