"""Text for expressions, equations and layouts, for people who debug the compiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from neuropil.ir.equations import Equation
from neuropil.ir.expression import TRUE, Expression, axes_of, walk
from neuropil.ir.indexing import all_of
from neuropil.ir.layout import Layout
from neuropil.ir.ops import REDUCTIONS
from neuropil.ir.program import Exchange, Gate, Scan, Stage, Sweep, SweepEnd
from neuropil.ir.tensor import Extent, Size, Tensor

_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=",
    "equal": "==", "and": "&", "or": "|",
}  # fmt: skip
_LONGEST_REPEATED = 40


class TensorNames(dict[Tensor, str]):
    """Tensors with one name are told apart by primes, in the order in which they are shown."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def __missing__(self, tensor: Tensor) -> str:
        if tensor.overwrites:
            return self[tensor.overwrites]
        self[tensor] = tensor.name + "'" * self._uses[tensor.name]
        self._uses[tensor.name] += 1
        return self[tensor]


def show_extent(extent: Extent) -> str:
    return extent.name if isinstance(extent, Size) else str(extent)


def show_axes(axes: Iterable[Expression]) -> str:
    return ", ".join(f"{axis.value.name}<{show_extent(axis.extent)}" for axis in axes)


def _show_node(node: Expression, parts: list[str], names: TensorNames) -> str:
    op, value = node.op, node.value
    match op:
        case "constant":
            return repr(value)
        case "axis":
            return str(value.name)
        case "variable":
            return str(value[0])
        case "size":
            return show_extent(value)
        case "load" | "read" | "word":
            return f"{names[value]}[{', '.join(map(_bare, parts))}]" if parts else names[value]
        case "affine":
            terms = [p if c == 1 else f"{c}*{p}" for p, c in zip(parts, value[0], strict=True)]
            return "(" + " + ".join(terms + [str(value[1])] * bool(value[1])) + ")"
        case "floor_divide" | "modulo":
            return f"({parts[0]} {'%' if op == 'modulo' else '//'} {value})"
    if op in _INFIX:
        return "(" + f" {_INFIX[op]} ".join(parts) + ")"
    if op in REDUCTIONS:
        guard = "" if parts[0] == "True" else f" if {parts[0]}"
        return f"{op}({show_axes(value)}{guard}: {_bare(parts[1])})"
    return f"{op}({', '.join(map(_bare, parts))})"


def _bare(text: str) -> str:
    """Without the brackets around a whole operation, which only another operator needs."""
    return text[1:-1] if text.startswith("(") and text.endswith(")") else text


def show_expressions(
    roots: Sequence[Expression], names: TensorNames | None = None
) -> tuple[list[str], list[str]]:
    """Lines that name the long parts used more than once, and then the text of each root."""
    nodes, names = walk(roots), TensorNames() if names is None else names
    uses = Counter([*roots, *[argument for node in nodes for argument in node.arguments]])
    text: dict[Expression, str] = {}
    named: list[str] = []
    for node in nodes:
        text[node] = _show_node(node, [text[argument] for argument in node.arguments], names)
        if uses[node] > 1 and len(text[node]) > _LONGEST_REPEATED:
            named.append(f"${len(named)} = {_bare(text[node])}")
            text[node] = f"${len(named) - 1}"
    return named, [_bare(text[root]) for root in roots]


def show_equation(equation: Equation, names: TensorNames | None = None) -> list[str]:
    roots = [root for store in equation.stores for root in (store.element, store.value)]
    named, text = show_expressions(roots, names)
    stores = zip(text[::2], equation.stores, text[1::2], strict=True)
    body = named + [f"{target} {store.mode.value} {value}" for target, store, value in stores]
    lanes = f" ({equation.lane.value.name} in the lanes)" if equation.lane else ""
    if (condition := all_of([equation.needed, equation.stores[0].guard])) is not TRUE:
        parts, (shown,) = show_expressions([condition], names)
        lanes += " if " + ", where ".join([shown, *parts])
    return [f"for {show_axes(equation.axes)}{lanes}:", *indent(body)] if equation.axes else body


def show_stages(stages: Iterable[Stage], names: TensorNames | None = None) -> list[str]:
    lines, names = [], TensorNames() if names is None else names
    for stage in stages:
        if isinstance(stage, Scan):
            leap = f" with {stage.leap}" if stage.leap else ""
            lines.append(f"scan{' backward' * stage.backward}{leap}:")
            lines += indent(show_stages(stage.body, names))
        elif isinstance(stage, Exchange):
            lines.append(" ".join([stage.kind, *[names[tensor] for tensor in stage.tensors]]))
        elif isinstance(stage, Sweep):
            lines.append("sweep backward" if stage.backward else "sweep")
        elif isinstance(stage, SweepEnd):
            lines.append("end of sweep")
        else:
            lines += ["gate"] if isinstance(stage, Gate) else show_equation(stage, names)
    return lines


def show_layouts(layouts: Mapping[Tensor, Layout], tensor_names: TensorNames) -> list[str]:
    """Each as the index of an array in C order."""
    lines = []
    for tensor, layout in layouts.items():
        names = [axis.value.name for axis in axes_of(tensor.shape)]
        outer = [*range(len(names) - len(layout.order)), *layout.order]
        blocked = {dimension: size for dimension, size in enumerate(layout.blocks) if size > 1}
        inner = sorted(blocked, key=lambda dimension: dimension == layout.lane)
        parts = [f"{names[d]} // {blocked[d]}" if d in blocked else names[d] for d in outer]
        parts += [f"{names[d]} % {blocked[d]}" for d in inner]
        if layout.ring:
            parts[1] += f" % {layout.ring}"
        lines.append(f"{tensor_names[tensor]} lies as [{', '.join(parts)}]")
    return lines


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
