"""The caller's `score_mod` and `mask_mod`, run on each element of a fragment of S.

They arrive as a `mods.program`: a list of steps on single numbers. Here each step becomes DSL code,
once for each element. The compiler then shares whatever depends on the row or column alone.

A read outside a captured tensor touches no memory there, and makes the score NaN. That is harmless
where the score is hidden anyway, as it is where a tile overhangs the sequence.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.hardware import fragments
from flash_ladder.hardware.scalars import is_below, select
from flash_ladder.mods.program import FUNCTIONS, Program, Step

_TYPES = {"bool": Boolean, "int": Int32, "long": Int64, "float": Float32}

_OPERATORS = ("add", "sub", "mul", "lt", "le", "eq", "xor", "lshift", "rshift")
_STEPS: dict[str, Callable[..., Numeric]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    # On a number that came out of a CuTe shape, // and % would round towards zero.
    **{name: getattr(cute.math, name) for name in (*FUNCTIONS, "abs", "pow", "floordiv", "mod")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "min": lambda a, b: select(a < b, a, b),
    "max": lambda a, b: select(a < b, b, a),
    "select": lambda condition, a, b: select(condition, a, b),
    "cast": lambda a: a,
}

_KEEP_NAN = ("add", "sub", "mul", "div", "abs", *FUNCTIONS)

Inputs = dict[str | int, Numeric]
"""A program's inputs by name, and by place any step whose number is known already."""


class Value(NamedTuple):
    """The result of one step of a program."""

    number: Numeric
    is_bad: Boolean | None = None
    """Whether it depends on a read outside a tensor. None if it depends on no read at all."""
    shows_as_nan: bool = True
    """Whether a bad number is sure to be NaN already, so that `is_bad` need not be computed."""

    def or_nan(self, number: Float32) -> Float32:
        return number if self.is_bad is None else select(self.is_bad, Float32(math.nan), number)


def evaluate(
    program: Program, last: int, inputs: Inputs, tables: tuple[cute.Tensor, ...]
) -> dict[int, Value]:
    """Run the step at place `last`, and those that it needs. Returns their values by place."""
    values = {place: Value(known) for place, known in inputs.items() if isinstance(place, int)}

    def value(place: int) -> Value:
        if place not in values:
            step = program.steps[place]
            found = _perform(step, list(map(value, step.operands)), inputs, tables)
            values[place] = found._replace(number=_as(step.kind, found.number))
        return values[place]

    value(last)
    return values


def _perform(
    step: Step, operands: list[Value], inputs: Inputs, tables: tuple[cute.Tensor, ...]
) -> Value:
    if step.op == "input":
        return Value(inputs[step.detail])
    if step.op == "const":
        return Value(float(step.detail) if step.kind == "float" else int(step.detail))
    if step.op == "read":
        return _read(tables[int(step.detail)], operands, step.kind)
    number = _STEPS[step.op](*(each.number for each in operands))
    keeps_nan = step.kind == "float" and step.op in _KEEP_NAN
    shows_as_nan = keeps_nan and all(each.shows_as_nan for each in operands)
    is_bad = _is_bad(step, operands)
    return Value(number, is_bad, shows_as_nan or is_bad is None)


def _read(table: cute.Tensor, index: list[Value], kind: str) -> Value:
    places, inside = zip(*map(_place, (each.number for each in index), table.shape), strict=True)
    is_bad = _any(*(~each for each in inside), *(each.is_bad for each in index))
    value = Value(_as(kind, table[places]), is_bad, shows_as_nan=kind == "float")
    return value._replace(number=value.or_nan(value.number)) if kind == "float" else value


def _place(index: Numeric, size: Int32) -> tuple[Int32, Boolean]:
    """An index that is safe to read, and whether the given one was in range. -1 is the last."""
    size = type(index)(size)
    index = select(index < 0, index + size, index)
    is_inside = is_below(index, size)
    return select(is_inside, Int32(index), Int32(0)), is_inside


def _is_bad(step: Step, operands: list[Value]) -> Boolean | None:
    """Whether a step depends on a bad read. One guarded by `where`, `&` or `|` does not count."""
    if all(each.is_bad is None for each in operands):
        return None
    bad = [Boolean(False) if each.is_bad is None else each.is_bad for each in operands]
    if step.op == "select":
        return bad[0] | select(operands[0].number, bad[1], bad[2])
    if step.op in ("and", "or") and step.kind == "bool":
        a_defers, b_defers = (x.number if step.op == "and" else ~x.number for x in operands)
        return (bad[0] & bad[1]) | (bad[0] & b_defers) | (bad[1] & a_defers)
    return _any(*bad)


def _any(*flags: Boolean | None) -> Boolean:
    return functools.reduce(operator.or_, (flag for flag in flags if flag is not None))


def _as(kind: str, value: Any) -> Numeric:
    """Cast to a run-time value, so that Python never folds a step on constants by its own rules."""
    if kind == "bool" and not isinstance(value, Boolean):
        value = value != 0
    return _TYPES[kind](_TYPES[kind](value).ir_value())


