"""Write what one neuron does and how ensembles are wired; train the whole as native code."""

import sys as _sys

from neuropil import layers, losses, memory, optim, parallel
from neuropil.errors import DataError, DivergenceError, NetError, SnapshotError
from neuropil.language import (
    Connection,
    Edges,
    Ensemble,
    Net,
    Neuron,
    Value,
    all_to_all,
    init,
    one_to_one,
    ops,
    param,
    state,
    statistic,
)
from neuropil.model.model import Model
from neuropil.model.params import Param
from neuropil.training import callbacks
from neuropil.training.history import History
from neuropil.training.trainer import Trainer

# So that `import neuropil.ops` and `from neuropil.callbacks import ...` work, as `os.path` does.
_sys.modules.update({"neuropil.ops": ops, "neuropil.init": init, "neuropil.callbacks": callbacks})

__all__ = [
    "Connection",
    "DataError",
    "DivergenceError",
    "Edges",
    "Ensemble",
    "History",
    "Model",
    "Net",
    "NetError",
    "Neuron",
    "Param",
    "SnapshotError",
    "Trainer",
    "Value",
    "all_to_all",
    "callbacks",
    "init",
    "layers",
    "losses",
    "memory",
    "one_to_one",
    "ops",
    "optim",
    "parallel",
    "param",
    "state",
    "statistic",
]
