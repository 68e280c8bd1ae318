"""The loops of one tile's reduction, and the accumulators that they carry.

sum(k) w[k] * x[k]     gives     for k in its bounds: v = first 0.0, then fused(w[k], x[k], v)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from math import inf

from neuropil.compiler.loops.addresses import safe_values
from neuropil.compiler.loops.guards import GuardedLoops
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.legs import Level, choose_leg
from neuropil.compiler.loops.names import Names, Point, Range, Values
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.errors import CompilerError
from neuropil.ir import indexing
from neuropil.ir.arithmetic import (
    add,
    apply,
    beats,
    substitute,
    where,
)
from neuropil.ir.equations import FLAGS_AT_ONCE
from neuropil.ir.expression import (
    ORIGIN,
    ZERO,
    Expression,
    constant,
    make_node,
    new_axis,
    size,
    walk,
)
from neuropil.ir.indexing import all_of, greatest, least, plus
from neuropil.ir.loops import Read, Statement
from neuropil.ir.tensor import Kind, Tensor

Body = Callable[[Point, bool, Values], tuple[list[Statement], Values]]
"""From where the summed axes are, whether that is in the fringe, and the carried values, to
statements and the next values."""
Ahead = Callable[[Point, Range], list[Statement]]
"""From where the summed axes are and the innermost loop's bounds, to what goes before that loop."""


def with_term(so_far: Expression, term: Expression) -> Expression:
    """A sum after one more term, in one instruction where there is one."""
    if term.op == "negate":
        return apply("subtract", so_far, term.arguments[0])
    return apply("fused", *term.arguments, so_far) if term.op == "multiply" else add(so_far, term)


def _word(read: Expression, bounds: Range) -> Expression:
    """The flags from that one on, but for those beyond the end of their loop."""
    if bounds.start is not ORIGIN:
        raise CompilerError("a loop over flags must start at the first")
    return make_node("word", Kind.INT, (*read.arguments, bounds.stop), read.value)


_FLAGS = new_axis("flags", 2)
"""Among the positions of the loops, this stands for the read of flags that they go through."""


