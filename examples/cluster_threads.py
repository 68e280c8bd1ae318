"""Trains on two threads with each strategy, and writes a timeline of the last to timeline.html."""

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim, parallel

points = np.random.default_rng(0).standard_normal((6000, 20)).astype(np.float32)
labels = np.abs(points[:, :4]).argmax(axis=1)
train, test = (points[:5000], labels[:5000]), (points[5000:], labels[5000:])

net = nl.Net()
hidden = layers.relu(layers.dense(net.add_input("point", 20), 128))
losses.cross_entropy(layers.dense(hidden, 4), "label")

for strategy in (parallel.AllReduce(), parallel.Averaging(5), parallel.Sharing(density=0.02)):
    trainer = nl.Trainer(
        nl.Model(net),
        optim.Adam(0.01),
        batch_size=100,
        strategy=strategy,
        cluster=parallel.Threads(2),
    )
    trainer.fit(train, epochs=3)
    accuracy = trainer.test(test)["accuracy"]
    print(f"{strategy}: {trainer.stats.bytes_sent:,} bytes sent, accuracy {accuracy:.1%}")

print(trainer.stats.summary())
trainer.stats.save_html("timeline.html")
