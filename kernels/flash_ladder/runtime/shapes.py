"""Check that a call's tensors belong together, without reading any of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from flash_ladder.abi import DESCALES
from flash_ladder.errors import UnsupportedError
from flash_ladder.ladder import VARLEN
from flash_ladder.mods.program import Program
from flash_ladder.runtime.options import UNBOUNDED

MOST_ROWS = UNBOUNDED // 2  # kernels add a few lengths together in int32


class Meta(NamedTuple):
    """All that planning may know of a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def check_kinds(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense torch.Tensor, not {type(tensor).__name__}")


def check(q: Meta, k: Meta, v: Meta, tables: dict[str, Meta]) -> int:
    """Raise unless the tensors and tables fit together. Returns how many sequences there are."""
    for name, tensor in {"k": k, "v": v, **tables}.items():
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}: use one device")
        if name in "kv" and tensor.dtype not in (q.dtype, torch.float8_e4m3fn):
            raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}: use one dtype")
    if k.dtype != v.dtype:
        raise UnsupportedError(f"k is {k.dtype} but v is {v.dtype}: quantize both or neither")

    batch = _sequences("q", q, tables)
    batch_k = _paged_sequences(k, tables) if "page_table" in tables else _sequences("k", k, tables)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"k {tuple(k.shape)} and v {tuple(v.shape)} must agree in all but the head dim"
        )
    if batch != batch_k:
        holder = "page_table" if "page_table" in tables else "k"
        raise ValueError(f"q has batch {batch} but {holder} has {batch_k}: they must be equal")
    (heads, dim), (heads_kv, dim_k) = q.shape[-2:], k.shape[-2:]
    if dim != dim_k:
        raise ValueError(f"q has head dim {dim} but k has {dim_k}: they must be equal")
    if heads_kv == 0 or heads % heads_kv:
        raise ValueError(
            f"q's {heads} heads must be a multiple of k's {heads_kv} "
            "(the layout is (batch, seqlen, heads, dim))"
        )
    sink = tables.get("sink")
    if sink and (sink.shape != (heads,) or not sink.dtype.is_floating_point):
        raise ValueError(
            f"sink must hold a float for each of {heads} heads, "
            f"but is {sink.dtype} of shape {tuple(sink.shape)}"
        )
    if lists := tables.get("key_indices"):
        _check_lists(lists, (*q.shape[:-2], heads_kv))
    for name in sorted(tables.keys() & set(DESCALES)):
        shape, dtype, _ = tables[name]
        if (shape.numel() != 1 and shape != (batch, heads_kv)) or not dtype.is_floating_point:
            raise ValueError(
                f"{name} must be one float, or one for each of (batch, heads_kv) = "
                f"({batch}, {heads_kv}), but is {dtype} of shape {tuple(shape)}"
            )
    return batch


def _check_lists(lists: Meta, front: tuple[int, ...]) -> None:
    if lists.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"key_indices must be of int32 or int64, not {lists.dtype}")
    if lists.shape[:-1] != front:
        raise ValueError(
            f"key_indices has shape {tuple(lists.shape)}, not ({', '.join(map(str, front))}, k): "
            "it is q's rows, then the KV heads, then the list"
        )


def check_captured(
    program: Program, captured: list[Meta], q: Meta, lengths: dict[str, int], batch: int
) -> None:
    """Check the mods' tensors, and a block mask against the `lengths` that the host knows."""
    for tensor in captured:
        if tensor.device != q.device:
            raise ValueError(f"a mod or block_mask is on {tensor.device} but q is on {q.device}")
    if any(tensor.shape.numel() == 0 for tensor in captured):
        raise ValueError("a mod reads an empty tensor, or block_mask has no blocks")
    if program.blocks is None:
        return
    (counts, *_), made_for = captured[len(program.tables) :], captured[-1].shape[:2]
    found, needed = tuple(counts.shape[:-1]), (batch, q.shape[-2])
    if len(found) != 2 or any(a not in (1, b) for a, b in zip(found, needed, strict=True)):
        raise ValueError(f"block_mask has (batch, heads) = {found}, but the call has {needed}")
    by_side = zip(("q", "k"), program.blocks, captured[len(program.tables) :: 4], strict=False)
    for (side, size, counts), most in zip(by_side, made_for, strict=True):
        if (most := min(most, counts.shape[-1] * size)) < lengths.get(side, 0):
            raise ValueError(
                f"block_mask was made for {most} rows of {side}, but the call has {lengths[side]}"
            )


def _paged_sequences(k: Meta, tables: dict[str, Meta]) -> int:
    table = tables["page_table"]
    if "cu_seqlens_k" in tables:
        raise ValueError("k cannot be both packed and paged: give seqused_k, not cu_seqlens_k")
    if table.dtype not in (torch.int32, torch.int64) or len(table.shape) != 2:
        raise TypeError(
            "page_table must be (batch, pages_per_sequence), of int32 or int64, "
            f"but is {table.dtype} of shape {tuple(table.shape)}"
        )
    if len(k.shape) != 4:
        raise ValueError(
            "with page_table, k must be (pages, page_size, heads, dim), "
            f"but its shape is {tuple(k.shape)}"
        )
    return _sequences("k", k._replace(shape=torch.Size((table.shape[0], *k.shape[1:]))), tables)


def _sequences(side: str, tensor: Meta, tables: dict[str, Meta]) -> int:
    offsets, used = tables.get(f"cu_seqlens_{side}"), tables.get(f"seqused_{side}")
    for name, table in ((f"cu_seqlens_{side}", offsets), (f"seqused_{side}", used)):
        if table and (table.dtype not in (torch.int32, torch.int64) or len(table.shape) != 1):
            raise TypeError(
                f"{name} must be a vector of int32 or int64, "
                f"but is {table.dtype} of shape {tuple(table.shape)}"
            )
    if len(tensor.shape) != (3 if offsets else 4):
        raise ValueError(
            f"{side} must be (batch, seqlen, heads, dim), or (tokens, heads, dim) with "
            f"cu_seqlens_{side}, but its shape is {tuple(tensor.shape)}"
        )
    batch = offsets.shape[0] - 1 if offsets else tensor.shape[0]
    if batch < 0:
        raise ValueError(f"cu_seqlens_{side} is empty: it needs batch + 1 entries, from 0")
    if used and used.shape[0] != batch:
        raise ValueError(f"seqused_{side} has {used.shape[0]} entries for {batch} sequences")
    # Varlen kernels number the rows of all sequences together.
    rows = tensor.shape[-3] * (batch if tables.keys() & set(VARLEN) and not offsets else 1)
    if rows >= MOST_ROWS:
        raise ValueError(f"{side} has {rows} rows, and must have under {MOST_ROWS}")
    return batch
