"""Write what one neuron does and how ensembles are wired; train the whole as native code."""

import sys as _sys
from functools import partial as _partial
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from neuropil import layers, losses, memory, optim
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
from neuropil.training.teams import STRATEGIES as _STRATEGIES
from neuropil.training.trainer import Trainer

if _TYPE_CHECKING:
    from neuropil import parallel
else:

    def __getattr__(name: str) -> object:
        """`parallel` is imported when it is first used, or when a snapshot names a strategy."""
        if name == "parallel":
            return _import_module("neuropil.parallel")
        raise AttributeError(f"module 'neuropil' has no attribute {name!r}")

    def _strategy(name: str, /, **arguments: object) -> _Any:
        return getattr(_import_module("neuropil.parallel"), name)(**arguments)

    for _name in ("AllReduce", "Averaging", "Rounds", "Sharing"):
        _STRATEGIES[_name] = _partial(_strategy, _name)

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
