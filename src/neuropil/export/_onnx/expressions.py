"""Scalar expressions as operators on whole tensors. What position alone decides is a constant."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial, reduce
from typing import cast

import numpy as np

from neuropil.export._onnx.graph import ELEMENT_TYPES, Graph
from neuropil.export._onnx.reads import read
from neuropil.export._onnx.terms import Axes, Term, aligned
from neuropil.ir.evaluate import HASH_STEPS, evaluate
from neuropil.ir.expression import STEP, Expression, walk
from neuropil.ir.indexing import minus
from neuropil.ir.tensor import Array, Kind, Size, Tensor

_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "product": "Mul", "divide": "Div",
    "power": "Pow", "negate": "Neg", "abs": "Abs", "sign": "Sign", "maximum": "Max",
    "minimum": "Min", "greatest": "Max", "least": "Min", "exp": "Exp", "log": "Log",
    "sqrt": "Sqrt", "tanh": "Tanh", "sin": "Sin", "cos": "Cos", "sigmoid": "Sigmoid",
    "softplus": "Softplus", "erf": "Erf", "less": "Less", "less_equal": "LessOrEqual",
    "equal": "Equal", "isnan": "IsNaN", "not": "Not", "or": "Or", "where": "Where",
}  # fmt: skip


class Scope:
    """The values of tensors, and of the expressions that have been made from them."""

    def __init__(
        self, graph: Graph, tensors: dict[Tensor, str], settings: dict[Tensor, Array]
    ) -> None:
        self.graph, self.tensors, self.settings = graph, tensors, settings
        self.order: Axes = ()
        """The present equation's axes."""
        self.step: str | None = None
        """In a loop, where the step is a number and no axis."""
        self.history: Mapping[Tensor, list[str]] = {}
        """What a loop writes: at this step, the one before, and so on."""
        self._terms: dict[Expression, Term] = {}
        self._is_fixed: dict[Expression, bool] = {}

    def axes(self, found: Expression) -> list[Expression]:
        return [axis for axis in self.order if axis in found.axes]

    def is_fixed(self, root: Expression) -> bool:
        """Whether it is known before the graph runs."""
        known = self._is_fixed
        for found in walk([root], lambda found: found not in known):
            if found not in known:
                known[found] = not self._varies(found) and all(map(known.get, found.arguments))
        return known[root]

    def _varies(self, found: Expression) -> bool:
        if found.op == "load":
            return found.value.data is None and found.value not in self.settings
        return found.op == "size" or (found.op == "axis" and isinstance(found.extent, Size))

    def array(self, found: Expression, axes: Axes) -> Array:
        """A fixed expression's values at every point of `axes`."""
        shape = [cast(int, axis.extent) for axis in axes]
        grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        return np.broadcast_to(evaluate([found], grid, self.settings)[0], shape)

    def bind(self, found: Expression, term: Term) -> None:
        self._terms[found], self._is_fixed[found] = term, False

    def term(self, root: Expression) -> Term:
        terms = self._terms

        def has_operands(found: Expression) -> bool:
            return found not in terms and found.op != "load" and not self.is_fixed(found)

        for found in walk([root], has_operands):
            if found not in terms:
                terms[found] = self._new_term(found)
        return terms[root]

    def source(self, found: Expression) -> tuple[str, list[int]]:
        """The value that a load reads, and which of its tensor's dimensions that has."""
        tensor, kept = found.value, list(range(len(found.arguments)))
        if tensor in self.history:
            return self.history[tensor][minus(STEP, found.arguments[1]).value], kept[:1] + kept[2:]
        if tensor.data is not None:
            return self.graph.constant(tensor.data), kept
        return self.tensors[tensor], kept

    def _new_term(self, found: Expression) -> Term:
        graph = self.graph
        if self.is_fixed(found):
            axes = self.axes(found)
            with np.errstate(over="ignore"):
                return Term(graph.constant(self.array(found, axes), found.kind), tuple(axes))
        if found is STEP and self.step is not None:
            return Term(self.step)
        if found.op == "axis":
            stop = graph.size(cast(Size, found.extent))
            return Term(graph.add("Range", graph.constant(0), stop, graph.constant(1)), (found,))
        if found.op == "size":
            return Term(graph.size(found.value))
        if found.op == "load":
            return read(self, found)
        operands = [self._terms[argument] for argument in found.arguments]
        axes = [axis for axis in self.order if any(axis in term.axes for term in operands)]
        names = [aligned(graph, term, axes) for term in operands]
        return Term(_operate(graph, found, names), tuple(axes))


def _operate(graph: Graph, found: Expression, names: list[str]) -> str:
    add, whole, first = graph.add, graph.constant, names[0]
    number = partial(graph.constant, kind=Kind.FLOAT)
    match found.op:
        case "maximum" if number(0.0) in names:
            return add("Relu", names[1] if first == number(0.0) else first)
        case "and":
            return reduce(partial(add, "And"), names)
        case "nonnegative":
            return add("GreaterOrEqual", first, whole(0))
        case "clamp":
            return add("Max", add("Min", *names), whole(0))
        case "to_int" | "to_float":
            return add("Cast", first, to=ELEMENT_TYPES[found.kind])
        case "affine":
            factors, offset = found.value
            scaled = zip(names, factors, strict=True)
            parts = [x if factor == 1 else add("Mul", x, whole(factor)) for x, factor in scaled]
            return reduce(partial(add, "Add"), parts + [whole(offset)] * (offset != 0))
        case "modulo":
            return add("Mod", first, whole(found.value))
        case "floor_divide":  # Div rounds toward zero
            divisor = whole(found.value)
            return add("Div", add("Sub", first, add("Mod", first, divisor)), divisor)
        case "log1p":  # near 0, adding 1 would lose the digits
            inner = add("Sub", number(1 / 2), add("Mul", first, number(1 / 3)))
            series = add("Mul", first, add("Sub", number(1), add("Mul", first, inner)))
            is_small = add("Less", add("Abs", first), number(0.01))
            return add("Where", is_small, series, add("Log", add("Add", number(1), first)))
        case "hash":
            mask = whole(2**32 - 1)
            bits = add("BitwiseAnd", add("BitwiseXor", *names), mask)
            for shift, factor in HASH_STEPS:
                bits = add("BitwiseXor", bits, add("Div", bits, whole(2**shift)))
                signed = (factor + 2**31) % 2**32 - 2**31  # keeps the product within 64 bits
                bits = add("BitwiseAnd", add("Mul", bits, whole(signed)), mask)
            return add("Div", bits, whole(2))
    return add(_OPERATORS[found.op], *names)
