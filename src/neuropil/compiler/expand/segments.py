"""Groups of uneven size as a loop: the form of edges, and of every transposed table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from neuropil.ir.expression import TRUE, Expression, load, new_axis
from neuropil.ir.indexing import affine, all_of, below, plus
from neuropil.ir.tensor import Array, table


@dataclass(frozen=True)
class Segments:
    """Entries sorted by group. A group's own are `entry` for each `member` where `guard` holds."""

    member: Expression
    entry: Expression
    guard: Expression
    count: Expression
    order: Array | None
    """Where each sorted entry stood before; `None` if it has not moved."""

    def sort(self, values: Array) -> Array:
        return values if self.order is None else values[self.order]

    def look_up(self, name: str, values: Array) -> Expression:
        """The current entry's element of `values`, which are in the order before sorting."""
        values = self.sort(values)
        if not len(values):
            values = np.zeros(1, np.int32)
        counts_up = values[-1] == len(values) - 1 and values[0] == 0
        if counts_up and np.all(values[1:] > values[:-1]):
            return self.entry
        return load(table(name, values), [self.entry])


def segment(groups: Array, group_count: int, group: Expression) -> Segments:
    """Sorts entries by their `groups`, for a loop over the members of `group`."""
    order = None
    if np.any(groups[1:] < groups[:-1]):
        # One sort of packed keys is several times faster than a stable argsort.
        keys = groups.astype(np.int64)
        keys <<= 32
        keys |= np.arange(len(groups), dtype=np.int32)
        keys.sort()
        order = keys.astype(np.int32)
    counts = np.bincount(groups, minlength=group_count)
    longest = int(counts.max())
    member = new_axis("member", max(longest, 1))
    if longest and counts.min() == longest:
        return Segments(member, affine([(group, longest), (member, 1)]), TRUE, plus(longest), order)
    start = load(table("starts", np.cumsum(counts) - counts), [group])
    count = load(table("counts", counts), [group])
    entry = plus(start, member)
    # The second part always holds. As a bound of the loop, it saves a test for each entry.
    guard = all_of([below(member, count), below(entry, max(len(groups), 1))])
    return Segments(member, entry, guard, count, order)
