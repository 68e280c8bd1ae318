"""Turns a reduction's guard into the bounds of its loops wherever it can, and else into masks.

    sum(u < 3 if 0 <= i + u - 1 < 32) ...     gives     for u in [max(0, 1 - i), min(3, 33 - i))

So padding costs nothing, and a neuron with edges runs through its own only. Where the points of a
tile differ in their bounds, the rounds that all of them have come first. The others are the fringe,
whose results count only for the points that have them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from neuropil.compiler.loops.addresses import Unroller, safe_values
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.legs import Level
from neuropil.compiler.loops.names import Names, Point, Range, Values
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir import indexing
from neuropil.ir.arithmetic import (
    either,
    logical_not,
    rewrite,
    substitute,
    where,
)
from neuropil.ir.expression import (
    FALSE,
    ORIGIN,
    TRUE,
    Expression,
    constant,
    loads_in,
    make_node,
    size,
)
from neuropil.ir.indexing import affine, all_of, conjuncts, greatest, least
from neuropil.ir.tensor import Kind, Size


def _alternatives(
    choice: Expression, holds: Expression = TRUE
) -> list[tuple[Expression, Expression]]:
    if choice.op != "where":
        return [] if choice is FALSE else [(holds, choice)]
    condition, first, second = choice.arguments
    otherwise = _alternatives(second, all_of([holds, logical_not(condition)]))
    return _alternatives(first, all_of([holds, condition])) + otherwise


class GuardedLoops:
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
        self.facts = [c for c, lists in placed.items() if lists is self.limits]
        """The conditions that hold in all rounds."""
        self.common = self.facts + [c for c, lists in placed.items() if lists is self.uneven]
        """Those that hold outside the fringe."""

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
        outer = self.outer_masks + self.entries[0]
        masks = [mask for mask in outer if any(r.kind is Kind.FLOAT for r in loads_in([mask]))]
        wanted = reduce(either, [self.unroller.at(point, all_of(masks))[0] for point in points])
        lane = self.names.lane
        return make_node("any", Kind.BOOL, (wanted,), (lane,)) if lane in wanted.axes else wanted
