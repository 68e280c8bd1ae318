"""Moves work into a scan, if one tensor is then kept for all steps in place of several.

    scan: a[t, n], b[t, n] = ...              gives     scan: a[t, n], b[t, n] = ...
    d[t, n] = g[t, n] * f(a[t, n] + b[t, n])                  k[t, n] = f(a[t, n] + b[t, n])
                                                        d[t, n] = g[t, n] * k[t, n]

A gradient often needs only such a function of a neuron's sums and states. They then lie in rings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from neuropil.ir.arithmetic import substitute
from neuropil.ir.equations import Equation, define
from neuropil.ir.expression import Expression, axes_of, load, loads_in, walk
from neuropil.ir.ops import REDUCTIONS
from neuropil.ir.program import Program, Scan, Stage, equations_in, replace_equations
from neuropil.ir.tensor import Kind, Tensor

Nodes = frozenset[Expression]


def keep_fewer_sequences(program: Program) -> Program:
    """The last scan comes first, since what moves into it may be all that reads an earlier one."""
    stages = list(program.stages)
    for place in reversed([n for n, stage in enumerate(stages) if isinstance(stage, Scan)]):
        while moved := _with_one_move(stages[place:], program.outputs.values()):
            stages[place:] = moved
    return replace(program, stages=tuple(stages))


def _with_one_move(stages: Sequence[Stage], outputs: Collection[Tensor]) -> list[Stage]:
    """The first of the stages is the scan. The result is empty if no move would gain."""
    scan, *later = stages
    assert isinstance(scan, Scan)
    written, unready = set(scan.writes), {tensor for stage in later for tensor in stage.writes}
    readers = [e for e in equations_in(later) if not written.isdisjoint(e.reads)]
    staying = {t for e in equations_in(later) if written.isdisjoint(e.reads) for t in e.reads}
    staying.update(outputs, unready)
    freed: dict[Expression, list[Tensor]] = defaultdict(list)
    for tensor, nodes in _passed_by_all_reads(readers).items():
        if tensor.steps and tensor not in staying:
            for node in nodes:
                freed[node].append(tensor)
    gaining = [n for n, own in freed.items() if len(own) > 1 and not written.isdisjoint(own)]
    for node in sorted(gaining, key=lambda n: (-len(freed[n]), -len(walk([n])), n.digest)):
        first = next(read for read in loads_in([node]) if read.value in written)
        point, (subgroup, *others) = first.arguments, {e.subgroup for e in (*scan.body, *readers)}
        if not others and _can_move(node, point, scan, unready):
            kept = Tensor(f"{first.value.name}:kept", first.value.shape)
            axes = axes_of(kept.shape)
            value = substitute(node, dict(zip(point, axes, strict=True)))
            scan = replace(scan, body=(*scan.body, define(kept, axes, value, subgroup)))
            return [scan, *_reading(later, {node: load(kept, point)})]
    return []


def _reading(stages: Sequence[Stage], moved: dict[Expression, Expression]) -> Iterable[Stage]:
    return replace_equations(stages, lambda equation: [equation.rewritten(None, moved)])


def _passed_by_all_reads(equations: Sequence[Equation]) -> dict[Tensor, Nodes]:
    """For each tensor, the nodes on every way from a result to a read of it."""
    roots = [root for equation in equations for root in equation.roots]
    above: dict[Expression, Nodes] = dict.fromkeys(roots, frozenset())
    passed: dict[Tensor, Nodes] = {}
    for node in reversed(walk(roots)):
        own = above[node] | {node}
        for argument in node.arguments:
            above[argument] = above.get(argument, own) & own
        if node.op == "load":
            passed[node.value] = passed.get(node.value, own) & own
    return passed


def _can_move(
    node: Expression, point: Sequence[Expression], scan: Scan, unready: Collection[Tensor]
) -> bool:
    """Whether it is a function of the scan's results at that one point, and of what came before."""
    is_point = len(set(point)) == len(point) and set(point) == node.axes
    if node.kind is not Kind.FLOAT or not is_point or any(n.op in REDUCTIONS for n in walk([node])):
        return False
    shape, written = tuple(axis.extent for axis in point), set(scan.writes)
    return all(
        (read.arguments, read.value.shape) == (point, shape)
        if read.value in written
        else read.value not in unready
        for read in loads_in([node])
    )
