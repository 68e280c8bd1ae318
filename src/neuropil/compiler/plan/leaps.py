"""Lets a thread take a part of the neurons through several steps without meeting the others.

    scan: s[t, n] = what events[t - 18] send to n     gives     for each leap of 18 steps:
          v[t, n] = f(v[t - 1, n], s[t, n])                         for each part of n, each step:
          events[t, n] = v[t, n] > 1                                    s, v and events
          list events[t]                                            for each step: list events[t]

That holds if neurons hear of each other only after a delay. A part's state then stays in the cache
of one core for a whole leap. Batches need none of this, since threads can take their rows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from neuropil.compiler.plan.costs import vectors
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.equations import Equation, Mode, step_offsets
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.program import Leap, Scan, Stage
from neuropil.ir.tensor import Size


def parts_for_leaps(machine: Machine, ensembles: Iterable[int]) -> int:
    """For ensembles of these sizes: the same count for each thread, and small for its cache."""
    neurons = sum(ensembles)
    hands = max(1, min(machine.threads, neurons // THRESHOLDS.part_neurons))
    for_cache = -(-neurons * THRESHOLDS.neuron_floats * machine.float_bytes // machine.second_cache)
    return hands * max(1, -(-min(for_cache, THRESHOLDS.most_parts) // hands))


def take_leaps(plan: Plan, machine: Machine) -> Plan:
    if plan.typical[Size.ROWS] > 1:
        return plan
    stages: list[Stage] = []
    layouts = dict(plan.layouts)
    for stage in plan.program.stages:
        if isinstance(stage, Scan) and (leaping := _leaping(plan, machine, stage)):
            assert leaping.leap is not None
            for read in leaping.reads_across_parts():
                if ring := layouts[read.value].ring:
                    needed = int(max(map(abs, step_offsets(read)))) + leaping.leap.steps
                    layouts[read.value] = replace(layouts[read.value], ring=max(ring, needed))
            stage = leaping
        stages.append(stage)
    return plan.with_stages(stages).with_layouts(layouts)


def _leaping(plan: Plan, machine: Machine, scan: Scan) -> Scan | None:
    """What cannot be parted follows after each leap, so the parts must not need it."""
    parted: list[Equation] = []
    rest: list[Equation] = []
    # Sums that are spread in parts gain even from single steps, as threads then meet once in each.
    shortest = (
        1 if any(e.stores[0].mode is Mode.SPREAD for e in scan.body) else THRESHOLDS.shortest_leap
    )
    for equation in scan.body:
        is_parted = _can_be_parted(plan, equation) and not _reads_any([equation], rest)
        is_parted = is_parted and _longest_leap(scan, [equation]) >= shortest
        (parted if is_parted else rest).append(equation)
    if not parted or _reads_any(parted, rest) or _points(plan, parted) < _points(plan, rest):
        return None
    spreads = [equation for equation in parted if equation.loops]
    counts = {int(spread.axes[2].high) + 1 for spread in spreads} or {
        parts_for_leaps(machine, {int(equation.axes[2].high) + 1 for equation in parted})
    }
    leap = Leap(_longest_leap(scan, parted), max(counts), len(parted))
    leaping = replace(scan, body=(*parted, *rest), leap=leap)
    # A ring of sums also holds later steps, so it cannot simply be made longer.
    sums = {spread.writes[0] for spread in spreads}
    are_sums_own = sums.isdisjoint(read.value for read in leaping.reads_across_parts())
    return leaping if len(counts) == 1 and leap.parts > 1 and are_sums_own else None


def _can_be_parted(plan: Plan, equation: Equation) -> bool:
    if not equation.writes or any(len(tensor.shape) != 3 for tensor in equation.writes):
        return False
    if equation.scatters:
        return equation.stores[0].mode is Mode.SPREAD
    is_plain = not (equation.reductions or equation.unrolled or plan.transposed_axes(equation))
    return is_plain and equation.lane is equation.axes[2] and isinstance(equation.lane.extent, int)


def _reads_any(readers: Iterable[Equation], writers: Collection[Equation]) -> bool:
    written = {tensor for writer in writers for tensor in writer.writes}
    return any(written.intersection(reader.reads) for reader in readers)


def _points(plan: Plan, equations: Iterable[Equation]) -> int:
    dense = [equation for equation in equations if not equation.loops]
    return sum(vectors(plan, e.axes + e.reduction_axes, None) for e in dense)


def _longest_leap(scan: Scan, equations: Iterable[Equation]) -> int:
    """It ends before a neuron can hear of another's first step in it."""
    offsets = [step_offsets(read) for e in equations for read in scan.reads_of_others(e)]
    delays = [least if scan.backward else -most for least, most in offsets]
    return int(max(0, min([THRESHOLDS.longest_leap, *delays])))
