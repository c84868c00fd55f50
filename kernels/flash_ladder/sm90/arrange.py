"""Put a tile of e4m3 V in the form that WGMMA takes: a row for each dim, its keys contiguous.

WGMMA reads 16-bit operands either way round, but 8-bit ones only along the mode that it sums over.

It also wants P in runs of four keys to a thread, where S came in runs of two. Rather than move P
between threads, V's keys are put in the order that P is in, which a sum does not mind:

    place in V's row    0  1  2  3    4  5  6  7    8  9 10 11   12 13 14 15
    key                 0  1  8  9    2  3 10 11    4  5 12 13    6  7 14 15
    lane of the quad    0             1             2             3

Of every 16 rows, the even dims come first. `bytewise.in_order` undoes that in O.
"""

import itertools

import cutlass
from cutlass import Int32, cute

from flash_ladder.common import bytewise, fragments, moves, shared_memory
from flash_ladder.common.shared_memory import rows_of

WARPS = 2


def transpose(V: cute.Tensor, target: cute.Tensor, warp: Int32) -> None:
    """One warp's half of a tile that is keys by dims. Each thread's bytes stay with it."""
    V, target = (shared_memory.recast(each, cutlass.Float16) for each in (V, target))
    keys, dims = cute.size(V, mode=[0]) // WARPS, cute.size(target, mode=[0])
    mine = rows_of(V, keys, warp)
    my_target = cute.local_tile(target, (dims, keys // 2), (0, warp))
    for down, chunk in itertools.product(range(keys // 32), range(dims // 32)):
        pair = [bytewise.values(rows_of(mine, 16, 2 * down + i), chunk) for i in range(2)]
        for half in range(2):
            block = fragments.allocate(16, cutlass.Float16)
            words = cute.recast_tensor(fragments.flat(block), Int32)
            for i, each in enumerate(pair):
                words[2 * i], words[2 * i + 1] = bytewise.even_and_odd(each[half, 0], each[half, 1])
            place = cute.local_tile(my_target, (16, 16), (2 * chunk + half, down))
            moves.store(block, place, by=moves.stmatrix)


def reorder(V: cute.Tensor, target: cute.Tensor, warp: Int32) -> None:
    """The same for a tile that is dims by keys already. A thread takes 16 keys at a time."""
    V, target = (shared_memory.recast(each, Int32) for each in (V, target))
    down, across = 4 * warp + (cute.arch.lane_idx() >> 3), cute.arch.lane_idx() & 7
    old, new = (cute.make_rmem_tensor((1, 4), Int32) for _ in range(2))
    for first, odd in itertools.product(range(0, cute.size(V, mode=[0]), 16), range(2)):
        cute.autovec_copy(cute.local_tile(V, (1, 4), (first + 2 * down + odd, across)), old)
        for i, half in itertools.product(range(2), range(2)):
            new[2 * i + half] = Int32(cute.arch.prmt(old[i], old[i + 2], (0x5410, 0x7632)[half]))
        cute.autovec_copy(new, cute.local_tile(target, (1, 4), (first + 8 * odd + down, across)))


def quantize(S: cute.Tensor) -> cute.Tensor:
    """A fragment of P in e4m3, as a left operand whose keys are in that order."""
    rows, columns = fragments.shape(S)
    words = cute.make_rmem_tensor((rows, columns // 4), Int32)
    for r, run in itertools.product(range(rows), range(columns // 4)):
        words[r, run] = bytewise.packed([S[r, 4 * run + i] for i in range(4)])
    return cute.recast_tensor(fragments.flat(words), cutlass.Float8E4M3FN)
