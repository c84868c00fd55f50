"""Raise for the bad table entries that kernels have reported through `features.bad_tables`."""

import ctypes
import functools

import torch

from flash_ladder.abi import NAN_ROW_BYTES, NAN_ROW_OFFSET, REPORTED_TABLES, Address
from flash_ladder.errors import BadTableError

_OFFSETS = "{table}[{place}] is {entry}, but offsets must rise from 0 to at most the rows of "
_LENGTHS = "{table}[{place}] is {entry}, but must be from 0 to the rows that the sequence has in "
_READ = "{table} read index {entry} of a tensor whose size there is {place}"
_MESSAGES = {
    "cu_seqlens_q": _OFFSETS + "q",
    "cu_seqlens_k": _OFFSETS + "k",
    "seqused_q": _LENGTHS + "q",
    "seqused_k": _LENGTHS + "k (flash_attn_with_kvcache calls it cache_seqlens)",
    "page_table": "{table}[{place}] names page {entry}, which the cache does not have",
    "cache_seqlens": "{table}[{place}] is {entry}, and the new tokens do not fit after that",
    "cache_batch_idx": "{table}[{place}] is {entry}, which is not a row of the cache",
    "cu_seqlens_k_new": _OFFSETS + "the new k",
    "block_mask": "{table} was made for fewer rows than the {entry} of sequence {place}",
    "score_mod": _READ,
    "mask_mod": _READ,
    "seqused_k_new": _LENGTHS + "the new k",
    "rotary_cos": "{table} has no row for position {entry}, which sequence {place} needs",
    "key_indices": "{table} names key {entry}, which sequence {place} does not have",
}

_Log = ctypes.c_uint64 * len(REPORTED_TABLES)
_EMPTY = bytes(_Log())
_log = _Log()  # until some kernel needs the real one


@functools.cache
def _pinned() -> torch.Tensor:
    global _log
    size = NAN_ROW_OFFSET + NAN_ROW_BYTES
    memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    memory[NAN_ROW_OFFSET:] = 255
    _log = _Log.from_address(memory.data_ptr())
    return memory


def log_address() -> Address:
    """Where kernels write their notes. Every GPU reaches pinned memory at the host's address."""
    return Address(_pinned().data_ptr())


def raise_bad_tables() -> None:
    """Raise `BadTableError` if a kernel has found a bad entry since this last raised.

    Every call of `attention` starts with this. It does not wait for the GPU, so to learn of all
    the calls so far, or of a CUDA graph's replays, synchronize first.
    """
    if bytes(_log) == _EMPTY:
        return
    causes = []
    for slot, table in enumerate(REPORTED_TABLES):
        if note := _log[slot]:
            _log[slot] = 0
            place, entry = (note >> 32) - 1, ctypes.c_int32(note).value
            causes.append(_MESSAGES[table].format(table=table, place=place, entry=entry))
    if causes:  # else another thread has taken them
        raise BadTableError(f"in an earlier call, {'; '.join(causes)}. The rows concerned got NaN.")
