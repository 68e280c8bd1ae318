"""Counts events, so that the plain sum can take over where there are many.

    y = sum(k) w[k] * x[k]     gives     y:at events = sum(k if x:events[k] and not busy) ...
                                         y = y:at events + sum(k if busy) w[k] * x[k]

A kernel whose guard fails for a whole tile skips its loops, so the unused sum costs almost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from neuropil.compiler.events.flags import Editor, each_branch
from neuropil.ir.arithmetic import add, is_zero, less, multiply, substitute, to_float, total, where
from neuropil.ir.equations import Equation, define
from neuropil.ir.expression import FALSE, ONE, ORIGIN, ZERO, Expression, axes_of, load, size
from neuropil.ir.indexing import all_of
from neuropil.ir.tensor import Size, Tensor


def like(equation: Equation, name: str, value: Expression) -> Equation:
    (store,) = equation.stores
    tensor = replace(store.tensor, name=f"{store.tensor.name}:{name}")
    return replace(equation, stores=(replace(store, tensor=tensor, value=value),))


def with_plain_sum(equation: Equation, calm: Expression, where_busy: Expression) -> list[Equation]:
    """`calm` reads the sum over the events, which is zero where it is busy."""
    (store,) = equation.stores
    if where_busy is FALSE:
        return [define(store.tensor, equation.axes, calm)]
    guard, term = store.value.arguments
    busy = like(equation, "busy", total(store.value.value, term, all_of([guard, where_busy])))
    return [busy, define(store.tensor, equation.axes, add(calm, busy.stores[0].element))]


def is_busy(
    editor: Editor, choice: Expression, axes: Sequence[Expression], share: float
) -> Expression:
    """Whether more than this share is not zero, at each point of `axes` or else in the batch."""
    main = editor.sources.main_read(choice)
    counts = _counts(editor, main.value)
    limit = share * prod(n for n in main.value.shape if isinstance(n, int))
    if not axes:
        whole, all_axes = Tensor(f"{main.value.name}:activity", ()), axes_of(counts.shape)
        editor.before.append(define(whole, (), total(all_axes, load(counts, all_axes))))
        return less(multiply(limit, *[to_float(size(n)) for n in counts.shape]), load(whole))

    def count(read: Expression) -> Expression:
        return load(counts, read.arguments[: len(counts.shape)]) if read is main else ZERO

    activity = each_branch(choice, count, ZERO)
    return less(limit, substitute(activity, dict.fromkeys(activity.axes - {*axes}, ORIGIN)))


def busy_part(editor: Editor, choice: Expression, share: float) -> Expression:
    """The same read, but zero at each step of the source that is not busy."""
    main = editor.sources.main_read(choice)
    source, axes = main.value, axes_of(main.value.shape)
    element = load(source, axes)
    value = where(is_busy(editor, element, axes, share), element)
    part = editor.derived("busy part", source, axes, value)
    return each_branch(
        choice, lambda read: load(part, read.arguments) if read is main else ZERO, ZERO
    )


def _counts(editor: Editor, source: Tensor) -> Tensor:
    axes = axes_of(source.shape)
    example = tuple(axis for axis in axes if isinstance(axis.extent, Size))
    value = total(axes[len(example) :], where(is_zero(load(source, axes)), ZERO, ONE))
    return editor.derived("activity", source, example, value)
