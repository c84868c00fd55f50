"""Stand-ins for a mod's arguments, which write down what is done to them.

Each also carries its derivatives by the score and by every float that the mod has read from a
tensor. So one pass gives the backward all that it needs.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.mods.program import KIND_OF, KINDS

_DTYPES = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
_LN_2 = math.log(2)

Slopes = dict[int, "Symbol | float"]
"""A number's derivatives, each under the place of the step that it is taken by. Others are 0."""


class Tape:
    """The lines of a `program`, so far."""

    def __init__(self, device: torch.device, perform: Callable[..., Any]) -> None:
        self.device, self.perform = device, perform
        self.tables: list[Tensor] = []
        self.steps: dict[str, int] = {}
        self.mod = ""
        """Which of the caller's functions is running."""

    def refusal(self, what: str, advice: str = "") -> UnsupportedError:
        return UnsupportedError(f"{self.mod} uses {what}, which the kernels cannot trace{advice}")

    def write(self, op: str, kind: str, *words: Any) -> "Symbol":
        line = " ".join([op, kind, *map(str, words)])
        if line not in self.steps:
            self.steps[line] = len(self.steps)
        return Symbol(self, self.steps[line], kind)

    def lift(self, value: Any, kind: str | None = None) -> "Symbol":
        """A symbol for any number, cast to `kind`."""
        if isinstance(value, (Tensor, Row)):
            value = self.read(value, ())
        if isinstance(value, Row):
            raise self.refusal("a whole tensor as one number", ": give it an index for each dim")
        if not isinstance(value, Symbol):
            kind = kind or self.kind_of(value)
            plain = {"bool": bool, "float": float}.get(kind, int)(value)
            return self.write("const", kind, plain if kind == "float" else int(plain))
        return value if kind in (None, value.kind) else self.write("cast", str(kind), value.place)

    def kind_of(self, value: Any) -> str:
        if isinstance(value, (Symbol, Tensor, Row)):
            return self.lift(value).kind
        if isinstance(value, bool):
            return "bool"
        if isinstance(value, numbers.Integral):
            return "int" if abs(int(value)) < 2**31 else "long"
        if isinstance(value, numbers.Real):
            return "float"
        raise self.refusal(f"a {type(value).__name__} as a number")

    def widest(self, *values: Any) -> str:
        return max(map(self.kind_of, values), key=KINDS.index)

    def apply(self, op: str, *values: Any, least: str = "bool") -> "Symbol":
        """One step on numbers of one kind: their widest, or `least` if that is wider."""
        kind = max(least, self.widest(*values), key=KINDS.index)
        operands = [self.lift(value, kind) for value in values]
        gives = "bool" if op in ("lt", "le", "eq") else kind
        result = self.write(op, gives, *[each.place for each in operands])
        if op not in _PARTIALS or not any(each.slopes for each in operands):
            return result
        partials = _PARTIALS[op](result, *[each.with_slopes({}) for each in operands])
        slopes: Slopes = {}
        for each, partial in zip(operands, partials, strict=True):
            for by, slope in each.slopes.items():
                term = _product(slope, partial)
                slopes[by] = slopes[by] + term if by in slopes else term
        return result.with_slopes(slopes)

    def select(self, condition: Any, a: Any, b: Any) -> "Symbol":
        kind, test = self.widest(a, b), self.lift(condition, "bool")
        a, b = self.lift(a, kind), self.lift(b, kind)
        result = self.write("select", kind, test.place, a.place, b.place)
        pairs = {by: (a.slopes.get(by, 0.0), b.slopes.get(by, 0.0)) for by in a.slopes | b.slopes}
        slopes = {by: x if x is y else self.select(test, x, y) for by, (x, y) in pairs.items()}
        return result.with_slopes(slopes)

    def read(self, source: "Tensor | Row", index: Sequence[Any]) -> "Symbol | Row":
        row = source if isinstance(source, Row) else Row(self, source, [])
        for each in index:
            is_number = isinstance(each, (Symbol, Tensor, Row, numbers.Integral))
            if not is_number or self.kind_of(each) not in ("int", "long"):
                shown = f"a {each.kind}" if isinstance(each, Symbol) else repr(each)
                raise self.refusal(f"{shown} as an index", ": index with integers alone")
        row = Row(self, row.tensor, row.index + [self.lift(each) for each in index])
        if len(row.index) > row.tensor.ndim:
            raise IndexError(
                f"{self.mod} gives {len(row.index)} indices to a tensor of rank {row.tensor.ndim}"
            )
        if len(row.index) < row.tensor.ndim:
            return row
        places = [each.place for each in row.index or [self.lift(0)]]
        entry = self.write("read", self._kind(row.tensor), self._number(row.tensor), *places)
        return entry.as_variable() if entry.kind == "float" else entry

    def _kind(self, tensor: Tensor) -> str:
        if dtype_name(tensor) not in KIND_OF:
            raise self.refusal(f"a tensor of {tensor.dtype}")
        return KIND_OF[dtype_name(tensor)]

    def _number(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tables):
            if known is tensor:
                return number
        if tensor.device != self.device and tensor.ndim:
            raise ValueError(
                f"{self.mod} reads a tensor on {tensor.device} but q is on {self.device}"
            )
        self.tables.append(tensor)
        return len(self.tables) - 1


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _product(a: Any, b: Any) -> Any:
    """Multiply, skipping factors of 1, so a mod that only adds to the score has a slope of 1."""
    return b if is_one(a) else a if is_one(b) else a * b


