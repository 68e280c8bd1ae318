"""The workloads under `torch.compile`, which needs a C++ compiler."""

import torch

from benchmarks import with_torch


def prepare(workload, threads):
    return with_torch.prepare(workload, threads, torch.compile)
