"""Chooses the axis that each equation runs along a vector.

    y[b, f, i] = sum(c, u) w[f, c, u] * x[b, c, i + u]     gives     b in the lanes, for 32 rows
                                                                     f in the lanes, for 1 row
                                                                     i in the lanes, for 1 filter

Rows, channels, positions, steps and summed axes are all candidates. A result lies as its equation
runs, and a reader that runs along another dimension needs a copy. So the choices depend on each
other, and are made together, for the least total of the cycles that `costs.py` estimates.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from neuropil.compiler.plan.costs import Choice, Costs, Run, repacking, vectors
from neuropil.compiler.plan.labelling import cheapest_labels
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.equations import Equation, step_offsets
from neuropil.ir.expression import Expression, axes_of
from neuropil.ir.plan import Plan
from neuropil.ir.program import Scan
from neuropil.ir.tensor import Kind, Size, Tensor


def choose_lanes(plan: Plan) -> Plan:
    equations, stages = plan.program.equations, plan.program.stages
    scans = {inner: stage for stage in stages if isinstance(stage, Scan) for inner in stage.body}
    choices = [
        list(map(Costs(plan, equation).choice, _candidates(plan, equation, scans.get(equation))))
        for equation in equations
    ]
    writers = {t: n for n, e in enumerate(equations) for t in e.writes if t not in plan.settled}
    copying = cache(partial(repacking, plan))

    def mismatch(runs: list[Run], dimension: int | None, can_copy: bool = True) -> float:
        """What these reads of one tensor cost more, if it has this dimension in its lanes."""
        gathers: dict[int, float] = {}
        for run in runs:
            if dimension not in (None, run.dimension):
                gathers[run.dimension] = gathers.get(run.dimension, 0) + run.gather_cycles
        return sum(
            min(cycles, copying(runs[0].tensor, dimension, wanted)[0]) if can_copy else cycles
            for wanted, cycles in gathers.items()
        )

    own = [
        [_own_cycles(plan, equation, choice, equation in scans) for choice in each]
        for equation, each in zip(equations, choices, strict=True)
    ]
    pairs: dict[tuple[int, int], list[list[float]]] = {}
    for reader, equation in enumerate(equations):
        for tensor in dict.fromkeys(run.tensor for c in choices[reader] for run in c.runs):
            reads = [[run for run in c.runs if run.tensor is tensor] for c in choices[reader]]
            if (writer := writers.get(tensor)) is None:
                for label, runs in enumerate(reads):
                    own[reader][label] += mismatch(runs, plan.layouts[tensor].lane)
                continue
            can_copy = can_be_copied(plan, tensor, equation, scans.get(equation))
            for first, choice in enumerate(choices[writer]):
                dimension = lane_dimension(equations[writer], choice.lane)
                costs = [mismatch(runs, dimension, can_copy) for runs in reads]
                if _would_fuse(equations[writer], equation):
                    trip = THRESHOLDS.memory_cycles * vectors(plan, equation.axes, None)
                    costs = [cost + trip / plan.lanes * bool(cost) for cost in costs]
                if writer == reader:
                    own[reader][first] += costs[first]
                    continue
                table = pairs.setdefault((writer, reader), [[0.0] * len(reads)] * len(own[writer]))
                table[first] = [sum(both) for both in zip(table[first], costs, strict=True)]
    chosen = cheapest_labels(own, pairs)
    if strays := _stray_rows(plan, scans, choices, chosen):
        for number, label in strays:
            own[number][label] *= THRESHOLDS.stray_rows_factor
        chosen = cheapest_labels(own, pairs)
    labels = zip(equations, choices, chosen, strict=True)
    lanes = {equation: each[label].lane for equation, each, label in labels}
    return plan.with_each(lambda equation: [replace(equation, lane=lanes[equation])])


def can_be_copied(plan: Plan, tensor: Tensor, reader: Equation, scan: Scan | None) -> bool:
    """Of what a scan is still making, only the present step can be.

    That is for where the layouts are given, as around events. Elsewhere its kernels must agree.
    """
    if not scan or tensor not in scan.writes:
        return True
    is_present = all(step_offsets(read) == (0, 0) for read in reader.loads if read.value is tensor)
    return is_present and not plan.settled.isdisjoint([tensor, *reader.writes])


def _stray_rows(
    plan: Plan, scans: Mapping[Equation, Scan], choices: list[list[Choice]], chosen: Sequence[int]
) -> list[tuple[int, int]]:
    """The choices of rows in scans that hardly use them, each after its equation's number.

    One such kernel would make a whole block of rows the least that a thread can take of the scan.
    """

    def is_along_rows(choice: Choice) -> bool:
        return choice.lane is not None and choice.lane.extent is Size.ROWS

    members: dict[Scan, list[int]] = defaultdict(list)
    for number, equation in enumerate(plan.program.equations):
        if equation in scans:
            members[scans[equation]].append(number)
    strays = []
    for numbers in members.values():
        taken = [choices[number][chosen[number]] for number in numbers]
        by_rows = sum(choice.cycles for choice in taken if is_along_rows(choice))
        if 0 < by_rows * THRESHOLDS.stray_rows_factor < sum(choice.cycles for choice in taken):
            strays += [
                (n, label)
                for n in numbers
                for label, c in enumerate(choices[n])
                if is_along_rows(c)
            ]
    return strays


def _would_fuse(writer: Equation, reader: Equation) -> bool:
    """Then other lanes cost a trip through memory besides the copy."""
    extents = [[axis.extent for axis in equation.axes] for equation in (writer, reader)]
    return extents[0] == extents[1] and not reader.reductions


def lane_dimension(equation: Equation, lane: Expression | None) -> int | None:
    """Of the equation's results. If it stores single numbers, any layout suits it."""
    index = _result_index(equation)
    return index.index(lane) if lane in index else None


