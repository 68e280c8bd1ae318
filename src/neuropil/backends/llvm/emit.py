"""Loops as the body of an LLVM function. No name that a user chose reaches its text.

A back end writes the function's header, and says what its arguments and its memory are like.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from neuropil.backends.llvm.operations import affine_sum, operate
from neuropil.backends.llvm.values import Builder, Scope, Value, literal, stored_element, type_of
from neuropil.errors import CompilerError
from neuropil.ir.equations import FLAGS_AT_ONCE
from neuropil.ir.expression import TRUE, Expression, walk
from neuropil.ir.indexing import affine, greatest, minus, plus, terms_of
from neuropil.ir.loops import Loop, Loops, Prefetch, Read, Statement, Write
from neuropil.ir.plan import Machine
from neuropil.ir.tensor import Kind, Tensor


@dataclass
class Emitter:
    builder: Builder
    machine: Machine
    pointers: Mapping[Tensor, Value]
    alignment: int | None = None
    """In bytes, of all loads and stores. Without it, each lies at a multiple of its own size."""
    long_body: int | None = None
    """A loop of more lines hides its counter from LLVM, by passing it through `expect`."""

    def body(self, loops: Loops, arguments: Iterable[tuple[Hashable, Value]]) -> list[str]:
        """`arguments` are the values of the sizes and of the axes that no loop binds."""
        self.lane, self.values = loops.lane, dict(arguments)
        self._aligned = f", align {self.alignment}" if self.alignment else ""
        self._statements(loops.body)
        return [*self.builder.scopes[0].lines, "ret void"]

    def declarations(self) -> list[str]:
        lines = [] if self.long_body is None else ["declare i64 @llvm.expect.i64(i64, i64)"]
        for (result, name, types), number in self.builder.intrinsics.items():
            lines.append(f"declare {result} @llvm.{name}.{number}({types})")
        return [*lines, *self.builder.routines.values()]

    def _bind(self, key: Hashable, value: Value) -> None:
        self.values[key] = value
        self.builder.scopes[value.depth].known.append(key)

    def _lanes(self, node: Expression) -> int:
        return self.machine.lanes if self.lane in node.axes else 0

    def value(self, root: Expression, lanes: int = 0) -> Value:
        """With `lanes`, a scalar is spread over so many."""
        if root not in self.values:
            for node in walk(
                [root], lambda node: node not in self.values and not self._is_read(node)
            ):
                if node in self.values:
                    continue
                if self._is_read(node):
                    self._bind(node, self._read(node))
                else:
                    operands = [self.values[argument] for argument in node.arguments]
                    self._bind(node, operate(self.builder, node, operands))
        return self.builder.spread(self.values[root], lanes)

    def _is_read(self, node: Expression) -> bool:
        """A choice between two vectors in memory is one read, so that the other is left there."""
        if node.op != "where" or self.lane in node.arguments[0].axes or node.kind is not Kind.FLOAT:
            return node.op in ("read", "word")
        return all(
            self._is_run(option) and option not in self.values for option in node.arguments[1:]
        )

    def _is_run(self, node: Expression) -> bool:
        terms = terms_of(node.arguments[0])[0] if node.op == "read" else {}
        return {atom: n for atom, n in terms.items() if self.lane in atom.axes} == {self.lane: 1}

    def _read(self, node: Expression) -> Value:
        builder = self.builder
        if node.op == "read":
            return self._load(node.value, node.arguments[0], pinned=False)
        if node.op == "word":
            return self._word(node.value, *node.arguments)
        # What the two addresses share is added after the choice, which inner loops then lack.
        condition, *reads = node.arguments
        first, second = (terms_of(read.arguments[0]) for read in reads)
        shared = {atom: n for atom, n in first[0].items() if second[0].get(atom) == n}
        common = affine(shared.items(), first[1])
        options = [self._pointer(read.value, minus(read.arguments[0], common)) for read in reads]
        chosen = builder.select(self.value(condition), *options)
        pointer, lanes = self._base(reads[0].value, chosen, shared), self.machine.lanes
        pointer = self._advance(reads[0].value, pointer, literal(first[1], "i64"))
        text = f"load {type_of(builder.float_element, lanes)}, {pointer.typed}{self._aligned}"
        return builder.pure(text, builder.float_element, lanes, (pointer,))

    def _word(self, tensor: Tensor, address: Expression, count: Expression) -> Value:
        """A register's flags at a time: for WebAssembly, LLVM gets the bits of more wrong."""
        builder, word = self.builder, literal(0, "i64")
        width = min(max(16, self.machine.lanes * self.machine.float_bytes), FLAGS_AT_ONCE)
        for first in range(0, FLAGS_AT_ONCE, width):
            pointer = self._pointer(tensor, plus(address, first))
            text = f"load {type_of('i8', width)}, {pointer.typed}, align 1"
            flags = builder.convert(builder.pure(text, "i8", width, (pointer,)), "i1")
            bits = builder.pure(f"bitcast {flags.typed} to i{width}", f"i{width}", 0, (flags,))
            bits = builder.cast("zext", bits, "i64")
            word = builder.binary("or", word, builder.binary("shl", bits, first)) if first else bits
        if count.low >= FLAGS_AT_ONCE:
            return word
        kept = self.value(greatest(count, 0))
        beyond = builder.binary("shl", literal(-1, "i64"), kept)
        is_whole = builder.binary("icmp sge", kept, FLAGS_AT_ONCE)
        return builder.select(
            is_whole, word, builder.binary("and", word, builder.binary("xor", beyond, -1))
        )

    def _alignment(self, tensor: Tensor) -> str:
        size = self.machine.item_bytes(tensor)
        return f", align {size}" if size < 4 else self._aligned

    def _pointer(self, tensor: Tensor, address: Expression) -> Value:
        """One pointer if the lanes are neighbours in memory or read the same; else one for each."""
        terms, offset = terms_of(address)
        key = (tensor, *terms.items())  # most addresses of a tile differ by their offset alone
        if key not in self.values:
            self._bind(key, self._base(tensor, self.pointers[tensor], terms))
        base = self.values[key]
        return self._advance(tensor, base, literal(offset, "i64")) if offset else base

    def _base(self, tensor: Tensor, pointer: Value, terms: dict[Expression, int]) -> Value:
        builder = self.builder
        varying = {atom: factor for atom, factor in terms.items() if self.lane in atom.axes}
        scalars = [(self.value(a), factor) for a, factor in terms.items() if a not in varying]
        for depth in sorted({value.depth for value, _ in scalars}):
            step = affine_sum(builder, [term for term in scalars if term[0].depth == depth], 0)
            pointer = self._advance(tensor, pointer, step)
        if not varying or varying == {self.lane: 1}:
            return pointer
        wide = [(builder.convert(self.value(a), "i64"), factor) for a, factor in varying.items()]
        return self._advance(tensor, pointer, affine_sum(builder, wide, 0))

    def _advance(self, tensor: Tensor, pointer: Value, step: Value) -> Value:
        element = stored_element(tensor, self.machine)
        text = f"getelementptr {element}, {pointer.typed}, {step.typed}"
        return self.builder.pure(text, "ptr", pointer.lanes or step.lanes, (pointer, step))

    def _load(self, tensor: Tensor, address: Expression, pinned: bool) -> Value:
        builder, element = self.builder, stored_element(tensor, self.machine)
        pointer, lanes = self._pointer(tensor, address), self._lanes(address)
        if pointer.lanes:
            operands = [pointer, literal(1, "i1", lanes), Value("poison", element, lanes)]
            text = builder.call_text("masked.gather", type_of(element, lanes), operands)
        else:
            text = f"load {type_of(element, lanes)}, {pointer.typed}{self._alignment(tensor)}"
        if pinned:
            value = builder.pinned(text, element, lanes)
        else:
            value = builder.pure(text, element, lanes, (pointer,))
        return builder.convert(value, builder.element_of(tensor.kind, lanes))

    def _statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, Read):
                loaded = self._load(statement.tensor, statement.address, pinned=True)
                self._bind(statement.variable, loaded)
            elif isinstance(statement, Write):
                self._write(statement)
            elif isinstance(statement, Prefetch):
                pointer = self._pointer(statement.tensor, statement.address)
                hints = [literal(n, "i32") for n in (0, 3, 1)]  # to read data, into every cache
                self.builder.line(self.builder.call_text("prefetch", "void", [pointer, *hints]))
            else:
                self._special(statement)

    def _special(self, statement: Statement) -> None:
        """For a back end to override."""
        raise CompilerError(f"this back end has no {type(statement).__name__}")

    def _write(self, write: Write) -> None:
        builder, lines = self.builder, []
        for tensor, address, stored in write.items:
            value = self.value(stored, self._lanes(address))
            value = builder.convert(value, stored_element(tensor, self.machine))
            pointer = self._pointer(tensor, address)
            if pointer.lanes:
                operands = [value, pointer, literal(1, "i1", pointer.lanes)]
                lines.append(builder.call_text("masked.scatter", "void", operands))
            else:
                lines.append(f"store {value.typed}, {pointer.typed}{self._alignment(tensor)}")
        if write.condition is not TRUE:
            label, condition = builder.name(), self.value(write.condition)
            builder.line(f"br {condition.typed}, label %{label}.then, label %{label}.after")
            lines = [f"{label}.then:", *lines, f"br label %{label}.after", f"{label}.after:"]
        builder.scopes[-1].lines += lines

    def _bind_merges(self, variables: list[Expression], like: list[Value], stem: str) -> None:
        for number, (variable, value) in enumerate(zip(variables, like, strict=True)):
            self._bind(variable, value._replace(text=f"{stem}{number}", depth=self.builder.depth))

    def _loop(self, loop: Loop) -> None:
        if not loop.carried and plus(loop.start, 1) is loop.stop:
            self._bind(loop.variable, self.value(loop.start))
            self._statements(loop.body)
            return
        builder, label = self.builder, self.builder.name()
        start, stop = self.value(loop.start), self.value(loop.stop)
        initial = [self.value(c.initial, self._lanes(c.variable)) for c in loop.carried]
        builder.scopes.append(Scope())
        self._bind(loop.variable, Value(f"%{label}", "i64", 0, builder.depth))
        self._bind_merges([carried.variable for carried in loop.carried], initial, f"%{label}.")
        self._statements(loop.body)
        following = [self.value(c.following, self._lanes(c.variable)) for c in loop.carried]
        body = builder.scopes.pop()
        for key in body.known:
            self.values.pop(key, None)
        merges = [
            f"phi {first.type} [{first.text}, %{label}.enter], [{then.text}, %{label}.repeat]"
            for first, then in zip(initial, following, strict=True)
        ]
        is_long = self.long_body is not None and len(body.lines) > self.long_body
        counter = f"%{label}.count" if is_long else f"%{label}"
        builder.scopes[-1].lines += [
            f"br label %{label}.enter",
            f"{label}.enter:",
            f"%{label}.runs = icmp slt {start.typed}, {stop.text}",
            f"br i1 %{label}.runs, label %{label}.body, label %{label}.exit",
            f"{label}.body:",
            f"{counter} = phi i64 [{start.text}, %{label}.enter], [%{label}.next, %{label}.repeat]",
            *[f"%{label}.{number} = {merge}" for number, merge in enumerate(merges)],
            *[f"%{label} = call i64 @llvm.expect.i64(i64 {counter}, i64 0)"] * is_long,
            *body.lines,
            f"br label %{label}.repeat",
            f"{label}.repeat:",
            f"%{label}.next = add nsw i64 {counter}, 1",
            f"%{label}.more = icmp ne i64 %{label}.next, {stop.text}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.exit",
            f"{label}.exit:",
            *[f"%{label}.result{number} = {merge}" for number, merge in enumerate(merges)],
        ]
        self._bind_merges([carried.result for carried in loop.carried], initial, f"%{label}.result")
