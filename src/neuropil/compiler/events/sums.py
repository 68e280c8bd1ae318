"""A sum whose term is zero where its source is visits only the sources that are not.

Where many neurons read each source, the flags join the sum's guard:

    y[n] = sum(k) w[n, k] * x[k]     gives     y[n] = sum(k if x:events[k]) w[n, k] * x[k]

The weights' gradient reads the same flags. They then run along its results, and each event adds to
its own. Where that cannot be, as for edges and windows, it gets flags that run along the steps.

`spreading.py` has the way for lists of edges, and `activity.py` the way back to the plain sum.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from neuropil.compiler.events.activity import is_busy, like, with_plain_sum
from neuropil.compiler.events.flags import Editor
from neuropil.compiler.events.sources import branches, is_zero_with
from neuropil.compiler.events.spreading import spreading
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import logical_not, outermost, total
from neuropil.ir.equations import Equation
from neuropil.ir.expression import ORIGIN, Expression
from neuropil.ir.indexing import (
    all_of,
    conjuncts,
)
from neuropil.ir.plan import Machine, Plan
from neuropil.ir.program import Scan, Stage
from neuropil.ir.tensor import Size


def sum_at_events(plan: Plan, machine: Machine) -> Plan:
    editor = Editor(plan)
    return editor.edited(partial(_replaced, editor, machine)) if editor.sources.sparse else plan


def _replaced(
    editor: Editor, machine: Machine, equation: Equation, scan: Scan | None
) -> Sequence[Stage]:
    if equation.scatters or [store.value.op for store in equation.stores] != ["sum"]:
        return [equation]
    term = equation.stores[0].value.arguments[1]
    for choice in editor.sources.reads_in(term):
        if is_zero_with(term, [choice]):
            new = _skipping(editor, equation, choice, scan) or spreading(
                editor, machine, equation, choice, scan
            )
            if new:
                return new
    return [equation]


def _skipping(
    editor: Editor, equation: Equation, choice: Expression, scan: Scan | None
) -> list[Equation]:
    plan, summed, reads = editor.plan, equation.reduction_axes, branches(choice) or []
    guard, term = equation.stores[0].value.arguments
    fixed = [axis for axis in equation.axes if isinstance(axis.extent, int)]
    is_gradient = len(fixed) == len(equation.axes)
    others = [*conjuncts(guard), *outermost([choice], lambda node: node.op == "nonnegative")]

    def can_list(dimension: int, along: Collection[Expression]) -> bool:
        indices = [
            read.arguments[dimension] if len(read.arguments) >= -dimension else ORIGIN
            for read in reads
        ]
        axis = indices[0]
        is_plain = (
            axis in along
            and set(indices) == {axis}
            and axis.extent == reads[0].value.shape[dimension]
        )
        is_alone = all(sum(axis in at.axes for at in read.arguments) == 1 for read in reads)
        is_free = all(axis not in condition.axes for condition in others[len(conjuncts(guard)) :])
        return is_plain and is_alone and is_free

    def length(dimension: int) -> int:
        return plan.typical_extent(reads[0].value.shape[dimension])

    def listable(along: Collection[Expression]) -> list[int]:
        fitting = [n for n in range(-len(reads[0].arguments), 0) if can_list(n, along)]
        return sorted(fitting, key=length)

    sharing = max((int(axis.high) + 1 for axis in fixed if axis not in choice.axes), default=1)
    dimensions = listable([axis for axis in summed if isinstance(axis.extent, Size) == is_gradient])
    if is_gradient and sharing > 1 and all(each.axes <= {*summed} for each in conjuncts(guard)):
        sources = [n for n in listable(fixed) if length(n) >= THRESHOLDS.event_sources]
        dimensions = sources or dimensions
    if not dimensions or (scan and is_gradient) or (sharing == 1 and not is_gradient):
        return []
    # A gradient for each edge shares nothing, but its plain sum gathers unless rows fill a vector.
    is_wide = sharing >= THRESHOLDS.event_neurons or (sharing == 1 and plan.row_block <= 4)
    is_long = length(dimensions[-1]) >= THRESHOLDS.event_sources
    if not (editor.sources.is_forced(choice) or (is_wide and is_long)):
        return []
    example = [axis for axis in equation.axes if axis not in fixed]
    busy = is_busy(editor, choice, example, THRESHOLDS.busy_share)
    events = all_of([guard, editor.flags(choice, dimensions[-1]), logical_not(busy)])
    calm = like(equation, "at events", total(summed, term, events))
    return [calm, *with_plain_sum(equation, calm.stores[0].element, busy)]