def is_one(slope: Any) -> bool:
    return isinstance(slope, float) and slope == 1


# From a step's result and operands, its derivative by each operand. Ties go as in torch.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * a.log()),
    "min": lambda y, a, b: (0.5 + 0.5 * (b - a).sign(), 0.5 + 0.5 * (a - b).sign()),
    "max": lambda y, a, b: (0.5 + 0.5 * (a - b).sign(), 0.5 + 0.5 * (b - a).sign()),
    "abs": lambda y, a: (a.sign(),),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * _LN_2,),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (1 / (a * _LN_2),),
    "tanh": lambda y, a: (1 - y * y,),
    "sqrt": lambda y, a: (0.5 / y,),
    "sin": lambda y, a: (a.cos(),),
    "cos": lambda y, a: (-a.sin(),),
}


class Traced:
    """Sends torch's functions, and methods and operators of the same names, to the tape."""

    tape: Tape

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        flat = [x for each in given for x in (each if isinstance(each, (tuple, list)) else [each])]
        first = next(each for each in flat if isinstance(each, Traced))
        if func is Tensor.where:
            return first.call("where_method", *args, **(kwargs or {}))
        return first.call(func.__name__, *args, **(kwargs or {}))

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.tape.perform(self.tape, name, args, kwargs)

    def where(self, condition: Any, other: Any) -> Any:
        """The one method whose arguments are not in its function's order."""
        return self.call("where_method", self, condition, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.call(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        advice = ": write torch.where, &, | or ~"
        raise self.tape.refusal("Python's if, and, or, not, min or max", advice)

    def __float__(self) -> float:
        advice = ": write torch's functions in place of math's, and index tensors, not lists"
        raise self.tape.refusal("a traced number as a Python number", advice)

    __int__ = __index__ = __float__


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.call(name, self, *others)


_PAIRED = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
for _name in (*_PAIRED.split(), *("r" + name for name in _PAIRED.split())):
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem"):
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))


class Symbol(Traced):
    """One number, which a step of the tape gives."""

    def __init__(self, tape: Tape, place: int, kind: str, slopes: Slopes | None = None) -> None:
        self.tape, self.place, self.kind, self.slopes = tape, place, kind, slopes or {}
        self.dtype, self.device, self.shape, self.ndim = _DTYPES[kind], tape.device, (), 0

    def with_slopes(self, slopes: Slopes) -> "Symbol":
        return Symbol(self.tape, self.place, self.kind, slopes)

    def as_variable(self) -> "Symbol":
        """The same number, as one that derivatives are taken by."""
        return self.with_slopes({self.place: 1.0})


class Row(Traced):
    """A captured tensor with only its first few indices given."""

    def __init__(self, tape: Tape, tensor: Tensor, index: list[Symbol]) -> None:
        self.tape, self.tensor, self.index = tape, tensor, index
        self.dtype, self.device, self.shape = tensor.dtype, tape.device, tensor.shape[len(index) :]
