"""The instructions for each operation of loops. `INSTRUCTIONS`, at the end, has them by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from neuropil.backends.llvm.routines import ROUTINES, call_routine
from neuropil.backends.llvm.values import Builder, Value, literal
from neuropil.errors import CompilerError
from neuropil.ir.expression import Expression
from neuropil.ir.ops import HASH_STEPS
from neuropil.ir.tensor import Kind

Instruction = Callable[..., Value]
"""Of the builder, the node, and the values of its arguments."""

BOUND_BY_EMITTER = frozenset({"axis", "size", "variable", "read", "word"})
"""These get their values from a function's arguments, its loops and its memory."""

_FLOAT_BITS = {"float": ("i32", 23, 127), "double": ("i64", 52, 1023)}
"""The integer of the same width, the bits of the mantissa, and the exponent's bias."""


def operate(builder: Builder, node: Expression, operands: list[Value]) -> Value:
    if node.op not in INSTRUCTIONS:
        raise CompilerError(f"there is no instruction for {node.op!r}")
    if node.op not in ("affine", "where"):  # these keep scalars apart, so that they are hoisted
        lanes = max((operand.lanes for operand in operands), default=0)
        operands = [builder.spread(operand, lanes) for operand in operands]
    return INSTRUCTIONS[node.op](builder, node, *operands)


def _binary(name: str) -> Instruction:
    return lambda builder, _, *operands: reduce(partial(builder.binary, name), operands)


def _intrinsic(name: str) -> Instruction:
    return lambda builder, _, *operands: builder.call(name, *operands)


def affine_sum(builder: Builder, terms: list[tuple[Value, int]], offset: int) -> Value:
    """Outer loops' terms first, so that their partial sums are hoisted and shared."""
    terms = sorted(terms, key=lambda term: (term[0].lanes, term[0].depth))
    total: Value | None = None
    for value, factor in terms:
        lanes = value.lanes
        scaled = value if factor == 1 else builder.binary("mul", value, factor)
        total = builder.binary("add", builder.spread(total, lanes), scaled) if total else scaled
    if total is None:
        return literal(offset, "i64")
    return builder.binary("add", total, offset) if offset else total


def _affine(builder: Builder, node: Expression, *atoms: Value) -> Value:
    coefficients, offset = node.value
    return affine_sum(builder, list(zip(atoms, coefficients, strict=True)), offset)


def _where(builder: Builder, _: Expression, condition: Value, *options: Value) -> Value:
    lanes = max(value.lanes for value in (condition, *options))
    chosen, otherwise = (builder.spread(option, lanes) for option in options)
    if condition.lanes == lanes:
        return builder.select(condition, chosen, otherwise)
    # LLVM would branch on a scalar condition. As a vector of whole numbers it can be hoisted.
    whole = "i64" if chosen.element == "double" else "i32"
    mask = builder.spread(builder.cast("sext", condition, whole), chosen.lanes, narrow=False)
    if otherwise == literal(0, chosen.element, chosen.lanes):
        bits = builder.binary("and", builder.cast("bitcast", chosen, whole), mask)
        return builder.cast("bitcast", bits, chosen.element)
    return builder.select(builder.binary("icmp slt", mask, 0), chosen, otherwise)


def _equal(builder: Builder, node: Expression, left: Value, right: Value) -> Value:
    is_whole = node.arguments[0].kind is Kind.INT
    return builder.binary("icmp eq" if is_whole else "fcmp oeq", left, right)


def _clamp(builder: Builder, _: Expression, x: Value, last: Value) -> Value:
    return builder.call("smax", builder.call("smin", x, last), literal(0, x.element, x.lanes))


def _floor_divide(builder: Builder, node: Expression, x: Value) -> Value:
    if node.value.bit_count() == 1:
        return builder.binary("ashr", x, node.value.bit_length() - 1)
    if node.arguments[0].low >= 0:
        return builder.binary("udiv", x, node.value)
    # Flipping the bits of a negative number before and after rounds it down.
    sign = builder.binary("ashr", x, int(x.element[1:]) - 1)
    flipped = builder.binary("udiv", builder.binary("xor", x, sign), node.value)
    return builder.binary("xor", flipped, sign)


def _modulo(builder: Builder, node: Expression, x: Value) -> Value:
    if node.value.bit_count() == 1:
        return builder.binary("and", x, node.value - 1)
    if node.arguments[0].low >= 0:
        return builder.binary("urem", x, node.value)
    multiple = builder.binary("mul", _floor_divide(builder, node, x), node.value)
    return builder.binary("sub", x, multiple)


def _to_int(builder: Builder, _: Expression, x: Value) -> Value:
    whole = builder.cast("fptosi", x, "i32")
    frozen = builder.pure(f"freeze {whole.typed}", "i32", x.lanes, (whole,))
    return builder.convert(frozen, builder.element_of(Kind.INT, x.lanes))


def _hash(builder: Builder, _: Expression, left: Value, right: Value) -> Value:
    bits = builder.convert(builder.binary("xor", left, right), "i32")
    for shift, factor in HASH_STEPS:
        stirred = builder.binary("xor", bits, builder.binary("lshr", bits, shift))
        bits = builder.binary("mul", stirred, factor)
    return builder.convert(builder.binary("lshr", bits, 1), left.element)


