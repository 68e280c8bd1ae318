"""Lets the one reader of spread sums clear them, which saves a pass through memory at each step.

scan: clear s; s[sink[e]] += w[e]         gives     scan: s[sink[e]] += w[e], cleared at first
      v[n] = f(v[n], s[n])                                v[n] = f(v[n], s[n]); s[n] = 0
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from neuropil.ir.equations import Equation, Mode, Store
from neuropil.ir.expression import ZERO, load
from neuropil.ir.plan import Plan
from neuropil.ir.program import Scan
from neuropil.ir.tensor import Tensor


def clear_while_reading(plan: Plan) -> Plan:
    equations = plan.program.equations
    spread = {e.writes[0] for e in equations if e.stores[0].mode is Mode.SPREAD}
    reads = Counter(read.value for e in equations for read in e.loads if read.value in spread)
    cleared = {
        sums: reader
        for scan in plan.program.stages
        if isinstance(scan, Scan) and not scan.backward
        for reader in scan.body
        for sums in spread.intersection(reader.reads, scan.writes)
        if reads[sums] == 1 and plan.layouts[sums].ring == 1 and _reads_once(plan, reader, sums)
    }

    def changed(equation: Equation) -> list[Equation]:
        stores = [
            replace(store, mode=Mode.ADD) if store.tensor in cleared else store
            for store in equation.stores
        ]
        own = [sums for sums in equation.reads if cleared.get(sums) is equation]
        stores += [Store(sums, equation.axes, ZERO, Mode.CLEAR) for sums in own]
        return [replace(equation, stores=tuple(stores))]

    return plan.with_each(changed) if cleared else plan


def _reads_once(plan: Plan, reader: Equation, sums: Tensor) -> bool:
    """Each element, at a point of its own and in whole vectors."""
    if reader.reductions or reader.scatters or plan.transposed_axes(reader):
        return False
    is_alike = sums.shape == tuple(axis.extent for axis in reader.axes)
    return is_alike and reader.lane is reader.axes[-1] and load(sums, reader.axes) in reader.loads
