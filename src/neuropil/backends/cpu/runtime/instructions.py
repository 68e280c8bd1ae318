"""A plan as the words that `runner.ll` reads, for one count of rows and steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from neuropil.backends.cpu.kernels import CompiledKernel
from neuropil.backends.cpu.runtime.native import Word, runtime
from neuropil.backends.exchanges import between_exchanges
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.equations import Equation
from neuropil.ir.plan import Plan
from neuropil.ir.program import Gate, Scan, Stage, equations_in, in_run_order
from neuropil.ir.tensor import Array, Size, Sizes, Tensor

Call = tuple[int, int, int, int]


class Instructions:
    def __init__(
        self,
        plan: Plan,
        kernels: Mapping[Equation, CompiledKernel],
        addresses: Mapping[Tensor, int],
        sizes: Sizes,
        threads: int,
        state: int,
    ) -> None:
        def cycles(stage: Stage, own: Sizes) -> float:
            compiled = [kernels[e].kernel for e in equations_in([stage]) if e in kernels]
            work = sum(kernel.cycles(own) * kernel.calls(own) for kernel in compiled)
            has_blocks = any(0 < kernel.scan_rows < own[Size.ROWS] for kernel in compiled)
            return work * (THRESHOLDS.shared_scan_factor if has_blocks else 1)

        whole = sum(cycles(stage, sizes) for stage in plan.program.stages)
        is_long = whole * sizes.get(Size.STRETCHES, 1) >= THRESHOLDS.shared_run_cycles
        self._addresses, self._threads = addresses, threads if is_long else 1
        self._state = state
        self._arrays: list[Array] = []
        self._pointers: dict[Tensor, list[tuple[Array, int]]] = defaultdict(list)
        self._shares: dict[tuple[CompiledKernel, int], tuple[int, int, float]] = {}
        self.runs = []
        """The arguments of `Runtime.run`, each with the exchange that follows."""
        for stages, exchange in between_exchanges(plan.program.stages):
            calls: list[Call] = []
            for stage, self._sizes in in_run_order(stages, sizes):
                if isinstance(stage, Gate):
                    calls.append((0, 0, 0, 0))
                elif isinstance(stage, Scan):
                    calls += self._scan(stage, kernels)
                elif isinstance(stage, Equation) and stage in kernels:
                    calls.append(self._call(kernels[stage]))
            words = map(Word, (self._place(calls), len(calls), state))
            self.runs.append(((self._threads, *words), exchange))

    def point(self, tensor: Tensor, values: Array) -> None:
        """From now on the kernels find the tensor there."""
        address = values.ctypes.data
        for words, place in self._pointers[tensor]:
            words[place] = address

    def _place(self, words: Sequence[int] | Sequence[Call]) -> int:
        self._arrays.append(np.array(words, np.uint64))
        return self._arrays[-1].ctypes.data

    def _parts(self, tasks: int, cycles: float) -> int:
        hands = max(1, min(self._threads, int(cycles / THRESHOLDS.part_cycles)))
        per_hand = min(THRESHOLDS.parts_per_thread, int(cycles / hands / THRESHOLDS.stolen_cycles))
        return min(tasks, hands * max(1, per_hand)) if hands > 1 else 1

    def _share(self, compiled: CompiledKernel) -> tuple[int, int, float]:
        """Its tasks, parts and cycles, which are the same in all stretches of one length."""
        key = compiled, self._sizes.get(Size.STRETCH, 0)
        if key not in self._shares:
            tasks, cycles = compiled.tasks(self._sizes), compiled.kernel.cycles(self._sizes)
            self._shares[key] = tasks, self._parts(tasks, cycles), cycles
        return self._shares[key]

    def _call(self, compiled: CompiledKernel) -> Call:
        pointers = [self._addresses[tensor] for tensor in compiled.kernel.tensors]
        tasks, parts, _ = self._share(compiled)
        arguments = self._place([*self._sizes.values(), *pointers])
        for place, tensor in enumerate(compiled.kernel.tensors, len(self._sizes)):
            self._pointers[tensor].append((self._arrays[-1], place))
        return compiled.address, arguments, tasks, parts

    def _scan(self, scan: Scan, kernels: Mapping[Equation, CompiledKernel]) -> list[Call]:
        body = [kernels[equation] for equation in scan.body if equation in kernels]
        if not (body and self._sizes[Size.ROWS]):
            return []
        steps = body[0].kernel.calls(self._sizes)
        if not scan.leap:
            return [self._through_steps(body, scan.backward, steps)]
        leap = min(scan.leap.steps, steps)
        parted = [compiled for compiled in body if compiled.kernel.parts]
        groups = filter(None, [parted, body[len(parted) :]])
        calls = [self._through_steps(group, scan.backward, leap) for group in groups]
        return [
            (runtime().library["each_step"], self._loop(calls, steps, False, steps, leap), 1, 1)
        ]

    def _through_steps(self, body: list[CompiledKernel], backward: bool, length: int) -> Call:
        """It takes so many of the steps at a time."""
        calls, first = [self._call(compiled) for compiled in body], body[0].kernel
        blocks = -(-self._sizes[Size.ROWS] // first.scan_rows) * (first.parts or 1)
        cycles = [self._share(compiled)[2] for compiled in body]
        shared = sum(
            work if parts == 1 else work / min(parts, self._threads) + THRESHOLDS.part_cycles
            for work, (*_, parts) in zip(cycles, calls, strict=True)
        )
        # The margin only keeps rounding from deciding a tie.
        is_quicker = sum(cycles) / blocks * -(-blocks // self._threads) <= shared * 1.001
        name, tasks, parts = "each_step", 1, 1
        if first.parts or is_quicker:
            calls = [(address, words, count // blocks, 1) for address, words, count, _ in calls]
            name, tasks, parts = "each_block", blocks, self._parts(blocks, sum(cycles) * length)
        loop = self._loop(calls, first.calls(self._sizes), backward, length, 1)
        return runtime().library[name], loop, tasks, parts

    def _loop(self, calls: list[Call], steps: int, backward: bool, length: int, stride: int) -> int:
        words = [self._place(calls), len(calls), steps, backward, self._state + 16, length, stride]
        return self._place(words)
