"""An NVIDIA GPU as a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from typing import cast

import numpy as np

from neuropil.backends.cuda.arena import DeviceArena, Inputs, Placement
from neuropil.backends.cuda.code import choose_form
from neuropil.backends.cuda.executable import CudaExecutable
from neuropil.backends.cuda.planning import build_gpu_plan, gpu_machine, row_block_for
from neuropil.backends.protocol import Storage
from neuropil.compiler.kernel import Kernel, kernels_of
from neuropil.compiler.pipeline import build_program
from neuropil.ir.arithmetic import apply, multiply, total
from neuropil.ir.equations import Gate, Program, Scan, define
from neuropil.ir.expression import Expression, axes_of, load
from neuropil.ir.plan import Plan
from neuropil.ir.printing import indent
from neuropil.ir.request import Port, Request, StoredKey
from neuropil.ir.tensor import Array, Role, Size, Tensor
from neuropil.ir.traced import TracedNet


class CudaStorage:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[np.floating], arena: DeviceArena):
        self._shape, self._dtype, self._arena = shape, dtype, arena
        # A kernel may read one element even of an empty array.
        self.span = arena.driver.allocate(max(prod(shape), 1) * dtype.itemsize)
        arena.driver.clear(self.span)

    def read(self) -> Array:
        values = self._arena.driver.read(self.span).view(self._dtype)
        return values[: prod(self._shape)].reshape(self._shape)

    def write(self, values: Array) -> None:
        whole = np.broadcast_to(np.asarray(values, self._dtype), self._shape)
        self._arena.driver.write(self.span, whole)

    def magnitudes(self) -> tuple[float, float]:
        self._magnitudes.run({}, 1, 1)
        absolute, squared = map(self._magnitudes.read_number, self._magnitudes.program.outputs)
        return absolute, squared

    @cached_property
    def _magnitudes(self) -> CudaExecutable:
        key, stored = ("", ""), Tensor("weight", (max(prod(self._shape), 1),), role=Role.STORED)
        axes = axes_of(stored.shape)
        element = load(stored, axes)
        terms = {"absolute": apply("abs", element), "squared": multiply(element, element)}
        sums = {name: define(Tensor(name, ()), (), total(axes, t)) for name, t in terms.items()}
        outputs = {Port("value", name): equation.writes[0] for name, equation in sums.items()}
        plan = build_gpu_plan(Program(tuple(sums.values()), {}, outputs, {key: stored}), 1)
        machine = gpu_machine(self._dtype.itemsize)
        return CudaExecutable(plan, machine, {key: self.span}, self._arena)


class CudaDevice:
    def __init__(self, name: str, net: TracedNet, dtype: np.dtype[np.floating]) -> None:
        self.net, self.dtype = net, np.dtype(dtype)
        self.machine, self.arena = gpu_machine(self.dtype.itemsize), DeviceArena(name)

    @property
    def upcoming(self) -> Callable[[], Inputs | None] | None:
        """See `backends.looking_ahead`."""
        return self.arena.upcoming

    @upcoming.setter
    def upcoming(self, upcoming: Callable[[], Inputs | None] | None) -> None:
        self.arena.upcoming = upcoming

    def allocate(self, parameter: str) -> Storage:
        try:
            return CudaStorage(self.net.parameters[parameter].shape, self.dtype, self.arena)
        except MemoryError as error:
            size = sum(prod(p.shape) for p in self.net.parameters.values()) * self.dtype.itemsize
            raise MemoryError(
                f"the parameters need {size:,} bytes ({size / 1e9:.1f} GB) as planned, and each "
                f"state of an optimizer as much again, but for {parameter!r}, {error}"
            ) from None

    def row_class(self, rows: int) -> int:
        return row_block_for(rows)

    def plan(self, request: Request, row_class: int) -> Plan:
        return build_gpu_plan(build_program(self.net, request), row_class)

    def compile(
        self, request: Request, row_class: int, stored: Mapping[StoredKey, Storage]
    ) -> CudaExecutable:
        spans = {key: cast(CudaStorage, storage).span for key, storage in stored.items()}
        return CudaExecutable(self.plan(request, row_class), self.machine, spans, self.arena)

    def explain(self, request: Request, rows: int, steps: int) -> str:
        plan = self.plan(request, self.row_class(rows))
        described = {k.equation: _describe(k, rows, steps) for k in kernels_of(plan, self.machine)}
        name = self.arena.driver.name
        copied = ", ".join(repr(tensor.name) for tensor in plan.program.inputs.values())
        lines = [
            f"{len(described)} kernels on {name}; {plan.row_block} rows to a block",
            f"inputs copied into the arena: {copied or 'none'}",
        ]
        for stage in plan.program.stages:
            if isinstance(stage, Gate):
                lines.append("gate: nothing changes after a bad loss or index")
            elif isinstance(stage, Scan):
                lines.append(f"for each step, {'last' if stage.backward else 'first'} one first:")
                lines += indent(line for inner in stage.body for line in described.get(inner, ()))
            elif stage in described:
                lines += described[stage]
        return "\n".join(lines)

    def arena_bytes(self, request: Request, rows: int, steps: int) -> int:
        return Placement(self.plan(request, self.row_class(rows)), self.machine, rows, steps).size


def _extents(axes: tuple[Expression, ...]) -> str:
    return ", ".join(a.extent.value if isinstance(a.extent, Size) else str(a.extent) for a in axes)


def _describe(kernel: Kernel, rows: int, steps: int) -> list[str]:
    equation, form = kernel.equation, choose_form(kernel)
    updated = [tensor.name for tensor in equation.writes if tensor.overwrites]
    names = dict.fromkeys(equation.fused or [tensor.name for tensor in equation.writes])
    work = [name for name in names if name not in updated] + [f"update of {n}" for n in updated]
    facts = [f"over ({_extents(kernel.free)})"]
    facts += [f"reduces ({_extents(kernel.summed)})"] * bool(kernel.summed)
    facts += [form.describe(), f"{form.blocks(rows, steps)} blocks"]
    return [", ".join(work) or "checks", *indent(["; ".join(facts)])]
