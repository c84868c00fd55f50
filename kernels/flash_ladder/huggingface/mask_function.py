"""Learn what one of transformers' mask functions does, without asking it about every pair.

The function takes the indices of a batch row, a head, a query and a key. It is called once with
symbols in their place, which record its formula. `kv_idx > q_idx - 4` comes back as

    ("gt", "key", ("sub", "query", 4))

and that is a window. A formula with any part that is not listed here gives no answer, and the
caller then evaluates the function in full. All of this can be traced by dynamo.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from flash_ladder.huggingface.pattern import Window, is_readable


@dataclass
class Rule:
    """What a mask function asks of a pair. Its tensors have an entry for each row of the batch."""

    lefts: list[int] = field(default_factory=list)
    rights: list[int] = field(default_factory=list)
    chunks: list[tuple[int, Tensor]] = field(default_factory=list)
    """A chunk's size, and the position that chunks count from."""
    sequences: list[Tensor] = field(default_factory=list)
    """A number for each token. Tokens see each other only if they have the same one."""
    positions: list[Tensor | None] = field(default_factory=list)
    """The table in which each use of an index looked it up first, if any."""

    @property
    def window(self) -> Window:
        """The window that lies within all those that the function has."""
        return min(self.lefts) if self.lefts else None, min(self.rights) if self.rights else None


def read(mask_function: Callable[..., Any]) -> Rule | None:
    """Return the function's rule, with at most one chunk and one table of sequences, or None."""
    symbols = [_Symbol(name) for name in ("batch", "head", "query", "key")]
    try:
        with _RecordLookups():
            formula = mask_function(*symbols).formula
    except Exception:  # it does something that a symbol cannot; a real fault shows when it is run
        return None
    rule = Rule()
    if not _add(rule, formula) or len(rule.chunks) > 1:
        return None
    positions = rule.positions[0] if rule.positions else None
    if any(each is not positions for each in rule.positions):
        return None
    # transformers looks up positions exactly when it has found packed sequences in them. Each is
    # then one run of tokens, whose positions rise by ones. Another table of numbers need not be so.
    return rule if len(rule.sequences) == (0 if positions is None else 1) else None


def _add(rule: Rule, formula: Any) -> bool:
    """Add the formula's conditions to the rule, and say whether all of them are known."""
    match formula:
        case ("and", first, second):
            return _add(rule, first) and _add(rule, second)
        case ("or", ("never",), other):
            return _add(rule, other)
        case ("or", other, ("and", _, ("ge", ("lookup", blocks, "batch", "query"), 0))):
            # Images see themselves whole. Text has negative numbers, and there may be only text.
            return is_readable() and bool((blocks < 0).all()) and _add(rule, other)
        case ("always",):
            return True
        case ("ge", query, 0):
            return _is(rule, query, "query")
        case ("le", ("abs", ("sub", query, key)), size) if _is_size(size, least=0):
            rule.lefts.append(size)
            rule.rights.append(size)
        case ("le", key, query):
            rule.rights.append(0)
        case ("gt", key, ("sub", query, size)) if _is_size(size, least=1):
            rule.lefts.append(size - 1)
        case ("eq", ("lookup", table, "batch", "query"), ("lookup", same, "batch", "key")):
            rule.sequences.append(table)
            return table is same
        case (
            "eq",
            ("floordiv", ("sub", key, ("lookup", origin, "batch")), size),
            ("floordiv", ("sub", query, ("lookup", same, "batch")), same_size),
        ) if origin is same and _is_size(size, least=1) and size == same_size:
            rule.chunks.append((size, origin))
        case _:
            return False
    return _is(rule, query, "query") and _is(rule, key, "key")


def _is(rule: Rule, formula: Any, index: str) -> bool:
    """Say whether the formula is that index, or its entry in a table of positions."""
    match formula:
        case ("lookup", table, "batch", name):
            rule.positions.append(table)
            return isinstance(name, str) and name == index
    rule.positions.append(None)
    return isinstance(formula, str) and formula == index


def _is_size(value: Any, least: int) -> bool:
    return isinstance(value, int) and value >= least


def _recorded(name: str) -> Callable[..., "_Symbol"]:
    return lambda *operands: _Symbol((name, *map(_formula_of, operands)))


def _formula_of(value: Any) -> Any:
    if isinstance(value, _Symbol):
        return value.formula
    if not isinstance(value, int):
        raise TypeError(f"a formula cannot hold a {type(value).__name__}")
    return value


class _Symbol:
    """Stands for a tensor of indices, or for what a mask function has made of some."""

    device = None

    def __init__(self, formula: Any) -> None:
        self.formula = formula

    __and__, __or__, __abs__ = _recorded("and"), _recorded("or"), _recorded("abs")
    __le__, __ge__, __gt__ = _recorded("le"), _recorded("ge"), _recorded("gt")
    __sub__, __floordiv__ = _recorded("sub"), _recorded("floordiv")
    __eq__ = _recorded("eq")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to branch on")

    def new_ones(self, size: Any, dtype: Any) -> "_Symbol":
        return _Symbol(("always",))

    def new_zeros(self, size: Any, dtype: Any) -> "_Symbol":
        return _Symbol(("never",))

    def to(self, device: None) -> "_Symbol":
        if device is not None:
            raise TypeError("a symbol cannot be converted")
        return self


class _RecordLookups(TorchFunctionMode):
    """Makes `tensor[symbol, symbol]` a symbol."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            raise TypeError("a formula can only index a tensor")
        table, index = args
        indices = index if isinstance(index, tuple) else (index,)
        return _Symbol(("lookup", table, *map(_formula_of, indices)))
