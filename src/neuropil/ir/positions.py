"""The numbers that a span's start stands for."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Mapping
from typing import Any

from neuropil.ir.expression import Expression, walk
from neuropil.ir.tensor import Array, Tensor, table

START_OPS = frozenset({"constant", "axis", "affine", "floor_divide", "modulo", "load"})


def mapping_table(starts: Array) -> Tensor:
    # Expressions are ordered by the names of their tables, so different tables get different names.
    return table(f"mapping{zlib.crc32(starts.tobytes()):08x}", starts)


def evaluate(start: Expression, positions: Mapping[Expression, Any]) -> Any:
    """The value of a span's start, given a number or an array for each of its axes."""
    values = dict(positions)
    for part in walk([start]):
        arguments = [values[argument] for argument in part.arguments]
        match part.op:
            case "constant":
                values[part] = part.value
            case "affine":
                values[part] = sum(map(operator.mul, arguments, part.value[0]), part.value[1])
            case "floor_divide":
                values[part] = arguments[0] // part.value
            case "modulo":
                values[part] = arguments[0] % part.value
            case "load":
                values[part] = part.value.data[tuple(arguments)].astype("int64")
    return values[start]
