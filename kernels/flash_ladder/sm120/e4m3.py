"""GEMMs on blocks of an e4m3 cache, which are widened to fp16 on their way to the MMA.

That takes one instruction for two elements, where bf16 would take four. So Q and P are fp16 too,
whatever the caller's dtype.
"""

import functools

import cutlass
from cutlass import Float8E4M3FN, Float16, Float32, Int32, cute

from flash_ladder.features import fp8
from flash_ladder.hardware import copy, fragments
from flash_ladder.hardware.fragments import columns_from

_BIAS = 127  # of an exponent, in bf16 as in fp32
_TOP = 14  # Q is brought up to this power of two. fp16 ends just below 2 ** 16.


def ones() -> cute.Tensor:
    """A scale factor of 1 for each of a thread's two rows."""
    scales = cute.make_rmem_tensor(2, Float32)
    scales.fill(1.0)
    return scales


def in_fp16(Q: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    """Convert Q to fp16. Returns it, and for each row the power of two that undoes its scaling.

    A bf16 row is scaled so that its largest element is about 2 ** 14. A bf16 has fewer digits than
    an fp16, so only elements that are 2 ** 31 times smaller than that lose any.
    """
    scales = ones()
    if Q.element_type is Float16:
        return Q, scales
    result = cute.make_rmem_tensor(Q.layout, Float16)
    old, new = map(_pairs, (Q, result))
    columns = range(cute.size(old, mode=[1]))
    for r in range(2):
        fields = (old[r, c] >> shift & 255 for c in columns for shift in (7, 23))
        largest = fragments.across_quad(functools.reduce(cutlass.max, fields), cutlass.max)
        exponent = cutlass.max(largest - _TOP, Int32(1))
        factor, scales[r] = ((e << 23).bitcast(Float32) for e in (2 * _BIAS - exponent, exponent))
        for c in columns:
            new[r, c] = _scaled_to_fp16(old[r, c], factor)
    return result, scales


def _pairs(fragment: cute.Tensor) -> cute.Tensor:
    """View a 16-bit fragment as 32-bit words. Singly, its numbers would take a register each."""
    first = cute.recast_ptr(fragment.iterator, dtype=Int32)
    return cute.make_tensor(first, (2, cute.size(fragment) // 4))


def _scaled_to_fp16(pair: Int32, factor: Float32) -> Int32:
    low, high = (half.bitcast(Float32) * factor for half in (pair << 16, pair >> 16 << 16))
    return cute.arch.inline_ptx(
        "cvt.rn.f16x2.f32 {$w0}, {$r0}, {$r1};",
        write_only_types=[Int32],
        read_only_args=[high, low],
        has_side_effects=False,
    )


def add_QK(S: cute.Tensor, Q: cute.Tensor, K: cute.Tensor) -> None:
    """`S += Q @ K.T`, for one block of 16 keys."""
    for chunk in range(fragments.tile_shape(Q)[1] // 32):
        words = fp8.keys(K, chunk)
        for half in range(2):
            b = _widened([words[0, half], words[1, half]])
            _mma(S, columns_from(Q, 32 * chunk + 16 * half, 16), b)


def add_PV(O: cute.Tensor, P: cute.Tensor, V: cute.Tensor) -> None:
    """`O += P @ V`, for one block of 16 keys. O's columns are out of order until `fp8.in_order`."""
    for chunk in range(fragments.tile_shape(O)[1] // 32):
        words = fp8.values(V, chunk)
        for half in range(2):
            b = _widened(fp8.even_and_odd(words[half, 0], words[half, 1]))
            _mma(columns_from(O, 32 * chunk + 16 * half, 16), P, b)


def _widened(words: list[Int32]) -> cute.Tensor:
    """Convert eight e4m3 to fp16, which is exact."""
    narrow, wide = cute.make_rmem_tensor(2, Int32), cute.make_rmem_tensor(((2, 2), 2), Float16)
    narrow[0], narrow[1] = words
    fragments.flat(wide).store(cute.recast_tensor(narrow, Float8E4M3FN).load().to(Float16))
    return wide


def _mma(D: cute.Tensor, A: cute.Tensor, b: cute.Tensor) -> None:
    """`D += A @ b` on registers, 16 by 16 by 16."""
    d = cute.make_tensor(D.iterator, ((2, 2), 1, 2))
    cute.gemm(copy.warp_mma(A.element_type), d, copy.as_operand(A)[None, None, 0], b, d)
