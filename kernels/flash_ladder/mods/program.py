"""A call's `score_mod`, `mask_mod` and block mask as text, which is what a kernel is compiled for.

Lines end with semicolons. Each step gives one number, and later steps name it by its place:

    table float32 1                 a captured tensor: its dtype and rank
    blocks 128 128                  there is a block mask, with blocks of this size
    input float score               steps: what is done, the kind of number it gives, and to what
    const int 3
    read float 0 1                  table 0, at the index that step 1 gave
    add float 0 2
    const float 1.0
    result score 3
    derivative 2 4                  step 4 gives the derivative of the score by what step 2 read
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

KINDS = ("bool", "int", "long", "float")
"""From narrowest to widest. `int` has 32 bits, as `float` has, and `long` 64."""

KIND_OF = {"bool": "bool", "int64": "long"}
KIND_OF |= dict.fromkeys(("uint8", "int8", "int16", "int32"), "int")
KIND_OF |= dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float")

INPUTS = ("score", "b", "h", "q_idx", "kv_idx")
RESULTS = ("score", "slope", "mask", "block_mask")
"""`slope` is the derivative of `score`, and is left out if it is 1."""

FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "floor")
OPERANDS = dict.fromkeys((*FUNCTIONS, "abs", "cast"), 1) | {"select": 3}
OPERANDS |= dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "mod", "pow", "min", "max"), 2)
OPERANDS |= dict.fromkeys(("lt", "le", "eq", "and", "or", "xor", "lshift", "rshift"), 2)


class Step(NamedTuple):
    op: str
    kind: str
    detail: str
    """An input's name, a constant's value or a table's number."""
    operands: tuple[int, ...]


class Table(NamedTuple):
    dtype: str
    rank: int


BLOCK_MASK = {
    f"{full}{side}_{part}": Table("int32", rank)
    for side in ("kv", "q")
    for full in ("", "full_")
    for part, rank in (("num_blocks", 3), ("indices", 4))
} | {"seq_lengths": Table("int32", 3)}
"""A block mask's tensors, by FlexAttention's names.

The last has only a shape: `(queries, keys, 1)`.
"""


@dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    tables: list[Table]
    results: dict[str, int]
    blocks: tuple[int, int] | None
    """Queries and keys in a block of the block mask."""
    derivatives: dict[int, int]
    """For each read that the score has a derivative by, the place of that derivative."""
    chunk: int = 0
    """If not 0, the mask hides every key before the query's own chunk of this many."""

    def table_of(self, read: int) -> int:
        return int(self.steps[read].detail)

    def inputs_of(self, place: int) -> set[str]:
        """The inputs that a step's number depends on."""
        needed = {place}
        for later in range(place, -1, -1):
            needed.update(self.steps[later].operands if later in needed else ())
        return {self.steps[each].detail for each in needed if self.steps[each].op == "input"}

    def index_of(self, read: int) -> tuple[str | None, ...]:
        """A read's index, as the names of inputs and as constants, with None for any other step."""
        index = (self.steps[each] for each in self.steps[read].operands)
        return tuple(step.detail if step.op in ("input", "const") else None for step in index)

    @property
    def reads_by_pair(self) -> bool:
        """Whether some read depends on both the query and the key."""
        reads = (place for place, step in enumerate(self.steps) if step.op == "read")
        return any(self.inputs_of(read) >= {"q_idx", "kv_idx"} for read in reads)

    @property
    def bias(self) -> int | None:
        """The place of the read, if all that `score_mod` does is add `table[b, h, q_idx, kv_idx]`.

        Either of the first two indices may be 0 instead.
        """
        last = self.steps[self.results["score"]] if "score" in self.results else None
        if last is None or last.op != "add":
            return None
        for score, read in (last.operands, last.operands[::-1]):
            if self.steps[score].detail == "score" and self.steps[read].op == "read":
                match self.index_of(read):
                    case ("b" | "0", "h" | "0", "q_idx", "kv_idx"):
                        return read
        return None


def text_of(program: Program) -> str:
    """The reverse of `parse`."""
    lines = ["blocks {} {}".format(*program.blocks)] if program.blocks else []
    lines += [f"chunk {program.chunk}"] * bool(program.chunk)
    lines += [f"table {dtype} {rank}" for dtype, rank in program.tables]
    lines += [" ".join(filter(None, (*s[:3], *map(str, s.operands)))) for s in program.steps]
    lines += [f"result {name} {place}" for name, place in program.results.items()]
    lines += [f"derivative {read} {place}" for read, place in program.derivatives.items()]
    return ";".join(lines)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    steps: list[Step] = []
    tables, results, derivatives, blocks, chunk = [], {}, {}, None, 0
    for line in filter(None, text.split(";")):
        match line.split():
            case ["table", dtype, rank] if dtype in KIND_OF:
                tables.append(Table(dtype, int(rank)))
            case ["blocks", queries, keys]:
                blocks = int(queries), int(keys)
            case ["chunk", size] if size.isdigit():
                chunk = int(size)
            case ["result", name, place] if name in RESULTS and 0 <= int(place) < len(steps):
                results[name] = int(place)
            case ["derivative", read, place] if _is_derivative(int(read), int(place), steps):
                derivatives[int(read)] = int(place)
            case [op, kind, *words] if step := _step(op, kind, words, tables, len(steps)):
                steps.append(step)
            case _:
                raise ValueError(f"{line!r} is not a line of a traced mod")
    return Program(steps, tables, results, blocks, derivatives, chunk)


def _is_derivative(read: int, place: int, steps: list[Step]) -> bool:
    return all(0 <= each < len(steps) for each in (read, place)) and steps[read].op == "read"


def _step(op: str, kind: str, words: list[str], tables: list[Table], place: int) -> Step | None:
    detail = words.pop(0) if op in ("input", "const", "read") and words else ""
    operands = tuple(map(int, words))
    if op == "read":
        wanted = tables[int(detail)].rank if detail in map(str, range(len(tables))) else None
    else:
        wanted = 0 if op == "const" or detail in INPUTS else OPERANDS.get(op)
    is_sound = kind in KINDS and len(operands) == wanted and all(0 <= i < place for i in operands)
    return Step(op, kind, detail, operands) if is_sound else None
