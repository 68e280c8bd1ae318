# For type checkers, which cannot see the alias that __init__.py makes.
from neuropil.training.callbacks import *  # noqa: F403
