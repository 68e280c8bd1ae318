"""Layers: functions from ensembles to an ensemble, written in the same language as a user's own.

Each takes `name=` and, if it has parameters, `params=`. Images are `(channels, height, width)`.
On a sequence a layer acts on each step.
"""

from neuropil.layers._activation import (
    apply,
    dropout,
    gelu,
    leaky_relu,
    relu,
    sigmoid,
    softmax,
    tanh,
)
from neuropil.layers._images import random_crop, random_flip, resize
from neuropil.layers._joining import add, concat, flatten, multiply, reshape
from neuropil.layers._normalization import batch_norm, layer_norm, lrn
from neuropil.layers._pooling import avg_pool1d, avg_pool2d, global_avg_pool, max_pool1d, max_pool2d
from neuropil.layers._recurrent import gru, lstm, rnn
from neuropil.layers._spiking import adaptive_lif, izhikevich, lif
from neuropil.layers._time import (
    last_step,
    max_over_time,
    mean_over_time,
    repeat,
    reverse_time,
    sum_over_time,
)
from neuropil.layers._transposed import conv_transpose2d
from neuropil.layers._weighted import conv1d, conv2d, dense, embedding, local2d, sparse

__all__ = [
    "adaptive_lif", "add", "apply", "avg_pool1d", "avg_pool2d", "batch_norm", "concat", "conv1d",
    "conv2d", "conv_transpose2d", "dense", "dropout", "embedding", "flatten", "gelu",
    "global_avg_pool", "gru", "izhikevich", "last_step", "layer_norm", "leaky_relu", "lif",
    "local2d", "lrn", "lstm", "max_over_time", "max_pool1d", "max_pool2d", "mean_over_time",
    "multiply", "random_crop", "random_flip", "relu", "repeat", "reshape", "resize",
    "reverse_time", "rnn", "sigmoid", "softmax", "sparse", "sum_over_time", "tanh",
]  # fmt: skip