def _result_index(equation: Equation) -> tuple[Expression, ...]:
    return equation.stores[0].index if equation.scatters else equation.axes


def _candidates(plan: Plan, equation: Equation, scan: Scan | None) -> Iterator[Expression | None]:
    """Of equals, the first wins."""
    index = _result_index(equation)
    # All lanes must have the same events, and a word of flags is too narrow for a block of rows.
    barred = (
        equation.flags.axes
        if equation.flags
        else set(equation.axes[:1] * (equation.stores[0].tensor.kind is Kind.BOOL))
    )
    settled = [plan.layouts[tensor].lane for tensor in equation.writes if tensor in plan.settled]
    is_sum = [reduction.op for reduction in equation.reductions] == ["sum"]
    axes = (*reversed(equation.axes), *(reversed(equation.reduction_axes) if is_sum else ()))
    for axis in sorted(axes, key=lambda axis: axis.extent is not Size.ROWS):
        if (
            equation.loops
            or axis in barred
            or axis in equation.unrolled
            or (scan and axis is scan.step)
        ):
            continue
        is_stored_well = axis in index and all(lane == index.index(axis) for lane in settled)
        if equation.flags and axis not in equation.axes:
            continue
        if plan.typical_extent(axis.extent) > 1 and (is_stored_well or axis not in equation.axes):
            yield axis
    yield None


def _own_cycles(plan: Plan, equation: Equation, choice: Choice, in_scan: bool) -> float:
    """Rows in the lanes get the benefit of the doubt: no wiring can make them slow."""
    is_along_rows = choice.lane is not None and choice.lane.extent is Size.ROWS
    has_rows = any(tensor.has_rows for tensor in equation.writes)
    doubt = THRESHOLDS.other_lanes_factor if has_rows and not is_along_rows else 1
    if is_along_rows and in_scan and plan.row_block <= plan.lanes:
        doubt = THRESHOLDS.lone_vector_factor
    dimension = lane_dimension(equation, choice.lane)
    outputs = [tensor for tensor in equation.writes if tensor in plan.program.outputs.values()]
    return choice.cycles * doubt + sum(_unpacking(plan, tensor, dimension) for tensor in outputs)


def _unpacking(plan: Plan, output: Tensor, dimension: int | None) -> float:
    """NumPy copies it out, and is quick only along the last dimension."""
    is_in_order = dimension in (None, len(output.shape) - 1)
    return 0 if is_in_order else vectors(plan, axes_of(output.shape), None)