def _lowest_bit(builder: Builder, _: Expression, word: Value) -> Value:
    return builder.call("cttz", word, literal(1, "i1"))


def _without_lowest_bit(builder: Builder, _: Expression, word: Value) -> Value:
    return builder.binary("and", word, builder.binary("add", word, -1))


def _with_bit(builder: Builder, _: Expression, bits: Value, place: Value, word: Value) -> Value:
    bit = builder.cast("zext", builder.binary("icmp ne", word, 0), "i64")
    return builder.binary("or", bits, builder.binary("shl", bit, place))


def _any_lane(builder: Builder, _: Expression, x: Value) -> Value:
    return builder.pure(builder.call_text("vector.reduce.or", "i1", [x]), "i1", 0, [x])


def _lane_sums(builder: Builder, _: Expression, *operands: Value) -> Value:
    """Each round adds the two halves of every sum's lanes, and packs two vectors into one."""
    vectors, width = list(operands), operands[0].lanes
    vectors += vectors[-1:] * ((1 << (len(vectors) - 1).bit_length()) - len(vectors))
    while width := width // 2:
        places = range(vectors[0].lanes * min(len(vectors), 2))
        halves = [[n for n in places if n & width == half] for half in (0, width)]
        vectors = [
            builder.binary("fadd", *[builder.shuffle(*pair, half) for half in halves])
            for pair in zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        ]
    return vectors[0]


def _one_lane(builder: Builder, node: Expression, x: Value) -> Value:
    return builder.pure(f"extractelement {x.typed}, i64 {node.value[1]}", x.element, 0, (x,))


def _column(builder: Builder, node: Expression, *operands: Value) -> Value:
    """Each round of the transpose swaps the off-diagonal squares of one size."""
    vectors = list(operands[:-1])
    lanes = width = len(vectors)
    while width := width // 2:
        low = [n + lanes - width if n & width else n for n in range(lanes)]
        high = [position + width for position in low]
        vectors = [
            builder.shuffle(vectors[n & ~width], vectors[n | width], high if n & width else low)
            for n in range(lanes)
        ]
    return vectors[int(node.value)]


def _two_to(builder: Builder, _: Expression, x: Value) -> Value:
    """The sum has the biased exponent in its lowest bits."""
    whole, digits, bias = _FLOAT_BITS[x.element]
    bits = builder.cast("bitcast", builder.binary("fadd", x, 2.0**digits + bias), whole)
    return builder.cast("bitcast", builder.binary("shl", bits, digits), x.element)


def _mantissa(builder: Builder, _: Expression, x: Value) -> Value:
    whole, digits, bias = _FLOAT_BITS[x.element]
    fraction = builder.binary("and", builder.cast("bitcast", x, whole), (1 << digits) - 1)
    return builder.cast("bitcast", builder.binary("or", fraction, bias << digits), x.element)


def _exponent(builder: Builder, _: Expression, x: Value) -> Value:
    whole, digits, bias = _FLOAT_BITS[x.element]
    bits = builder.cast("bitcast", x, whole)
    biased = builder.convert(builder.binary("lshr", bits, digits), "i32")
    return builder.cast("sitofp", builder.binary("sub", biased, bias), x.element)


_BINARY = {
    "add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "less": "fcmp olt",
    "less_equal": "fcmp ole", "and": "and", "or": "or", "product": "mul", "quotient": "udiv",
    "remainder": "urem",
}  # fmt: skip
_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "fused": "fmuladd", "round": "rint", "least": "smin",
    "greatest": "smax", "exactly_fused": "fma", "copy_sign": "copysign", "floor": "floor",
    "count_bits": "ctpop",
}  # fmt: skip
INSTRUCTIONS: dict[str, Instruction] = {
    **{op: _binary(name) for op, name in _BINARY.items()},
    **{op: _intrinsic(name) for op, name in _INTRINSICS.items()},
    **dict.fromkeys(ROUTINES, call_routine),
    "constant": lambda builder, node: literal(node.value, builder.element_of(node.kind)),
    "negate": lambda builder, _, x: builder.pure(f"fneg {x.typed}", x.element, x.lanes, [x]),
    "not": lambda builder, _, x: builder.binary("xor", x, 1),
    "isnan": lambda builder, _, x: builder.binary("fcmp uno", x, x),
    "nonnegative": lambda builder, _, x: builder.binary("icmp sge", x, 0),
    "to_float": lambda builder, _, x: builder.cast("sitofp", x, builder.float_element),
    "affine": _affine, "where": _where, "equal": _equal, "clamp": _clamp, "to_int": _to_int,
    "floor_divide": _floor_divide, "modulo": _modulo, "hash": _hash,
    "lowest_bit": _lowest_bit, "without_lowest_bit": _without_lowest_bit,
    "with_bit": _with_bit, "any": _any_lane,
    "lane_sums": _lane_sums, "one_lane": _one_lane, "column": _column,
    "two_to": _two_to, "mantissa": _mantissa, "exponent": _exponent,
}  # fmt: skip
