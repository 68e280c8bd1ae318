"""The compiler's output: fused equations in order, each of which is a kernel, and their layouts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from neuropil.ir.equations import Program
from neuropil.ir.layout import Layout
from neuropil.ir.tensor import Kind, Role, Tensor


@dataclass(frozen=True)
class Machine:
    """What the compiler needs to know of a processor, for one precision."""

    lanes: int
    registers: int
    float_bytes: int
    threads: int
    first_cache: int = 32 * 1024
    second_cache: int = 512 * 1024

    def narrowed_to(self, row_block: int) -> Machine:
        """With vectors no longer than a block of rows, if rows are in the lanes."""
        return replace(self, lanes=row_block) if 1 < row_block < self.lanes else self

    def item_bytes(self, tensor: Tensor) -> int:
        if tensor.kind is Kind.INT:
            return 4
        return 8 if tensor.role is Role.SETTINGS else self.float_bytes


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    layouts: dict[Tensor, Layout]
    row_block: int
    """Every tensor has room for whole blocks of rows. With 1, neurons are in the lanes."""
