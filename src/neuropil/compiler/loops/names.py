"""The variables of a kernel's loops, and the ranges that those run over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from neuropil.compiler.loops.legs import after_leg
from neuropil.ir import indexing
from neuropil.ir.equations import FLAGS_AT_ONCE
from neuropil.ir.expression import ORIGIN, Expression, constant, make_node, new_axis
from neuropil.ir.indexing import divided, greatest, least, plus, times_size
from neuropil.ir.loops import Carried, Loop, Statement
from neuropil.ir.tensor import Kind, Size

Point = dict[Expression, Expression]
Values = list[Expression]


class Range(NamedTuple):
    start: Expression
    stop: Expression

    def within(self, other: Range) -> Range:
        return Range(greatest(self.start, other.start), least(self.stop, other.stop))

    def part(self, number: Expression, length: Expression) -> Range:
        """One of the ranges of this length that cover it. The last may be shorter."""
        start = plus(self.start, times_size(number, length))
        stop = plus(start, length)
        return Range(start, stop if length is constant(1) else least(stop, self.stop))

    def parts(self, length: Expression) -> Expression:
        return divided(plus(indexing.minus(self.stop, self.start), length, -1), length)[0]


Round = Callable[[Values], tuple[list[Statement], Values]]
"""From the carried values, to the statements of one round of a loop and the next values."""
Leg = Callable[[Range, Values], tuple[list[Statement], Values]]
"""The same for several rounds."""


class Names:
    """Makes variables that no other in the kernel equals."""

    def __init__(self, lanes: int) -> None:
        self.lane = new_axis("lane", lanes)
        self._count = 0

    def counter(self, stem: str, count: Expression) -> Expression:
        self._count += 1
        extent = count.value if count.op == "constant" else Size("rounds")
        return new_axis(f"{stem}_{self._count}", extent)

    def variable(self, kind: Kind, is_vector: bool) -> Expression:
        self._count += 1
        return make_node("variable", kind, (self.lane,) * is_vector, (f"v{self._count}", kind))

    def loop(
        self, counter: Expression, bounds: Range, initial: Values, body: Round, is_vector: bool
    ) -> tuple[list[Statement], Values]:
        """A loop that carries values, and what they come to."""
        variables = [self.variable(value.kind, is_vector) for value in initial]
        results = [self.variable(value.kind, is_vector) for value in initial]
        statements, following = body(variables)
        carried = list(map(Carried, variables, initial, following, results))
        return [Loop(counter, *bounds, statements, carried)], results

    def each_bit(
        self,
        word: Expression,
        initial: Values,
        body: Callable[[Expression, Values], tuple[list[Statement], Values]],
        is_vector: bool,
    ) -> tuple[list[Statement], Values]:
        """A loop over the bits that are set, lowest first. `body` gets the place of each."""
        count = make_node("count_bits", Kind.INT, (word,), None, (0, FLAGS_AT_ONCE))
        left, at_last = self.variable(Kind.INT, False), self.variable(Kind.INT, False)
        place = make_node("lowest_bit", Kind.INT, (left,), None, (0, FLAGS_AT_ONCE - 1))
        counter, bounds = self.counter("event", count), Range(ORIGIN, count)
        (loop,), results = self.loop(counter, bounds, initial, partial(body, place), is_vector)
        assert isinstance(loop, Loop)
        bits = Carried(left, word, make_node("without_lowest_bit", Kind.INT, (left,)), at_last)
        return [replace(loop, carried=[*loop.carried, bits])], results

    def nonzero_words(
        self, counter: Expression, bounds: Range, word: Expression
    ) -> tuple[list[Statement], Expression]:
        """A bit for each round. This loop has no branch that the processor could not foresee."""

        def note(values: Values) -> tuple[list[Statement], Values]:
            return [], [make_node("with_bit", Kind.INT, (*values, counter, word))]

        statements, (found,) = self.loop(counter, bounds, [ORIGIN], note, False)
        return statements, found

    def legs(
        self, bounds: Range, rounds: int, sums: Values, body: Leg, is_vector: bool
    ) -> tuple[list[Statement], Values]:
        """A loop over legs. It carries the totals, and then the sums that `body` adds to."""
        count = bounds.parts(constant(rounds))
        counter, half = self.counter("leg", count), len(sums) // 2

        def leg(values: Values) -> tuple[list[Statement], Values]:
            statements, legs = body(bounds.part(counter, constant(rounds)), values[half:])
            totals, rests = zip(*map(after_leg, values[:half], legs), strict=True)
            return statements, [*totals, *rests]

        return self.loop(counter, Range(ORIGIN, count), sums, leg, is_vector)
