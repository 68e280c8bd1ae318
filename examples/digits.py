"""Trains a small convolutional net with one custom neuron on scikit-learn's handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import neuropil as nl
from neuropil import layers, losses, ops, optim

EPOCHS, BATCH = 20, 32


class Gated(nl.Neuron):
    """Two weighted sums of one window: one says what to send, the other how much of it."""

    signal = nl.param(nl.init.he_normal, per="x")
    gate = nl.param(nl.init.he_normal, per="x")
    bias = nl.param(0.0)

    def forward(self, x):
        return ops.sum(self.signal * x) * ops.sigmoid(ops.sum(self.gate * x) + self.bias)


def build() -> nl.Net:
    net = nl.Net()
    image = net.add_input("image", (1, 8, 8))
    edges = layers.relu(layers.conv2d(image, 16, 3, padding=1))

    # Sharing parameters along both image axes makes this a convolution of gated neurons.
    gated = net.add_ensemble("gated", Gated(), (32, 8, 8), share=(1, 2))
    net.add_connections(
        edges, gated, lambda f, y, x: np.s_[:, y - 1 : y + 2, x - 1 : x + 2], fill=0
    )

    features = layers.dropout(layers.flatten(layers.max_pool2d(gated, 2)), 0.25)
    losses.cross_entropy(layers.dense(features, 10), "digit")
    return net


def main() -> None:
    digits = load_digits()
    x, x_test, y, y_test = train_test_split(
        digits.images[:, None] / 16, digits.target, stratify=digits.target, random_state=0
    )
    model = nl.Model(build())
    print(model.summary())
    rate = optim.schedules.cosine(5e-3, EPOCHS * len(x) // BATCH)
    nl.Trainer(model, optim.Adam(rate), batch_size=BATCH).fit((x, y), epochs=EPOCHS)
    accuracy = model.test((x_test, y_test))["accuracy"]
    print(f"accuracy on {len(x_test)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
