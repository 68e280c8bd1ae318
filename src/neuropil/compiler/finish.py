"""The last touches to a fused program."""

from __future__ import annotations

from dataclasses import replace

from neuropil.compiler.layouts import Layouts
from neuropil.compiler.order import step_offset
from neuropil.ir.equations import Equation, Program, Scan, Stage, define
from neuropil.ir.expression import ZERO, axes_of


def shrink_scan_buffers(program: Program, layouts: Layouts) -> None:
    """What no other step and nothing outside the scan reads needs room for one step only."""
    for scan in (stage for stage in program.stages if isinstance(stage, Scan)):
        others = [s for s in program.stages if s is not scan]
        lasting = {tensor for stage in others for tensor in stage.reads}
        lasting.update(program.outputs.values())
        lasting.update(r.value for equation in scan.body for r in equation.loads if step_offset(r))
        for tensor in scan.writes:
            if tensor not in lasting:
                layouts[tensor] = replace(layouts[tensor], one_step=True)


def clear_before_scatters(program: Program, layouts: Layouts) -> Program:
    stages: list[Stage] = []
    for stage in program.stages:
        if isinstance(stage, Equation) and stage.scatters:
            (tensor,) = stage.writes
            axes, lane = axes_of(tensor.shape), layouts[tensor].lane
            stages.append(
                replace(define(tensor, axes, ZERO), lane=None if lane is None else axes[lane])
            )
        stages.append(stage)
    return replace(program, stages=tuple(stages))
