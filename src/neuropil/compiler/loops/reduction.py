"""The loops of one tile's reduction. Its guard becomes their bounds wherever it can.

    sum(u < 3 if 0 <= i + u - 1 < 32) ...     gives     for u in [max(0, 1 - i), min(3, 33 - i))

So padding costs nothing, and a neuron with edges runs through its own only. Where the points of a
tile differ in their bounds, the rounds that all of them have come first. The others are the fringe,
whose results count only for the points that have them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import cycle
from math import inf

from neuropil.compiler.loops.addresses import Unroller, safe_values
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
    either,
    logical_not,
    rewrite,
    substitute,
    where,
)
from neuropil.ir.equations import FLAGS_AT_ONCE
from neuropil.ir.expression import (
    FALSE,
    ORIGIN,
    TRUE,
    ZERO,
    Expression,
    constant,
    loads_in,
    make_node,
    new_axis,
    size,
    walk,
)
from neuropil.ir.indexing import affine, all_of, conjuncts, greatest, least, plus
from neuropil.ir.loops import Read, Statement
from neuropil.ir.tensor import Kind, Size, Tensor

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


def _alternatives(
    choice: Expression, holds: Expression = TRUE
) -> list[tuple[Expression, Expression]]:
    if choice.op != "where":
        return [] if choice is FALSE else [(holds, choice)]
    condition, first, second = choice.arguments
    otherwise = _alternatives(second, all_of([holds, logical_not(condition)]))
    return _alternatives(first, all_of([holds, condition])) + otherwise


def _word(read: Expression, bounds: Range) -> Expression:
    """The flags from that one on, but for those beyond the end of their loop."""
    if bounds.start is not ORIGIN:
        raise CompilerError("a loop over flags must start at the first")
    return make_node("word", Kind.INT, (*read.arguments, bounds.stop), read.value)


_FLAGS = new_axis("flags", 2)
"""Among the positions of the loops, this stands for the read of flags that they go through."""


class Reduction:
    def __init__(
        self,
        kernel: Kernel,
        levels: Sequence[Level],
        names: Names,
        tile: Mapping[Expression, int] | None = None,
    ) -> None:
        self.kernel, self.names, self.unroller = kernel, names, Unroller(kernel)
        lane = kernel.equation.lane
        self.across = {names.lane, lane, *[axis for axis, n in (tile or {}).items() if n > 1]}
        """The axes along which the points of a tile differ."""
        self.position: Point = {a: names.lane if a is lane else ORIGIN for a in kernel.summed}
        self.position |= {axis: ORIGIN for axis, *_ in levels if axis not in kernel.summed}
        self.counts = [level.all_rounds for level in levels]
        self.leg = choose_leg(kernel, levels)
        self.counters: Values = []
        for (axis, scale, _), count in zip(levels, self.counts, strict=True):
            self.counters.append(names.counter(axis.value.name, count))
            self.position[axis] = affine([(self.position[axis], 1), (self.counters[-1], scale)])
        along = [n for n, level in enumerate(levels) if level.axis is kernel.event_axis]
        self.word_depth = along[-2] if along else len(levels)
        """Of the loop over words of flags. The next one is over their bits."""
        self.run = self.counters[along[0]] if len(along) > 2 else None
        """Counts the runs of words, if there are many. A run may have a mark."""
        # Each condition is in one of these lists, at the innermost loop that it depends on.
        self.limits: list[Values] = [[] for _ in levels]
        self.uneven: list[Values] = [[] for _ in levels]
        """Limits that differ among the points."""
        self.entries: list[Values] = [[] for _ in levels]
        """Of the next loop inside: whether it is entered."""
        self.masks: list[Values] = [[] for _ in levels]
        self.outer_masks: Values = []
        """Those that depend on no loop."""
        for summed, position in self.position.items():
            if position not in self.counters or summed is kernel.event_axis:  # in whole blocks
                self._place(indexing.below(position, size(summed.extent)))
                if summed is kernel.event_axis and self.run:  # nor is a word beyond read
                    first = substitute(position, {self.counters[along[-1]]: ORIGIN})
                    self._place(indexing.below(first, size(summed.extent)))
        placed = {
            condition: self._place(substitute(safe_values(kernel, [condition])[0], self.position))
            for condition in conjuncts(kernel.guard)
            if condition is not kernel.equation.flags
        }
        self.flags: list[tuple[Expression, Expression]] = []
        """The reads of flags that a delay chooses among, each after the condition of that."""
        if flags := kernel.equation.flags:
            self.flags = _alternatives(substitute(safe_values(kernel, [flags])[0], self.position))
        self.reductions = kernel.equation.reductions
        terms = [reduction.arguments[1] for reduction in self.reductions]
        self.facts = facts = [c for c, lists in placed.items() if lists is self.limits]
        """The conditions that hold in all rounds."""
        common = facts + [c for c, lists in placed.items() if lists is self.uneven]
        self.fringe_terms = self.terms = safe_values(kernel, terms, facts)
        if kernel.is_sum and common != facts:
            self.terms = safe_values(kernel, terms, common)

    def _place(self, condition: Expression) -> list[Values] | None:
        """Puts a condition where it belongs, and gives those lists."""
        if condition is TRUE:
            return None
        if condition.op == "not" and (opposite := condition.arguments[0]).op == "nonnegative":
            condition = indexing.below(opposite.arguments[0], 0)
        depth = max((n for n, c in enumerate(self.counters) if c in condition.axes), default=-1)
        is_even = condition.axes.isdisjoint(self.across)
        is_range = depth >= 0 and indexing.range_limit(condition, self.counters[depth])
        if is_range and depth == self.word_depth + 1 and (is_range[0] != 0 or not is_even):
            is_range = None  # a word can only be cut short, and alike for all points
        if is_even and not is_range and depth + 1 < len(self.counters):
            lists, depth = self.entries, depth + 1
        elif is_range and is_even:
            lists = self.limits
        elif is_range and self._ends_are_in_outer_lanes(condition) and not self._is_brief():
            lists = self.uneven
        elif depth < 0:
            lists = [self.outer_masks]
        else:
            lists = self.masks
        lists[depth].append(condition)
        return lists

    def _is_brief(self) -> bool:
        """A sum over a few vectors of rows masks them all, which costs less than two loops."""
        lane, plan = self.kernel.equation.lane, self.kernel.plan
        if self.kernel.summed != (lane,) or lane is None or lane.extent is not Size.ROWS:
            return False
        return plan.vectors_along(Size.ROWS) <= THRESHOLDS.counted_vectors

    def _ends_are_in_outer_lanes(self, condition: Expression) -> bool:
        lanes = {self.names.lane, self.kernel.equation.lane}
        atoms = indexing.terms_of(condition.arguments[0])[0]
        return all(atom in lanes or atom.axes.isdisjoint(lanes) for atom in atoms)

    def _range(self, depth: int, conditions: Values) -> Range:
        counter, start, stop = self.counters[depth], ORIGIN, self.counts[depth]
        for condition in conditions:
            limit = indexing.range_limit(condition, counter)
            assert limit is not None
            start = greatest(start, limit[0])
            # An end that the condition leaves open comes as the extent, which no run gives.
            if limit[1] is not size(counter.extent):
                stop = least(stop, limit[1])
        return Range(start, stop)

    def _bounds(self, depth: int, points: list[Point], fixed: Point) -> tuple[Range, Range]:
        """The rounds that any of the points has, and those that all of them have."""
        start, stop = self._range(depth, self.limits[depth])
        stop = where(all_of(self.entries[depth]), stop, ORIGIN)
        even = Range(*self.unroller.at(points[0] | fixed, start, stop))
        if not depth:
            even = Range(even.start, where(self.is_wanted(points), even.stop, ORIGIN))
        if not self.uneven[depth]:
            return even, even
        lane, own = self.names.lane, self._range(depth, self.uneven[depth])
        ranges = dict.fromkeys(tuple(self.unroller.at(point | fixed, *own)) for point in points)
        outer = [{lane: constant(number)} for number in (0, int(lane.high))]
        ends = [rewrite(each, None, at) for each in ranges for at in outer]
        starts, stops = (list(dict.fromkeys(side)) for side in zip(*ends, strict=True))
        widest = Range(reduce(least, starts), reduce(greatest, stops))
        return even.within(widest), Range(reduce(greatest, starts), reduce(least, stops))

    @property
    def has_terms(self) -> Expression:
        """The part of the guard that is the same for all results and all terms."""
        conditions = self.unroller.at({}, *[c for c in self.entries[0] if not c.axes])
        return all_of(conditions)

    def is_wanted(self, points: list[Point]) -> Expression:
        """Whether any point passes the masks that the run's own values decide."""
        masks = [
            m
            for m in self.outer_masks + self.entries[0]
            if any(r.kind is Kind.FLOAT for r in loads_in([m]))
        ]
        wanted = reduce(either, [self.unroller.at(point, all_of(masks))[0] for point in points])
        lane = self.names.lane
        return make_node("any", Kind.BOOL, (wanted,), (lane,)) if lane in wanted.axes else wanted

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
