"""Trains an LSTM to predict the next character of a text file, then has it write."""

import argparse
from pathlib import Path

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim

STEPS, BATCH = 100, 32


def build(alphabet: int, units: int) -> nl.Net:
    net = nl.Net()
    character = net.add_input("character", (), sequence=True, classes=alphabet)
    hidden = layers.lstm(layers.embedding(character, 32), units)
    losses.cross_entropy(layers.dense(hidden, alphabet), "next")
    return net


def passages(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `STEPS` characters, and the same rows one character later."""
    end = (len(codes) - 1) // STEPS * STEPS
    return codes[:end].reshape(-1, STEPS), codes[1 : end + 1].reshape(-1, STEPS)


def write(model: nl.Model, first: int, length: int) -> list[int]:
    """Feeds each drawn character back in. The stream keeps the LSTM's state in between."""
    stream, random, codes = model.stream(), np.random.default_rng(0), [first]
    for _ in range(length):
        logits = stream.step(np.array(codes[-1:]))[0]
        codes.append(int(np.argmax(logits + 0.7 * random.gumbel(size=len(logits)))))
    return codes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--units", type=int, default=128)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    if len(text) < 20 * STEPS:
        parser.error(f"the text needs at least {20 * STEPS} characters")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    train, held_out = map(passages, np.split(codes, [len(codes) * 9 // 10]))

    model = nl.Model(build(len(alphabet), options.units))
    rate = optim.schedules.cosine(1e-2, options.epochs * -(-len(train[0]) // BATCH))
    trainer = nl.Trainer(model, optim.Adam(rate, clip_norm=1.0), batch_size=BATCH)
    for _ in range(options.epochs):
        loss = trainer.fit(train, validation=held_out)["val_loss"][-1]
        print(f"epoch {trainer.epoch}: held-out loss {loss:.3f} nats a character")
    print("".join(alphabet[write(model, codes[0], 400)]))


if __name__ == "__main__":
    main()
