"""The element-wise work and the stores that follow a kernel's reduction, if it has one.

y[f] = tanh(sum(k) ... + b[f])     at f = 3, where the sum came to v, is     y[3] = tanh(v + b[3])
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from neuropil.compiler.loops.addresses import Unroller, safe_values
from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.loops.names import Names, Point, Values
from neuropil.ir.arithmetic import rewrite, substitute
from neuropil.ir.equations import Mode, Store
from neuropil.ir.expression import ORIGIN, TRUE, Expression, constant, make_node, size
from neuropil.ir.indexing import all_of, below, plus
from neuropil.ir.loops import Item, Prefetch, Statement, Write
from neuropil.ir.tensor import Kind

Stored = dict[Store, Expression]


class Tail:
    def __init__(self, kernel: Kernel, names: Names) -> None:
        self.kernel, self.names, self.stores = kernel, names, kernel.equation.stores
        self._unroller = Unroller(kernel)
        # A stand-in keeps each reduction out of the rewriting of the tail.
        self._stand_ins = {r: names.variable(r.kind, False) for r in kernel.equation.reductions}
        values = rewrite([store.value for store in self.stores], None, self._stand_ins)
        self._values = safe_values(kernel, values)

    def values(self, point: Point, results: Values) -> Stored:
        """What is stored at a point, given what the reductions came to there."""
        point = point | dict(zip(self._stand_ins.values(), results, strict=True))
        return dict(zip(self.stores, self._unroller.at(point, *self._values), strict=True))

    def item(self, store: Store, point: Point, value: Expression) -> Item:
        return Item(store.tensor, self._unroller.at(point, store.element)[0].arguments[0], value)

    def items(self, point: Point, values: Stored, but: Collection[Store] = ()) -> list[Item]:
        assigned = [s for s in self.stores if s.mode in (Mode.ASSIGN, Mode.CLEAR) and s not in but]
        return [self.item(store, point, values[store]) for store in assigned]

    def flags(self, values: Stored, counts: Callable[[Expression], Expression]) -> list[Write]:
        """`counts` narrows a flag's condition to real points, since padding holds anything."""
        flags = [store for store in self.stores if store.mode is Mode.FLAG]
        return [Write([Item(s.tensor, s.index[0], constant(1))], counts(values[s])) for s in flags]


class VectorTail(Tail):
    """For a tile of vectors, which is transposed for an output with another axis in its lanes."""

    def store_tile(self, points: list[Point], results: list[Values]) -> list[Statement]:
        turned = list(filter(self._is_turned, self.stores))
        values = list(map(self.values, points, results))
        statements: list[Statement] = []
        for point, stored in zip(points, values, strict=True):
            statements += [*self._next_step(point), *self._store_point(point, stored, turned)]
        for store in turned:
            statements += self._store_turned(store, points[0], [stored[store] for stored in values])
        return statements

    def _next_step(self, point: Point) -> list[Prefetch]:
        kernel = self.kernel
        if kernel.step is None or not kernel.short_runs:
            return []
        ahead = point | {kernel.step: plus(kernel.step, -1 if kernel.backward else 1)}
        reads, first = self._unroller.at(ahead, *kernel.short_runs), {self.names.lane: ORIGIN}
        return [Prefetch(read.value, substitute(read.arguments[0], first)) for read in reads]

    def _is_turned(self, store: Store) -> bool:
        across, layout = self.kernel.transposed, self.kernel.plan.layouts[store.tensor]
        is_assigned = store.mode is Mode.ASSIGN
        return is_assigned and across is not None and store.index[layout.lane or 0] is across

    def _store_point(self, point: Point, values: Stored, turned: list[Store]) -> list[Write]:
        kernel, lane = self.kernel, self.names.lane
        padded = [axis for axis in kernel.free if axis is kernel.equation.lane]

        def in_a_real_lane(condition: Expression) -> Expression:
            real = all_of([condition, *[below(point[axis], size(axis.extent)) for axis in padded]])
            return make_node("any", Kind.BOOL, (real,), (lane,)) if lane in real.axes else real

        writes = [Write(self.items(point, values, but=turned)), *self.flags(values, in_a_real_lane)]
        for store in (store for store in self.stores if store.mode is Mode.MARK):
            (step,), holds = self._unroller.at(point, store.index[1]), values[store]
            holds = make_node("any", Kind.BOOL, (holds,), (lane,)) if lane in holds.axes else holds
            writes.append(Write([self.item(store, point, step)], holds))
        return writes

    def _store_turned(self, store: Store, corner: Point, vectors: Values) -> list[Write]:
        along, across = self.kernel.equation.lane, self.kernel.transposed
        assert along is not None and across is not None
        lane, lanes = self.names.lane, self.kernel.machine.lanes
        # A tile that the axis leaves short repeats its last vector in the padding.
        vectors = vectors + [vectors[-1]] * (lanes - len(vectors))
        is_padded = self.kernel.plan.layouts[store.tensor].blocks[store.index.index(along)] > 1
        writes = []
        for number in range(lanes):
            position = substitute(corner[along], {lane: constant(number)})
            point = {**corner, along: position, across: plus(corner[across], lane)}
            column = make_node("column", store.value.kind, (*vectors, lane), number)
            is_real = TRUE if is_padded else below(position, size(along.extent))
            writes.append(Write([self.item(store, point, column)], is_real))
        return writes
