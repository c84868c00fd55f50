"""Turn a call's `score_mod`, `mask_mod` and `block_mask` into a `program`, and its tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.mods import operations
from flash_ladder.mods.program import BLOCK_MASK, INPUTS
from flash_ladder.mods.symbols import Symbol, Tape, dtype_name, is_one

LEAST_BLOCK = 128  # every tile must lie within one block


class TracedMods(NamedTuple):
    program: str
    tensors: list[Tensor]
    """The program's tables, and then a block mask's lists and lengths."""


@torch_internals.disable_dynamo
def trace(
    device: torch.device | str,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
) -> TracedMods:
    """Trace these once, for `attention(..., mods=...)` on that device.

    `attention` otherwise traces them on every call, which takes host time and is a graph break
    under `torch.compile`. Captured tensors are kept, not copied, so they can be changed in place,
    and those that require grad get a gradient from each call.
    """
    tape = Tape(torch.empty(0, device=device).device, operations.perform)
    score, *indices = [tape.write("input", "float" if n == "score" else "int", n) for n in INPUTS]
    results, derivatives, lines, lists = {}, {}, [], []

    if score_mod is not None:
        changed = _run(tape, "score_mod", score_mod, [score.as_variable(), *indices], "float")
        results["score"], slopes = changed, dict(changed.slopes)
        if not is_one(slope := slopes.pop(score.place, 0.0)):
            results["slope"] = tape.lift(slope, "float")
        derivatives = {read: tape.lift(slope, "float") for read, slope in slopes.items()}
    if mask_mod is not None:
        results["mask"] = _run(tape, "mask_mod", mask_mod, indices, "bool")
    if block_mask is not None:
        lines.append("blocks {} {}".format(*_block_size(block_mask)))
        results["block_mask"] = _run(tape, "block_mask", block_mask.mask_mod, indices, "bool")
        lists = _lists(block_mask)

    with torch.enable_grad():  # a later call may want a gradient, even if this one does not
        tables = [t if t.ndim else t.to(tape.device)[None] for t in tape.tables]
    lines += [f"table {dtype_name(table)} {table.ndim}" for table in tables]
    lines += list(tape.steps)
    lines += [f"result {name} {symbol.place}" for name, symbol in results.items()]
    lines += [f"derivative {read} {symbol.place}" for read, symbol in derivatives.items()]
    return TracedMods(";".join(lines), tables + lists) if results else TracedMods("", [])


def _run(
    tape: Tape, name: str, mod: Callable[..., Any], arguments: list[Symbol], kind: str
) -> Symbol:
    if not callable(mod):
        raise TypeError(f"{name} must be a function, not a {type(mod).__name__}")
    tape.mod = name
    result = mod(*arguments)
    if not isinstance(result, (Symbol, Tensor, int, float)):
        raise TypeError(f"{name} must return one number, not {type(result).__name__}")
    return tape.lift(result, kind)


def _block_size(block_mask: Any) -> tuple[int, int]:
    if not hasattr(block_mask, "kv_indices"):
        kind = type(block_mask).__name__
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, not a {kind}")
    queries, keys = block_mask.BLOCK_SIZE
    if queries % LEAST_BLOCK or keys % LEAST_BLOCK:
        raise UnsupportedError(
            f"block_mask has blocks of {queries} by {keys}, "
            f"and the kernels need multiples of {LEAST_BLOCK}, which is the default"
        )
    return queries, keys


def _lists(mask: Any) -> list[Tensor]:
    """The mask's tensors, as `BLOCK_MASK` lists them. Those that it lacks are made here."""
    if mask.q_indices is None:
        by_row = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        mask = type(mask).from_kv_blocks(*by_row, mask.BLOCK_SIZE, mask.mask_mod, mask.seq_lengths)
    found = {name: getattr(mask, name) for name in BLOCK_MASK}
    for side in ("kv", "q"):
        if found[f"full_{side}_num_blocks"] is None:
            found[f"full_{side}_num_blocks"] = torch.zeros_like(found[f"{side}_num_blocks"])
            found[f"full_{side}_indices"] = found[f"{side}_indices"]
    # The lengths that it was made for travel as a tensor's shape, so they are not compiled in.
    zero = mask.kv_num_blocks.new_zeros((), dtype=torch.int32)
    return list((found | {"seq_lengths": zero.expand(*mask.seq_lengths, 1)}).values())
