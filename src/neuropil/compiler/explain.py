"""A plan in words, for users who want to know where the time goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from neuropil.compiler.kernel import Kernel, kernels_of
from neuropil.compiler.pipeline import build_program
from neuropil.compiler.tiles import choose_tile
from neuropil.errors import NetError
from neuropil.ir.equations import Exchange, Gate, Scan
from neuropil.ir.expression import Expression, axes_of
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.printing import indent, show_stages
from neuropil.ir.request import Request
from neuropil.ir.tensor import Role, Size
from neuropil.ir.traced import TracedNet


def _extent(axis: Expression) -> str:
    return axis.extent.value if isinstance(axis.extent, Size) else str(axis.extent)


def _describe(kernel: Kernel) -> list[str]:
    equation, lane = kernel.equation, kernel.equation.lane
    names = dict.fromkeys(equation.fused or [tensor.name for tensor in equation.writes])
    updated = [tensor.name for tensor in equation.writes if tensor.overwrites]
    work = [name for name in names if name not in updated] + [f"update of {n}" for n in updated]
    facts = [f"over ({', '.join(map(_extent, kernel.free))})"]
    if kernel.summed:
        tile = [size for size in choose_tile(kernel).values() if size > 1] or [1]
        facts += [
            f"reduces ({', '.join(map(_extent, kernel.summed))})",
            f"tile {' x '.join(map(str, tile))}",
        ]
    if lane is None:
        facts.append("scalar")
    else:
        named = isinstance(lane.extent, Size)
        facts.append(f"vector axis {_extent(lane) if named else f'of {lane.extent} neurons'}")
    return [", ".join(work) or "checks", *indent(["; ".join(facts)])]


def explain_sends(net: TracedNet, request: Request, subgroups: Sequence[int]) -> list[str]:
    """What would cross between the subgroups if each had a worker of its own."""
    try:
        parts = {own: build_program(net, replace(request, subgroup=own)) for own in subgroups}
    except NetError as error:
        return [f"the subgroups cannot be parted: {error}"]
    return [
        f"subgroup {own} sends {tensor.name} ({', '.join(map(_extent, axes_of(tensor.shape)))}) "
        f"to subgroup {stage.subgroup}"
        for own, program in parts.items()
        for stage in program.stages
        if isinstance(stage, Exchange) and stage.kind == "send"
        for tensor in stage.tensors
    ]


def explain(plan: Plan, machine: Machine) -> str:
    kernels = {kernel.equation: kernel for kernel in kernels_of(plan, machine)}
    copied = [repr(t.name) for t in plan.program.inputs.values() if t.role is Role.INPUT]
    lines = [
        f"{len(kernels)} kernels; {machine.lanes} lanes; "
        f"{plan.row_block} rows to a block; {machine.threads} threads",
        f"inputs copied into the arena: {', '.join(copied) or 'none'}",
    ]
    for stage in plan.program.stages:
        if isinstance(stage, Gate):
            lines.append(
                "gate: nothing changes unless the loss is finite and all indices are in range"
            )
        elif isinstance(stage, Scan):
            lines.append(f"for each step, {'last' if stage.backward else 'first'} one first:")
            lines += indent(
                line for equation in stage.body for line in _describe(kernels[equation])
            )
        elif isinstance(stage, Exchange):
            lines += show_stages([stage])
        elif stage in kernels and not any(t.role is Role.SETTINGS for t in stage.reads):
            lines += _describe(kernels[stage])
    return "\n".join(lines)
