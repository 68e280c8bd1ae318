"""Optimizers: what one weight does with its gradient."""

from neuropil.optim import schedules
from neuropil.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from neuropil.optim.optimizer import Optimizer
from neuropil.optim.settings_file import from_settings

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "from_settings", "schedules"]
