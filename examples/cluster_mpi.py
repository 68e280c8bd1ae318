"""Trains on the ranks of mpiexec, each with its own part of the data.

mpiexec -n 2 python cluster_mpi.py                  two replicas
mpiexec -n 4 python cluster_mpi.py --subgroups 2    two replicas, each split over two ranks
"""

import argparse

import numpy as np

import neuropil as nl
from neuropil import layers, losses, optim, parallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--subgroups", type=int, choices=(1, 2), default=1)
subgroups = parser.parse_args().subgroups
cluster = parallel.MPI(sharded=True, subgroups=subgroups)


def shard(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    replica, replicas = cluster.rank // subgroups, cluster.size // subgroups
    points = np.random.default_rng([seed, replica]).standard_normal((count // replicas, 20))
    return points, np.abs(points[:, :4]).argmax(axis=1)


net = nl.Net()
hidden = layers.relu(layers.dense(net.add_input("point", 20), 128))
with net.subgroup(1):  # this has no effect unless the cluster has subgroups
    losses.cross_entropy(layers.dense(hidden, 4), "label")

trainer = nl.Trainer(nl.Model(net), optim.Adam(0.01), batch_size=100, cluster=cluster)
trainer.fit(shard(5000, seed=0), epochs=3)
accuracy = trainer.test(shard(1000, seed=1))["accuracy"]
trainer.save("trained.safetensors")  # every rank calls it, and rank 0 writes
if cluster.rank == 0:
    print(trainer.stats.summary())
    print(f"accuracy {accuracy:.1%}")
