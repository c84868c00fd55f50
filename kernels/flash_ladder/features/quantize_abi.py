"""What the host and the `quantize` kernel must agree on. Like `abi`, it imports without the DSL."""

from typing import NamedTuple

from flash_ladder.abi import Address

THREADS = 256
VECTOR = 8  # columns of a row that a thread takes: one load of 16 bytes
STEPS = 8  # rows of a chunk that a thread takes. All of their loads are in flight at once.
WIDEST = 32 * VECTOR  # a row is rotated by shuffles, so it must fit in a warp


def lanes(dim: int) -> int:
    """How many neighbouring lanes share a row. It is a power of two, so the last may be idle."""
    return 1 << (dim // VECTOR - 1).bit_length()


def chunk_rows(dim: int) -> int:
    return STEPS * THREADS // lanes(dim)


def slots(rows: int, dim: int, packed_sequences: int | None) -> int:
    """How many chunks cover one head of `rows`. Each sequence gets at least one of its own."""
    if packed_sequences is None:
        return max(-(-rows // chunk_rows(dim)), 1)
    return rows // chunk_rows(dim) + packed_sequences


class OperandScalars(NamedTuple):
    """What goes with each of Q, K and V. `features.quantize` says what each one is."""

    slots: int
    cu_seqlens: Address
    seqused: Address
    descale: Address
    semaphores: Address
    peaks: Address


class QuantizeScalars(NamedTuple):
    """The numbers that the three share."""

    batch: int
    sm_count: int
    rotate: int
    k_mean: Address
    k_sums: Address
    tickets: Address
    error_log: Address