class Reduction(GuardedLoops):
    def __init__(
        self,
        kernel: Kernel,
        levels: Sequence[Level],
        names: Names,
        tile: Mapping[Expression, int] | None = None,
    ) -> None:
        super().__init__(kernel, levels, names, tile)
        self.leg, self.reductions = choose_leg(kernel, levels), kernel.equation.reductions
        terms = [reduction.arguments[1] for reduction in self.reductions]
        self.fringe_terms = self.terms = safe_values(kernel, terms, self.facts)
        if kernel.is_sum and self.common != self.facts:
            self.terms = safe_values(kernel, terms, self.common)

    def _first_unrolled(self, chunked_levels: int, nodes: int) -> int:
        """Inner loops are unrolled while they are short and plain, and the body stays small."""
        for depth in reversed(range(chunked_levels, len(self.counters))):
            rounds = self.counts[depth].high
            is_guarded = self.limits[depth] or self.uneven[depth] or self.entries[depth]
            is_long = rounds > THRESHOLDS.unrolled_rounds or depth == self.word_depth + 1
            if is_guarded or is_long or nodes * rounds > THRESHOLDS.unrolled_nodes:
                return depth + 1
            nodes *= int(rounds)
        return chunked_levels

    def loops(
        self,
        points: list[Point],
        chunk: Sequence[Range],
        initial: Values,
        body: Body,
        nodes: int,
        ahead: Ahead | None = None,
    ) -> tuple[list[Statement], Values]:
        """`chunk` narrows the outermost loops to a part of one leg. `nodes` is the body's size."""
        leg, is_vector = None if chunk else self.leg, self.kernel.equation.lane is not None
        first_unrolled = self._first_unrolled(leg.level + 1 if leg else len(chunk), nodes)

        def round_of(
            depth: int, fixed: Point, is_fringe: bool, at: Expression, values: Values
        ) -> tuple[list[Statement], Values]:
            """A mask waits until the loops inside have ended, and so costs them nothing."""
            if at is not self.counters[depth]:
                fixed = {**fixed, self.counters[depth]: at}
            statements, following = nest(depth + 1, fixed, is_fringe, values)
            masks = self.masks[depth] + self.uneven[depth] * is_fringe
            return statements, masked(masks, fixed, following, values)

        def masked(conditions: Values, fixed: Point, new: Values, old: Values) -> Values:
            if not conditions:
                return new
            masks = [self.unroller.at(point | fixed, all_of(conditions))[0] for point in points]
            each = [mask for mask in masks for _ in self.neutral()]  # and again for legs
            return list(map(where, cycle(each), new, old))

        def position_of(fixed: Point) -> Point:
            return fixed | {axis: substitute(at, fixed) for axis, at in self.position.items()}

        def nest(
            depth: int, fixed: Point, is_fringe: bool, values: Values
        ) -> tuple[list[Statement], Values]:
            if depth == len(self.counters):
                return body(position_of(fixed), is_fringe, values)
            counter = self.counters[depth]
            if depth >= first_unrolled:
                statements: list[Statement] = []
                for number in range(self.counts[depth].value):
                    more, values = round_of(depth, fixed, is_fringe, constant(number), values)
                    statements += more
                return statements, values
            if depth == self.word_depth and self.run and self.run not in fixed:
                # A loop of one round or none, so that nothing is worked out for a quiet run.
                (is_marked,) = self.unroller.at(points[0] | fixed, all_of(self.entries[depth]))
                once = Range(self.run, plus(self.run, where(is_marked, constant(1), ORIGIN)))
                own = self.names.counter("marked", size(self.run.extent))
                inner = partial(nest, depth, fixed | {self.run: own}, is_fringe)
                return self.names.loop(own, once, values, inner, is_vector)
            if depth == self.word_depth and _FLAGS not in fixed:
                statements = []
                for number in range(len(self.flags)):
                    more, values = nest(
                        depth, fixed | {_FLAGS: constant(number)}, is_fringe, values
                    )
                    statements += more
                return statements, values
            bounds, common = self._bounds(depth, points, fixed)
            if depth in (self.word_depth, self.word_depth + 1):
                holds, read = self.flags[fixed[_FLAGS].value]
                holds, read = self.unroller.at(
                    points[0] | fixed | {self.counters[self.word_depth + 1]: ORIGIN}, holds, read
                )
                if depth > self.word_depth:
                    word = _word(read, bounds)
                    each = partial(round_of, depth, fixed, is_fringe)
                    statements, values = self.names.each_bit(word, values, each, is_vector)
                    if ahead and counter is self.counters[-1]:
                        statements = ahead(position_of(fixed), bounds) + statements
                    return statements, values
                bounds = Range(bounds.start, where(holds, bounds.stop, ORIGIN))
                if self.run:
                    word = _word(read, Range(ORIGIN, constant(FLAGS_AT_ONCE)))
                    search, found = self.names.nonzero_words(counter, bounds, word)
                    each = partial(round_of, depth, fixed, is_fringe)
                    statements, values = self.names.each_bit(found, values, each, is_vector)
                    return search + statements, values

            def run(
                bounds: Range, at: Expression, is_fringe: bool, values: Values
            ) -> tuple[list[Statement], Values]:
                inner = partial(round_of, depth, fixed, is_fringe, at)
                return self.names.loop(counter, bounds, values, inner, is_vector)

            def loop(bounds: Range, values: Values) -> tuple[list[Statement], Values]:
                # A maximum keeps its order, which decides a tie.
                if not self.uneven[depth] or is_fringe or not self.kernel.is_sum:
                    return run(bounds, counter, is_fringe or bool(self.uneven[depth]), values)
                start, stop = bounds.within(common)
                count = greatest(indexing.minus(stop, start), 0)
                first, values = run(Range(start, stop), counter, False, values)
                at = plus(counter, where(indexing.below(counter, start), ORIGIN, count))
                at = least(at, plus(self.counts[depth], -1))  # shows which points stay inside
                rest = Range(bounds.start, indexing.minus(bounds.stop, count))
                second, values = run(rest, at, True, values)
                return first + second, values

            if leg and depth == leg.level:
                return self.names.legs(bounds, leg.rounds, values, loop, is_vector)
            bounds = bounds.within(chunk[depth]) if depth < len(chunk) else bounds
            statements, values = loop(bounds, values)
            if ahead and counter is self.counters[-1]:
                statements = ahead(position_of(fixed), bounds) + statements
            return statements, values

        loops, results = nest(0, {}, False, [ZERO] * len(initial) * bool(leg) + initial)
        if leg:
            results = list(map(add, results, results[len(initial) :]))
        return loops, masked(self.outer_masks, {}, results, initial)

    def read(self, tensor: Tensor, address: Expression) -> Read:
        """Of a partial result that waits in memory."""
        is_vector = self.kernel.equation.lane is not None
        return Read(self.names.variable(tensor.kind, is_vector), tensor, address)

    def neutral(self) -> Values:
        """One point's accumulators: its sums, or a maximum and perhaps where it is."""
        if self.kernel.is_sum:
            return [ZERO] * len(self.reductions)
        has_place = any(reduction.op == "argmax" for reduction in self.reductions)
        return [constant(-inf), ORIGIN] if has_place else [constant(-inf)]

    def by_point(self, accumulators: Values) -> list[Values]:
        width = len(self.neutral())
        return [accumulators[n : n + width] for n in range(0, len(accumulators), width)]

    def accumulate(
        self, points: list[Point], initial: Values, chunk: Sequence[Range] = ()
    ) -> tuple[list[Statement], Values]:
        places = [r.arguments[2] for r in self.reductions if r.op == "argmax"]
        count = len(self.terms) if self.kernel.is_sum else 1

        def body(
            position: Point, is_fringe: bool, values: Values
        ) -> tuple[list[Statement], Values]:
            terms, following = (self.fringe_terms if is_fringe else self.terms)[:count], []
            for point, old in zip(points, self.by_point(values), strict=True):
                new = self.unroller.at(point | position, *terms, *places)
                following += self._combine(new, old)
            return [], following

        nodes = len(walk(self.terms[:count], lambda node: node.op != "load"))
        return self.loops(points, chunk, initial, body, len(points) * nodes)

    def _combine(self, new: Values, old: Values) -> Values:
        if self.kernel.is_sum:
            return list(map(with_term, old, new))
        if old[0] is constant(-inf):  # the first of an unrolled window
            return new
        is_better = beats(new[0], old[0])
        return [where(is_better, taken, kept) for taken, kept in zip(new, old, strict=True)]

    def results(self, accumulators: Values) -> list[Values]:
        """What the equation's reductions come to at each point of a tile."""
        if not self.kernel.is_sum:
            points = self.by_point(accumulators)
            return [[own[each.op == "argmax"] for each in self.reductions] for own in points]
        is_along_lanes = self.kernel.equation.lane in self.kernel.summed
        return self.by_point(self._over_lanes(accumulators) if is_along_lanes else accumulators)

    def _over_lanes(self, sums: Values) -> Values:
        """Vectors that are added up together share their shuffles."""
        lane, lanes = self.names.lane, self.kernel.machine.lanes
        # Where the terms have folded to a scalar, that stands for every lane.
        totals = {each: apply("multiply", each, lanes) for each in sums if lane not in each.axes}
        vectors = [each for each in sums if lane in each.axes]
        for first in range(0, len(vectors), lanes):
            joint = make_node("lane_sums", Kind.FLOAT, tuple(vectors[first : first + lanes]))
            for number, vector in enumerate(joint.arguments):
                totals[vector] = make_node("one_lane", Kind.FLOAT, (joint,), (lane, number))
        return [totals[each] for each in sums]
