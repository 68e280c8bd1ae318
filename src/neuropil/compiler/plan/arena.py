"""Places every buffer of a run in one block of memory, from their lifetimes.

a = f(x); b = g(a); c = h(b)     gives     c the bytes of a, which no later stage reads
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from neuropil.ir.plan import Machine, Plan
from neuropil.ir.program import equations_in, sweeps_in
from neuropil.ir.tensor import Role, Size, Sizes, Tensor

ALIGNMENT = 64


@dataclass(frozen=True)
class Arena:
    offsets: dict[Tensor, int]
    sizes: dict[Tensor, int]
    size: int


def lifetimes(plan: Plan) -> dict[Tensor, tuple[int, int]]:
    """The first and last stage that needs each buffer. A scan counts as one stage."""
    program = plan.program
    spans = dict.fromkeys(program.inputs.values(), (-1, -1))
    for number, stage in enumerate(program.stages):
        for tensor in stage.writes + stage.reads:
            if tensor.role in (Role.COMPUTED, Role.INPUT) and not tensor.overwrites:
                spans[tensor] = (spans.get(tensor, (number,))[0], number)
    for first, last in sweeps_in(program.stages):
        # What a sweep is given, or adds to, it needs again in the next stretch.
        added = {
            t for e in equations_in(program.stages[first:last]) if e.scatters for t in e.writes
        }
        for tensor, (start, end) in spans.items():
            if tensor in added or start < first <= end:
                spans[tensor] = min(start, first), max(end, last)
    for tensor in program.outputs.values():
        spans[tensor] = (spans[tensor][0], len(program.stages))
    return {tensor: span for tensor, span in spans.items() if tensor not in plan.lasting}


def _lowest_offsets(buffers: list[tuple[int, int, int]]) -> Iterator[int]:
    """For each size, first stage and last stage in turn.

    In a deep net thousands of buffers are alive at once, so NumPy does the search among them.
    """
    # A size that no machine has must still be reported as it is.
    is_vast = sum(size for size, _, _ in buffers) >= 2**63
    placed = np.zeros((4, len(buffers)), object if is_vast else np.int64)  # in order of offset
    for count, (size, first, last) in enumerate(buffers):
        starts, ends, firsts, lasts = placed[:, :count]
        alive = np.flatnonzero((firsts <= last) & (first <= lasts))
        free_from = np.concatenate([[0], np.maximum.accumulate(ends[alive])])
        fits = np.append(free_from[:-1] + size <= starts[alive], True)
        offset = int(free_from[fits.argmax()])
        column = starts.searchsorted(offset)
        placed[:, column + 1 : count + 1] = placed[:, column:count]
        placed[:, column] = offset, offset + size, first, last
        yield offset


def plan_arena(plan: Plan, machine: Machine, run_sizes: Sizes) -> Arena:
    """The largest first, each at the lowest offset that is free for all of its life."""
    spans = lifetimes(plan)
    rows = -(-run_sizes[Size.ROWS] // plan.row_block) * plan.row_block
    # A GPU has threads for whole blocks of rows. A processor's vectors may overrun either end, and
    # read an input for a whole block of rows.
    padded = {**run_sizes, Size.ROWS: rows} if machine.lanes == 1 else run_sizes
    margin = 0 if machine.lanes == 1 else 2 * ALIGNMENT
    sizes = {}
    for tensor in spans:
        elements = max(plan.layouts[tensor].elements(padded), 1)
        sizes[tensor] = -(-elements * machine.item_bytes(tensor) // ALIGNMENT) * ALIGNMENT
    largest_first = sorted(spans, key=lambda tensor: -sizes[tensor])
    places = _lowest_offsets([(sizes[tensor], *spans[tensor]) for tensor in largest_first])
    offsets = {tensor: margin + at for tensor, at in zip(largest_first, places, strict=True)}
    end = max((at + sizes[tensor] for tensor, at in offsets.items()), default=0)
    return Arena(
        offsets, sizes, end + (margin and max(margin, plan.row_block * machine.float_bytes))
    )
