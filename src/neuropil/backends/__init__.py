"""Devices that run a net. `open_device` gives one; `protocol` says what each can do."""

from __future__ import annotations

import numpy as np

from neuropil.backends.protocol import Device
from neuropil.ir.traced import TracedNet


def open_device(
    name: str, net: TracedNet, dtype: np.dtype[np.floating], threads: int | None
) -> Device:
    # Imported here, so that `import neuropil` does not wait for LLVM.
    if name == "cpu":
        from neuropil.backends.cpu.device import CpuDevice

        return CpuDevice(net, dtype, threads)
    if name == "reference":
        from neuropil.backends.reference import ReferenceDevice

        return ReferenceDevice(net, dtype)
    raise ValueError(f"device must be 'cpu' or 'reference', not {name!r}")
