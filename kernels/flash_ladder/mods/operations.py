"""The torch operations that a mod may use, each written as steps of a `program`."""

from collections.abc import Callable
from typing import Any

import torch

from flash_ladder.mods.program import FUNCTIONS
from flash_ladder.mods.symbols import Symbol, Tape

Operation = Callable[..., Any]

_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "min": "minimum",
    "max": "maximum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "pos": "clone",
}
_KINDS = {torch.bool: "bool", torch.int32: "int", torch.int64: "long"}
_KINDS |= {torch.float32: "float", torch.float64: "float"}


def perform(tape: Tape, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plain = name.strip("_") if name.startswith("__") else name
    if name.startswith("__r") and _ALIASES.get(plain[1:], plain[1:]) in OPERATIONS:
        plain, args = plain[1:], (args[1], args[0])
    operation = OPERATIONS.get(_ALIASES.get(plain, plain))
    if operation is None:
        raise tape.refusal(plain)
    try:
        return operation(tape, *args, **kwargs)
    except TypeError as error:
        raise tape.refusal(f"{plain} with these arguments") from error


def _direct(op: str, least: str = "int") -> Operation:
    return lambda tape, a, b: tape.apply(op, a, b, least=least)


def _function(op: str) -> Operation:
    return lambda tape, a: tape.apply(op, a, least="float")


def _or_for_bools(op: str, for_bools: str) -> Operation:
    return lambda tape, a, b: tape.apply(for_bools if tape.widest(a, b) == "bool" else op, a, b)


def _bitwise(op: str, least: str = "bool") -> Operation:
    def operation(tape: Tape, a: Any, b: Any) -> Symbol:
        if tape.widest(a, b) == "float":
            raise tape.refusal(f"{op} on floats")
        return tape.apply(op, a, b, least=least)

    return operation


def _logical(op: str) -> Operation:
    return lambda tape, a, b: tape.apply(op, tape.lift(a, "bool"), tape.lift(b, "bool"))


def _div(tape: Tape, a: Any, b: Any, rounding_mode: str | None = None) -> Symbol:
    is_float = tape.widest(a, b) == "float"
    if rounding_mode is None or is_float:
        quotient = tape.apply("div", a, b, least="float")
        return quotient if rounding_mode is None else quotient.call(rounding_mode, quotient)
    if rounding_mode == "floor":
        return tape.apply("floordiv", a, b, least="int")
    a, b = tape.lift(a), tape.lift(b)
    return abs(a) // abs(b) * a.sign() * b.sign()


def _remainder(tape: Tape, a: Any, b: Any) -> Symbol:
    if tape.widest(a, b) == "float":
        return a - b * _div(tape, a, b, "floor")
    return tape.apply("mod", a, b, least="int")


def _pow(tape: Tape, a: Any, b: Any) -> Symbol:
    is_float, base_is_2 = tape.widest(a, b) == "float", isinstance(a, (int, float)) and a == 2
    if isinstance(b, (int, float)) and b in (1, 2, 3, 4):
        a = tape.lift(a, tape.widest(a, b))
        return a if b == 1 else a * _pow(tape, a, b - 1)
    if is_float:
        return tape.lift(b).exp2() if base_is_2 else tape.apply("pow", a, b)
    if not base_is_2:
        raise tape.refusal("a power of integers", ": make one side a float")
    return tape.select(b < 0, 0, tape.apply("lshift", 1, b, least="long"))


def _clamp(tape: Tape, a: Any, min: Any = None, max: Any = None) -> Symbol:
    a = a if min is None else tape.select(tape.lift(a) < min, min, a)
    return a if max is None else tape.select(tape.lift(a) > max, max, a)


def _floor(tape: Tape, a: Symbol) -> Symbol:
    return tape.apply("floor", a) if a.kind == "float" else a


def _sign(tape: Tape, a: Any) -> Symbol:
    return tape.lift((a > 0).int() - (a < 0).int(), tape.kind_of(a))


def _to(tape: Tape, a: Any, dtype: Any = None, device: Any = None) -> Symbol:
    if dtype is None or isinstance(dtype, (str, torch.device)):
        return tape.lift(a)
    if dtype not in _KINDS:
        raise tape.refusal(f"a cast to {dtype}")
    return tape.lift(a, _KINDS[dtype])


def _filled(value: Any) -> Operation:
    """`ones_like(x)`, or `x.new_ones(())`, as FlexAttention's own masks have it."""

    def operation(tape: Tape, like: Symbol, size: Any = (), dtype: Any = None, **_: Any) -> Symbol:
        if tuple(size):
            raise tape.refusal(f"a new tensor of shape {size}")
        return _to(tape, value, dtype or like.dtype)

    return operation


def _where(tape: Tape, condition: Any, input: Any, other: Any) -> Symbol:
    return tape.select(condition, input, other)


def _getitem(tape: Tape, source: Any, index: Any) -> Any:
    if isinstance(source, Symbol):
        raise tape.refusal("an index into one number")
    return tape.read(source, index if isinstance(index, tuple) else (index,))


OPERATIONS: dict[str, Operation] = {
    **{name: _function(name) for name in FUNCTIONS},
    "add": _or_for_bools("add", "or"),
    "mul": _or_for_bools("mul", "and"),
    "sub": _direct("sub"),
    "div": _div,
    "floor_divide": lambda tape, a, b: _div(tape, a, b, "floor"),
    "remainder": _remainder,
    "pow": _pow,
    "neg": lambda tape, a: a * -1,
    "abs": lambda tape, a: tape.apply("abs", a, least="int"),
    "sign": _sign,
    "square": lambda tape, a: a * a,
    "reciprocal": lambda tape, a: 1 / a,
    "rsqrt": lambda tape, a: 1 / a.sqrt(),
    "sigmoid": lambda tape, a: 0.5 + 0.5 * (0.5 * a).tanh(),
    "relu": lambda tape, a, inplace=False: tape.select(a <= 0, 0, a),
    "floor": _floor,
    "ceil": lambda tape, a: tape.apply("mul", _floor(tape, -a), -1),
    "trunc": lambda tape, a: a.sign() * _floor(tape, abs(a)),
    "minimum": _direct("min"),
    "maximum": _direct("max"),
    "clamp": _clamp,
    "clamp_min": lambda tape, a, min: _clamp(tape, a, min=min),
    "clamp_max": lambda tape, a, max: _clamp(tape, a, max=max),
    "lt": _direct("lt"),
    "le": _direct("le"),
    "eq": _direct("eq"),
    "gt": lambda tape, a, b: tape.apply("lt", b, a, least="int"),
    "ge": lambda tape, a, b: tape.apply("le", b, a, least="int"),
    "ne": lambda tape, a, b: ~tape.apply("eq", a, b, least="int"),
    "bitwise_and": _bitwise("and"),
    "bitwise_or": _bitwise("or"),
    "bitwise_xor": _bitwise("xor"),
    "bitwise_not": lambda tape, a: a ^ (True if a.kind == "bool" else -1),
    "bitwise_left_shift": _bitwise("lshift", least="int"),
    "bitwise_right_shift": _bitwise("rshift", least="int"),
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": lambda tape, a: ~a.bool(),
    "where": _where,
    "where_method": lambda tape, a, condition, other: tape.select(condition, a, other),
    "masked_fill": lambda tape, a, mask, value: tape.select(mask, value, a),
    "getitem": _getitem,
    "to": _to,
    "type_as": lambda tape, a, other: tape.lift(a, tape.kind_of(other)),
    "bool": lambda tape, a: tape.lift(a, "bool"),
    "int": lambda tape, a: tape.lift(a, "int"),
    "long": lambda tape, a: tape.lift(a, "long"),
    "float": lambda tape, a: tape.lift(a, "float"),
    "double": lambda tape, a: tape.lift(a, "float"),
    "clone": lambda tape, a: a,
    "detach": lambda tape, a: a.with_slopes({}),
    "ones_like": _filled(1),
    "zeros_like": _filled(0),
    "new_ones": _filled(1),
    "new_zeros": _filled(0),
    "full_like": lambda tape, a, fill_value, **more: _filled(fill_value)(tape, a, **more),
}
