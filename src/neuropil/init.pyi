# For type checkers, which cannot see the alias that __init__.py makes.
from neuropil.language.init import *  # noqa: F403