@dataclass(frozen=True)
class Mods:
    """The mods' program and tensors, and the indices of the fragment that they will run on next."""

    program: cutlass.Constexpr[Program]
    tables: tuple[cute.Tensor, ...]
    sequence: Int32 | None = None
    head: Int32 | None = None
    query: Int32 | None = None
    key: Int32 | None = None
    transposed: cutlass.Constexpr[bool] = False
    """Whether the fragment's rows are keys."""
    partial: Boolean | bool = False
    """Whether the block mask lists this tile as partly hidden."""
    group: Any = None
    """If given, `query` counts packed rows: this many heads, from `head` on, for each token."""
    entries: cute.Tensor | None = field(default=None, repr=False)  # reprs name the kernel
    """If given, a fragment from `read_entries`, which spares reading them again."""

    def has(self, result: str) -> bool:
        return result in self.program.results

    def change_scores(self, S: cute.Tensor, scale: Float32) -> None:
        """Scale each element of S, and replace it with what `score_mod` makes of it."""
        for element, inputs in self._elements(S):
            score = self._evaluate("score", inputs, score=S[element] * scale)
            S[element] = score.number if score.shows_as_nan else score.or_nan(score.number)

    def slopes(self, S: cute.Tensor, scale: Float32) -> cute.Tensor:
        """The derivative of what `change_scores` would make of each score."""
        slopes = cute.make_rmem_tensor_like(S)
        for element, inputs in self._elements(S):
            slopes[element] = self._evaluate("slope", inputs, score=S[element] * scale).number
        return slopes

    @cute.jit
    def hide(self, S: cute.Tensor) -> None:
        """Set to -inf what `mask_mod` hides, and in a partial block what the block mask hides."""
        if cutlass.const_expr(self.has("mask")):
            self._hide("mask", S)
        if cutlass.const_expr(self.has("block_mask")):  # noqa: SIM102, the second is at run time
            if self.partial:
                self._hide("block_mask", S)

    def _hide(self, mask: str, S: cute.Tensor) -> None:
        for element, inputs in self._elements(S):
            sees = self._evaluate(mask, inputs)
            S[element] = sees.or_nan(select(sees.number, S[element], Float32(-math.inf)))

    def report_bad_reads(self, query: Int32, key: Int32, log: ErrorLog) -> None:
        """Go over one score again, and report a read outside a tensor that made it NaN."""
        inputs = self._indices(query, key)
        is_seen = Boolean(True)
        for result, table in (
            ("block_mask", "mask_mod"),
            ("mask", "mask_mod"),
            ("score", "score_mod"),
        ):
            if not self.has(result):
                continue
            end = self.program.results[result]
            values = evaluate(self.program, end, inputs | {"score": Float32(0)}, self.tables)
            last = values[end]
            for step in (self.program.steps[place] for place in values):
                sizes = self.tables[int(step.detail)].shape if step.op == "read" else ()
                for place, size in zip(step.operands, sizes, strict=False):
                    index = values[place].number
                    is_cause = is_seen & last.is_bad & ~_place(index, size)[1]
                    log.report_if(is_cause, table, size, Int32(index))
            if result != "score":
                is_seen &= last.number

    # For `features.table_gradient`, whose program has the derivative by just one read.

    @property
    def learned_read(self) -> int:
        (read,) = self.program.derivatives
        return read

    def read_entries(self, like: cute.Tensor) -> cute.Tensor:
        """What that read gives for each element of a fragment."""
        entries, read = cute.make_rmem_tensor_like(like), self.learned_read
        for element, inputs in self._elements(like):
            entries[element] = evaluate(self.program, read, inputs, self.tables)[read].number
        return entries

    def entry_number(self, query: Int32, key: Int32) -> tuple[Int64, Boolean]:
        """Which entry that read takes for a pair, counting row by row, and whether it exists."""
        read, number, exists = self.learned_read, Int64(0), Boolean(True)
        values = evaluate(self.program, read, self._indices(query, key), self.tables)
        sizes = self.tables[self.program.table_of(read)].shape
        for operand, size in zip(self.program.steps[read].operands, sizes, strict=True):
            index, is_inside = _place(values[operand].number, size)
            number, exists = number * Int64(size) + Int64(index), exists & is_inside
        return number, exists

    def _evaluate(self, result: str, inputs: Inputs, **more: Float32) -> Value:
        last = self.program.results[result]
        return evaluate(self.program, last, inputs | more, self.tables)[last]

    def _elements(self, S: cute.Tensor) -> Iterator[tuple[tuple[int, int], Inputs]]:
        """Yield each element that this thread holds, with its indices in the whole problem."""
        rows, columns = fragments.shape(S)
        for c, r in itertools.product(range(columns), range(rows)):
            down, across = fragments.row(r), fragments.first_column() + fragments.column_offset(c)
            i, j = (across, down) if self.transposed else (down, across)
            known: Inputs = {} if self.entries is None else {self.learned_read: self.entries[r, c]}
            yield (r, c), self._indices(self.query + i, self.key + j) | known

    def _indices(self, query: Int32, key: Int32) -> Inputs:
        head = self.head
        if self.group is not None:
            query, member = divmod(query, self.group)
            head += member
        return {"b": self.sequence, "h": head, "q_idx": query, "kv_idx": key}
