"""Every pass of every back end, in order.

`NEUROPIL_DUMP=1` prints the time and the result of each. `NEUROPIL_VERIFY=1` verifies each result,
as the tests do. Without it only the last result of each function here is verified.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from neuropil.compiler.events.clearing import clear_while_reading
from neuropil.compiler.events.lists import keep_spikes_as_flags, list_events
from neuropil.compiler.events.marks import mark_events
from neuropil.compiler.events.sums import sum_at_events
from neuropil.compiler.events.synapses import update_at_events
from neuropil.compiler.events.tables import shrink_tables
from neuropil.compiler.expand.net import expand
from neuropil.compiler.expand.update import add_updates
from neuropil.compiler.gradient.differentiate import add_derivatives, add_gradients
from neuropil.compiler.passes.compacting import compact_scatters
from neuropil.compiler.passes.exchange import keep_subgroup, share_faults, sum_over_replicas
from neuropil.compiler.passes.keeping import keep_fewer_sequences
from neuropil.compiler.passes.order import order
from neuropil.compiler.passes.rectifiers import read_slopes_from_results
from neuropil.compiler.passes.rewrites import gather_before_sums, hoist_settings, take_maxima_first
from neuropil.compiler.passes.simplify import (
    compose_copies,
    drop_gradient_marks,
    inline_aliases,
    prune,
)
from neuropil.compiler.passes.sinking import sum_inside_scans
from neuropil.compiler.passes.stretches import run_in_stretches
from neuropil.compiler.passes.sweeps import note_long_forms, stretched_in_streams
from neuropil.compiler.plan.finish import (
    clear_before_scatters,
    drop_known_conditions,
    hoist_from_sweeps,
    keep_gathered_weights,
    shrink_scan_buffers,
)
from neuropil.compiler.plan.fuse import drop_unread_stores, fuse
from neuropil.compiler.plan.gpu import (
    copy_inputs,
    cut_sums_for_gpu,
    group_settings,
    lay_out_for_gpu,
)
from neuropil.compiler.plan.gpu_scans import turn_weights_for_scans
from neuropil.compiler.plan.lanes import choose_lanes
from neuropil.compiler.plan.layouts import choose_layouts
from neuropil.compiler.plan.leaps import take_leaps
from neuropil.compiler.plan.margins import add_margins
from neuropil.compiler.plan.phases import split_phases
from neuropil.compiler.plan.pieces import cut_long_sums
from neuropil.compiler.plan.siblings import merge_sibling_sums
from neuropil.compiler.plan.start import start_plan
from neuropil.compiler.plan.triangles import skip_what_is_not_read
from neuropil.compiler.plan.winograd import use_winograd
from neuropil.compiler.running import collector_paused, run
from neuropil.ir.layout import Layout
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.program import Program
from neuropil.ir.request import Request
from neuropil.ir.traced import TracedNet
from neuropil.ir.verify import verified


@collector_paused()
def build_program(net: TracedNet, request: Request) -> Program:
    """What the interpreter runs, and what every other back end starts from."""
    equations = run(expand, net, request)
    equations = run(add_derivatives, equations)
    if not request.plain_means:
        equations = run(take_maxima_first, equations)
        equations = run(read_slopes_from_results, equations)
    equations = run(gather_before_sums, equations)
    equations = run(add_gradients, equations, request.may_leave_out(net))
    equations = run(gather_before_sums, equations)
    equations = run(add_updates, equations, net, request)
    equations = run(drop_gradient_marks, equations)
    equations = run(inline_aliases, equations)
    equations = run(prune, equations)
    equations = run(compose_copies, equations)
    equations = run(prune, equations)
    equations = run(hoist_settings, equations)
    program = run(order, equations)
    program = run(sum_inside_scans, program)
    program = run(keep_fewer_sequences, program)
    if not request.replicated:  # other workers would read other elements
        program = run(compact_scatters, program)
    if request.subgroup is not None:
        program = run(keep_subgroup, program, net, request.subgroup)
        program = run(prune, program)
    if request.replicated:
        program = run(sum_over_replicas, program)
    if request.replicated or request.subgroup is not None:
        program = run(share_faults, program)
    else:  # workers must all run the same form, whatever their batches
        program = run(note_long_forms, program)
        if steps := request.stretched or stretched_in_streams(program, request):
            program = run(run_in_stretches, program, steps)
            program = run(prune, program)
        elif request.carried and not request.rules:  # its caller keeps its runs short
            program = replace(program, long_forms=())
    return verified(program)


@collector_paused()
def build_plan(
    program: Program, parameters: Mapping[str, Layout], machine: Machine, rows: int, steps: int
) -> Plan:
    """For a processor with vectors, and for these typical counts of rows and steps.

    `schedule` and `lower` in `loops/` then take each kernel.
    """
    program = run(add_margins, program)
    plan = run(start_plan, program, parameters, machine, rows, steps)
    plan = run(use_winograd, plan)
    plan = run(split_phases, plan)
    plan = run(update_at_events, plan, machine.threads)
    plan = run(sum_at_events, plan, machine)
    plan = run(list_events, plan)
    plan = run(keep_spikes_as_flags, plan)
    plan = run(drop_unread_stores, plan)
    plan = run(choose_lanes, plan)
    plan = run(choose_layouts, plan)
    plan = run(cut_long_sums, plan)
    plan = run(merge_sibling_sums, plan)
    plan = run(fuse, plan)
    plan = run(drop_unread_stores, plan)
    plan = run(skip_what_is_not_read, plan)
    plan = run(mark_events, plan)
    plan = run(shrink_scan_buffers, plan)
    plan = run(clear_before_scatters, plan)
    plan = run(hoist_from_sweeps, plan)
    plan = run(keep_gathered_weights, plan)
    plan = run(drop_known_conditions, plan)
    plan = run(shrink_tables, plan)
    plan = run(take_leaps, plan, machine)
    plan = run(clear_while_reading, plan)
    return verified(plan)


@collector_paused()
def build_gpu_plan(program: Program, row_class: int) -> Plan:
    """For threads of scalars. `backends/cuda/code.py` then gives each kernel its form."""
    program = run(cut_sums_for_gpu, program, row_class)
    plan = run(lay_out_for_gpu, program, row_class)
    plan = run(copy_inputs, plan)
    plan = run(fuse, plan)
    plan = run(drop_unread_stores, plan)
    plan = run(group_settings, plan)
    plan = run(turn_weights_for_scans, plan)
    plan = run(shrink_scan_buffers, plan)
    plan = run(clear_before_scatters, plan)
    plan = run(hoist_from_sweeps, plan)
    return verified(plan)
