"""`bias` and `chunk`, which reach the kernels as mods. All of this can be traced by dynamo."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.ladder import MODS
from flash_ladder.mods import built_in, joining
from flash_ladder.mods.tracing import TracedMods
from flash_ladder.runtime import plan, tensors
from flash_ladder.runtime.options import (
    AS_MODS,
    TABLES,
    UNBOUNDED,
    Tables,
    mods_of,
    parse,
    window_of,
)

Given = dict[str, Any]
"""The keywords of a call."""


def lower(q: Tensor, k: Tensor, v: Tensor, given: Given) -> Given:
    """The same call, with `bias` and `chunk` turned into mods."""
    if all(name not in given for name in AS_MODS):
        return given
    bias, chunk = given.get("bias"), given.get("chunk")
    given = {name: value for name, value in given.items() if name not in AS_MODS}
    if bias is not None:
        if not isinstance(bias, Tensor) or not bias.is_floating_point():
            kind = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
            raise TypeError(f"bias must be a tensor of floats, not {kind}")
        given = with_pairs("bias", bias, q, k, v, given)
    if chunk not in (None, 0):
        given = with_chunk(chunk, diagonals(q, k, v, given), k, given)
    return given


def with_mod(name: str, mod: TracedMods, k: Tensor, given: Given) -> Given:
    """Put the mod that stands for the argument `name` ahead of any that the call has."""
    if given.get("num_splits") not in (None, 1):
        raise UnsupportedError(f"no stage takes {name} with num_splits")
    others = {each: value for each, value in given.items() if each not in MODS}
    return others | {"mods": joining.join(mod, mods_of(given, k.device))}


def with_pairs(name: str, table: Tensor, q: Tensor, k: Tensor, v: Tensor, given: Given) -> Given:
    """Add a bias or a boolean mask, which broadcasts to `(batch, heads, seqlen_q, seqlen_k)`."""
    if table.device != q.device:
        raise ValueError(f"{name} is on {table.device} but q is on {q.device}: use one device")
    tables = _checked_tables(q, k, v, given)
    front = _batch(q, tables), q.shape[-2]
    # A length that only the device knows is checked there, as any index of a mod is.
    queries = q.shape[1] if tables.cu_seqlens_q is None else None
    keys = k.shape[1] if tables.cu_seqlens_k is None and tables.page_table is None else None
    shape, wanted = (1,) * (4 - table.ndim) + tuple(table.shape), (*front, queries, keys)
    if table.ndim > 4 or any(
        b is not None and a != 1 and a != b for a, b in zip(shape, wanted, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in wanted)
        raise ValueError(
            f"{name} has shape {tuple(table.shape)}, which does not broadcast to "
            f"(batch, heads, seqlen_q, seqlen_k) = ({sizes})"
        )
    is_followed = "result score" in mods_of(given, k.device).program
    return with_mod(name, built_in.by_pair(_rows(table.view(shape)), is_followed), k, given)


def _rows(table: Tensor) -> Tensor:
    """The table with contiguous rows, and with no repeats unless each is owed its own gradient."""
    if not (table.requires_grad and torch.is_grad_enabled()):
        table = table[tuple(slice(None) if step else slice(1) for step in table.stride())]
    return table if table.stride(3) == 1 else table.contiguous()


def with_chunk(
    size: Any, diagonal: Tensor, k: Tensor, given: Given, first_key: Tensor | None = None
) -> Given:
    """Add chunks. A chunk lies within a window, which is what lets the kernels skip tiles."""
    if isinstance(size, bool) or not isinstance(size, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"chunk must be an int, not {type(size).__name__}")
    if (size := min(operator.index(size), UNBOUNDED)) < 1:
        raise ValueError(f"chunk must be positive, or 0 or None for off, not {size}")
    window = tuple(min(side, size - 1) for side in window_of(given.get("window")))
    return with_mod("chunk", built_in.chunks(size, diagonal, first_key), k, given) | {
        "window": window
    }


def diagonals(q: Tensor, k: Tensor, v: Tensor, given: Given) -> Tensor:
    """For each sequence, the key that lines up with its first query."""
    tables = _checked_tables(q, k, v, given)
    zeros = q.new_zeros(_batch(q, tables), dtype=torch.int32)
    if given.get("align") == "top_left":
        return zeros
    pages = 1 if tables.page_table is None else tables.page_table.shape[1]
    keys = lengths(k.shape[1] * pages, tables.cu_seqlens_k, tables.seqused_k)
    return zeros + (keys - lengths(q.shape[1], tables.cu_seqlens_q, tables.seqused_q))


def lengths(whole: int, offsets: Tensor | None, used: Tensor | None = None) -> Tensor | int:
    """Each sequence's length, from whichever of the three says it."""
    if used is not None:
        return tensors.indices(used)
    return whole if offsets is None else tensors.indices(offsets.diff())


def _checked_tables(q: Tensor, k: Tensor, v: Tensor, given: Given) -> Tables:
    tables, _ = parse(
        None, {name: given[name] for name in TABLES if name in given and name != "seed"}
    )
    if not torch.compiler.is_compiling():  # there sizes may depend on data, so the launch checks
        plan.result_shapes(q, k, v, tables)
    return tables


def _batch(q: Tensor, tables: Tables) -> int:
    return q.shape[0] if tables.cu_seqlens_q is None else tables.cu_seqlens_q.shape[0] - 1
