"""Trains on a Spark DataFrame, and adds a column of predictions to another. It needs Java 17.

Run it with python on this machine, or with spark-submit on a cluster that has Neuropil.
"""

import os
import sys

from pyspark.sql import SparkSession, functions

import neuropil as nl
from neuropil import layers, losses, optim, parallel

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
session = SparkSession.builder.appName("neuropil").getOrCreate()


def examples(count: int, seed: int):
    """The label says which of a point's first four coordinates is the largest in size."""
    point = functions.array(*[functions.randn(1000 * seed + 50 * axis) for axis in range(20)])
    sizes = "transform(slice(point, 1, 4), x -> abs(x))"
    label = functions.expr(f"array_position({sizes}, array_max({sizes})) - 1")
    return session.range(count).select(point.alias("point")).withColumn("label", label)


net = nl.Net()
hidden = layers.relu(layers.dense(net.add_input("point", 20), 128))
losses.cross_entropy(layers.dense(hidden, 4), "label")

cluster, test = parallel.Spark(session, workers=2), examples(1000, seed=1)
trainer = nl.Trainer(
    nl.Model(net),
    optim.Adam(0.01),
    batch_size=100,
    strategy=parallel.Averaging(every=50),  # a round is a Spark job, so make it long
    cluster=cluster,
)
trainer.fit(examples(5000, seed=0), epochs=3)
cluster.predict(trainer.model, test).select("label", "prediction").show(3, truncate=60)
print(f"accuracy {trainer.test(test)['accuracy']:.1%}")
