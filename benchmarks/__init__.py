"""Neuropil beside PyTorch and JAX. `python -m benchmarks --help` lists what there is to run."""
