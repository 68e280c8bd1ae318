"""Text for expressions and equations, for people who debug the compiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from neuropil.ir.equations import Equation, Exchange, Gate, Scan, Stage
from neuropil.ir.expression import REDUCTIONS, Expression, walk

_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=",
    "equal": "==", "and": "&", "or": "|",
}  # fmt: skip
_LONGEST_REPEATED = 40


def show_axes(axes: Iterable[Expression]) -> str:
    return ", ".join(f"{a.value[0]}<{getattr(a.extent, 'value', a.extent)}" for a in axes)


def _show_node(current: Expression, parts: list[str]) -> str:
    op, value = current.op, current.value
    match op:
        case "constant":
            return repr(value)
        case "axis" | "variable":
            return str(value[0])
        case "size":
            return str(value.value)
        case "load" | "read":
            return f"{value.name}[{', '.join(parts)}]"
        case "affine":
            terms = [p if c == 1 else f"{c}*{p}" for p, c in zip(parts, value[0], strict=True)]
            return "(" + " + ".join(terms + [str(value[1])] * bool(value[1])) + ")"
        case "floor_divide" | "modulo":
            return f"({parts[0]} {'%' if op == 'modulo' else '//'} {value})"
    if op in _INFIX:
        return "(" + f" {_INFIX[op]} ".join(parts) + ")"
    if op in REDUCTIONS:
        guard = "" if parts[0] == "True" else f" if {parts[0]}"
        return f"{op}({show_axes(value)}{guard}: {parts[1]})"
    return f"{op}({', '.join(parts)})"


def show_expressions(roots: Sequence[Expression]) -> tuple[list[str], list[str]]:
    """Lines that name the long parts used more than once, and then the text of each root."""
    nodes = walk(roots)
    uses = Counter([*roots, *[argument for found in nodes for argument in found.arguments]])
    text: dict[Expression, str] = {}
    named: list[str] = []
    for current in nodes:
        text[current] = _show_node(current, [text[argument] for argument in current.arguments])
        if uses[current] > 1 and len(text[current]) > _LONGEST_REPEATED:
            named.append(f"${len(named)} = {text[current]}")
            text[current] = f"${len(named) - 1}"
    return named, [text[root] for root in roots]


def show_equation(equation: Equation) -> list[str]:
    roots = [root for store in equation.stores for root in (store.element, store.value)]
    named, text = show_expressions(roots)
    stores = zip(text[::2], equation.stores, text[1::2], strict=True)
    body = named + [f"{target} {store.mode.value} {value}" for target, store, value in stores]
    return [f"for {show_axes(equation.axes)}:", *indent(body)]


def show_stages(stages: Iterable[Stage]) -> list[str]:
    lines = []
    for stage in stages:
        if isinstance(stage, Scan):
            lines.append("scan backward:" if stage.backward else "scan:")
            lines += indent(show_stages(stage.body))
        elif isinstance(stage, Exchange):
            lines.append(" ".join([stage.kind, *[tensor.name for tensor in stage.tensors]]))
        else:
            lines += ["gate"] if isinstance(stage, Gate) else show_equation(stage)
    return lines


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
