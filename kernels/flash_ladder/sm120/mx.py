"""The block-scaled MMA: e4m3 by e4m3, with a power of two for every 32 elements of a row.

The left operand, Q or P, gets real scales. The KV cache has none, so the right operand's are all 1.
"""

import functools
import itertools
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import fp8
from flash_ladder.hardware import fragments
from flash_ladder.hardware.fragments import columns_from

_ONE = 127  # ue8m0 is an fp32 exponent, and nothing else
_FOUR_ONES = 0x38383838  # in e4m3


class Block(NamedTuple):
    """A thread's share of a quantized block of 16 rows by 32 columns."""

    words: list[Int32]
    """Its first four columns of both rows, then its last four."""
    scales: list[Int32]
    """A ue8m0 scale for each of its two rows."""


def quantize(fragment: cute.Tensor) -> list[Block]:
    """Quantize a fragment to e4m3, with a scale for every 32 columns of each row."""
    width = fragments.tile_shape(fragment)[1]
    return [_quantize(columns_from(fragment, column, 32)) for column in range(0, width, 32)]


def _quantize(block: cute.Tensor) -> Block:
    words, scales = {}, []
    for r in range(2):
        values = [Float32(block[r, c]) for c in range(8)]
        largest = functools.reduce(cute.arch.fmax, map(cute.math.abs, values))
        scales.append(_scale_for(fragments.across_quad(largest, cute.arch.fmax)))
        inverse = _as_float(2 * _ONE - scales[r])
        for half in range(2):
            words[half, r] = fp8.packed(
                [value * inverse for value in values[4 * half : 4 * half + 4]]
            )
    return Block([words[place] for place in sorted(words)], scales)


def _scale_for(largest: Float32) -> Int32:
    """The least power of two that brings `largest` down to e4m3's 448, which is 1.75 * 2 ** 8.

    The sum carries into the exponent just if the mantissa is above 1.75.
    """
    return cutlass.max(((largest.bitcast(Int32) + 0x1FFFFF) >> 23) - 8, Int32(0))


def _as_float(scale: Int32) -> Float32:
    return (scale << 23).bitcast(Float32)


def add_QK(cfg: Config, S: cute.Tensor, Q: list[Block], K: cute.Tensor) -> None:
    """`S += Q @ K.T`, for one block of 16 keys."""
    for chunk, a in enumerate(Q):
        words = fp8.keys(K, chunk)
        for half in range(2):
            _mma(cfg, columns_from(S, 8 * half, 8), a, [words[half, 0], words[half, 1]])


def add_PV(cfg: Config, O: cute.Tensor, P: list[Block], V: list[cute.Tensor]) -> None:
    """`O += P @ V`, for a whole tile. O's last 8 columns are for a V of ones: they sum P's rows."""
    width = fragments.tile_shape(O)[1] - 8
    for i, a in enumerate(P):
        for chunk in range(width // 32):
            pair = [fp8.values(block, chunk) for block in V[2 * i : 2 * i + 2]]
            for half, odd in itertools.product(range(2), range(2)):
                b = [fp8.even_and_odd(words[half, 0], words[half, 1])[odd] for words in pair]
                _mma(cfg, columns_from(O, 32 * chunk + 16 * half + 8 * odd, 8), a, b)
        _mma(cfg, columns_from(O, width, 8), a, [_in_register(_FOUR_ONES)] * 2)


def _in_register(constant: int) -> Int32:
    """Put a constant in a register, since an MMA takes no immediates."""
    return cute.arch.inline_ptx(
        f"mov.b32 {{$w0}}, {constant};", write_only_types=[Int32], has_side_effects=False
    )


_OPERANDS = (
    "{{$w0}, {$w1}, {$w2}, {$w3}}, {{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}},"
    " {{$r6}, {$r7}, {$r8}, {$r9}}"
)


def _mma(cfg: Config, D: cute.Tensor, a: Block, b: list[Int32]) -> None:
    """`D += a @ b`, 16 by 8 by 32."""
    d = fragments.flat(D)
    mma = _scaled_afterwards if cfg.spec.arch == "sm_90a" else _block_scaled
    for i, value in enumerate(mma(a, b, [d[i] for i in range(4)])):
        d[i] = value


def _block_scaled(a: Block, b: list[Int32], c: list[Float32]) -> list[Float32]:
    """`a @ b + c`, by the block-scaled `mma.sync`.

    Each scale comes with `{byte, thread}` selectors (PTX ISA, "Block Scaling for mma.sync"). With
    {0, 0}, A's scales are the low bytes of lanes 0 and 1 of each quad, and B's of lane 0. Lane 0
    gives the quad's upper row and lane 1 the row 8 below, as in CUTLASS's SFALayout.
    """
    my_scale = Int32(cutlass.select_(cute.arch.lane_idx() & 1 == 1, a.scales[1], a.scales[0]))
    return cute.arch.inline_ptx(
        "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
        f".f32.e4m3.e4m3.f32.ue8m0 {_OPERANDS}, {{$r10}}, {{0, 0}}, {{$r11}}, {{0, 0}};",
        write_only_types=[Float32] * 4,
        read_only_args=[*a.words, *b, *c, my_scale, _in_register(_ONE)],
    )


def _scaled_afterwards(a: Block, b: list[Int32], c: list[Float32]) -> list[Float32]:
    """Hopper's stand-in: a plain e4m3 MMA. It covers one block, so the scales can come after it."""
    product = cute.arch.inline_ptx(
        f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {_OPERANDS};",
        write_only_types=[Float32] * 4,
        read_only_args=[*a.words, *b, *[Float32(0.0)] * 4],
    )
    return [cute.math.fma(product[i], _as_float(a.scales[i // 2]), c[i]) for i in range(4)]
