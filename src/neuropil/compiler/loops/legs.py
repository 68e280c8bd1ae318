"""Keeps a long sum from drifting, by taking it in legs of a few hundred terms.

    for k < n: s += x[k]     gives     for each leg:
                                           for k in the leg: s += x[k]
                                           total, s = total + s, what that addition rounded off

So no accumulator grows much larger than its terms, and the error of a sum is that of one leg,
however long it is (Kahan's method, once for each leg). Legs depend on the sum alone, and not on
the threads or the caches.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, inf, prod
from typing import NamedTuple

from neuropil.compiler.loops.kernel import Kernel
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.arithmetic import add, is_finite, subtract, where
from neuropil.ir.expression import Expression, size
from neuropil.ir.indexing import ceiling_divide, plus
from neuropil.ir.tensor import Kind


class Level(NamedTuple):
    """One loop of a sum. It moves `axis` by `scale`, in so many `rounds` or else to its end."""

    axis: Expression
    scale: int = 1
    rounds: int | None = None

    @property
    def all_rounds(self) -> Expression:
        return plus(self.rounds or ceiling_divide(size(self.axis.extent), self.scale))


class Cut(NamedTuple):
    """A part of a sum: so many rounds of one level, and one round of each level outside it.

    If a run gives that level fewer rounds, a chunk makes them up from the next level out.
    """

    level: int
    rounds: int


def choose_leg(kernel: Kernel, levels: Sequence[Level]) -> Cut | None:
    """`None` for what is no sum, or is short enough to be one leg."""
    if not kernel.is_sum:
        return None
    moving = [read for read in kernel.operands if not read.axes.isdisjoint(kernel.summed)]
    is_product = sum(read.kind is Kind.FLOAT for read in moving) > 1
    most = THRESHOLDS.product_leg_terms if is_product else THRESHOLDS.leg_terms
    counts = [
        level.rounds
        or (inf if kernel.is_open(level.axis) else ceil(kernel.typical(level.axis) / level.scale))
        for level in levels
        if level.axis in kernel.summed
    ]
    if prod(counts) <= 2 * most:
        return None
    level = max(n for n in range(len(counts)) if prod(counts[n:]) > most)
    if levels[level].axis is kernel.event_axis and levels[level].rounds:
        return Cut(level - 1, 1)  # a word of flags is taken whole
    rounds = most // int(prod(counts[level + 1 :]))
    if counts[level] < inf:  # legs of equal length
        rounds = ceil(counts[level] / ceil(counts[level] / rounds))
    return Cut(level, rounds)


def after_leg(total: Expression, leg: Expression) -> tuple[Expression, Expression]:
    """The total with the leg added, and the rest with which the next leg starts."""
    following = add(total, leg)
    return following, where(is_finite(following), subtract(leg, subtract(following, total)))
