"""A plan in words, for users who want to know where the time goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from neuropil.compiler.loops.kernel import Kernel, kernels_of
from neuropil.compiler.loops.tiles import choose_tile
from neuropil.compiler.pipeline import build_program
from neuropil.errors import NetError
from neuropil.ir.expression import Expression, axes_of
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.printing import indent, show_extent, show_stages
from neuropil.ir.program import Exchange, Gate, Scan, Sweep, SweepEnd
from neuropil.ir.request import Request
from neuropil.ir.tensor import Role, Size
from neuropil.ir.traced import TracedNet


def _extent(axis: Expression) -> str:
    return show_extent(axis.extent)


Facts = Callable[[Kernel], list[str]]
"""What a device has to say of a kernel."""


def _describe(kernel: Kernel, facts_of: Facts) -> list[str]:
    equation = kernel.equation
    names = dict.fromkeys(equation.fused or [tensor.name for tensor in equation.writes])
    updated = [tensor.name for tensor in equation.writes if tensor.overwrites]
    work = [name for name in names if name not in updated] + [f"update of {n}" for n in updated]
    facts = [f"over ({', '.join(map(_extent, kernel.free))})"]
    if kernel.summed:
        facts.append(f"reduces ({', '.join(map(_extent, kernel.summed))})")
    return [", ".join(work) or "checks", *indent(["; ".join(facts + facts_of(kernel))])]


def _vector_facts(kernel: Kernel) -> list[str]:
    facts, lane = [], kernel.equation.lane
    if kernel.summed and not kernel.equation.loops:
        tile = [size for size in choose_tile(kernel).values() if size > 1] or [1]
        facts.append(f"tile {' x '.join(map(str, tile))}")
    if kernel.event_axis:
        facts.append("only where there are events")
    if lane is None:
        return [*facts, "scalar"]
    named = isinstance(lane.extent, Size)
    return [*facts, f"vector axis {_extent(lane) if named else f'of {lane.extent} neurons'}"]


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
    """For a processor with vector lanes."""
    kernels = list(kernels_of(plan, machine))
    heading = (
        f"{len(kernels)} kernels; {machine.lanes} lanes; "
        f"shaped for {plan.typical[Size.ROWS]} rows; {machine.threads} threads"
    )
    return "\n".join([heading, *explain_stages(plan, kernels, _vector_facts)])


def explain_stages(plan: Plan, kernels: Iterable[Kernel], facts_of: Facts) -> list[str]:
    described = {kernel.equation: _describe(kernel, facts_of) for kernel in kernels}
    copied = [repr(t.name) for t in plan.program.inputs.values() if t.role is Role.INPUT]
    lines = [f"inputs: {', '.join(copied) or 'none'}"]
    for stage in plan.program.stages:
        if isinstance(stage, Gate):
            lines.append(
                "gate: nothing changes unless the loss is finite and all indices are in range"
            )
        elif isinstance(stage, Scan):
            lines.append(f"for each step, {'last' if stage.backward else 'first'} one first:")
            if stage.leap:
                steps, parts, _ = stage.leap
                lines += indent(
                    [f"the neurons are in {parts} parts, which meet every {steps} steps"]
                )
            lines += indent(line for inner in stage.body for line in described.get(inner, ()))
        elif isinstance(stage, Sweep):
            lines.append(
                f"for each stretch of steps, {'last' if stage.backward else 'first'} one first:"
            )
        elif isinstance(stage, SweepEnd):
            lines.append("after all stretches:")
        elif isinstance(stage, Exchange):
            lines += show_stages([stage])
        elif stage in described and not stage.reads_settings:
            lines += described[stage]
    return lines
