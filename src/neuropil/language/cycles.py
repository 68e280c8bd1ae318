"""Finds the cycles that cannot be run one step after another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from neuropil.ir.traced import TracedEnsemble
from neuropil.language.checks import fault

_Vertex = TypeVar("_Vertex", bound=Hashable)


def path_between(
    start: _Vertex, goal: _Vertex, successors: Callable[[_Vertex], Iterable[_Vertex]]
) -> list[_Vertex]:
    """A path with both of its ends, or an empty list if there is none."""
    previous = {start: start}
    pending = [start]
    while pending and goal not in previous:
        current = pending.pop()
        for successor in successors(current):
            if successor not in previous:
                previous[successor] = current
                pending.append(successor)
    if goal not in previous:
        return []
    path = [goal]
    while path[-1] != start:
        path.append(previous[path[-1]])
    return path[::-1]


def check_cycles(ensembles: Mapping[str, TracedEnsemble]) -> None:
    """Refuse a value that needs every step of something that in turn needs that value."""
    if not any(ensemble.sequence for ensemble in ensembles.values()):
        return
    needs: dict[tuple[str, int], list[tuple[str, int]]] = {}
    spanning: dict[tuple[str, int], str] = {}
    for name, ensemble in ensembles.items():
        if ensemble.function is None:
            continue
        connections = {connection.argument: connection for connection in ensemble.connections}
        states = {field.name for field in ensemble.fields if field.role == "state"}
        assigned = dict(ensemble.function.assignments)
        for position, node in enumerate(ensemble.function.nodes):
            needed = needs[name, position] = [(name, argument) for argument in node.arguments]
            if node.op == "batch_mean":
                spanning[name, position] = "ops.batch_mean"
            elif node.op == "field" and node.value in states and node.value in assigned:
                needed.append((name, assigned[str(node.value)]))
            elif node.op == "input":
                connection = connections[str(node.value)]
                if source := ensembles[connection.source].function:
                    needed.append((connection.source, source.result))
                if connection.all_steps:
                    spanning[name, position] = f"all_steps of {connection.source!r}"
    for vertex, what in spanning.items():
        if any(path_between(needed, vertex, needs.__getitem__) for needed in needs[vertex]):
            raise fault(
                f"ensemble {vertex[0]!r} uses {what} in a cycle: it spans steps that cannot be "
                "computed until it is known",
                ensembles[vertex[0]].origin,
            )
