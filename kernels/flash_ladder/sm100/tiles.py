"""Tile shapes for SM100. An MMA is 128 rows tall, and softmax works on blocks of 16 of them."""

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.sm100.registers import is_crowded


def teaching(spec: Spec) -> Config:
    return Config(spec, tile_q=128, tile_k=128)


def forward(spec: Spec) -> Config:
    """Two Q tiles, unless they would straddle a block mask's blocks, and as much K and V as fits.

    A softmax thread holds as many scores as a step has keys. Mods and dropout leave room for 64.
    """
    straddles = spec.program.blocks and spec.program.blocks[0] % 256
    tile_k = 64 if is_crowded(spec) else 128
    slots = 4 if max(spec.head_dim, spec.head_dim_v) <= 64 else 256 // tile_k
    return Config(spec, tile_q=128 if straddles else 256, tile_k=tile_k, slots=slots).lazy()


def forward_2cta(spec: Spec) -> Config:
    """The tiles are the pair's. A CTA holds half of each K and V, so it has room for more slots."""
    return Config(spec, tile_q=512, tile_k=128, slots=4).lazy()


def backward(spec: Spec) -> Config:
    """`slots` is for dO: Q is needed a step longer, and always has two.

    Past dim 128, dK takes so much of TMEM that only 64 queries' S and dP fit beside it.
    """
    is_wide = spec.head_dim > 128
    slots = 2 if is_wide or spec.head_dim_v <= 64 else 1
    return Config(spec, tile_q=64 if is_wide else 128, tile_k=128, slots=slots)


def backward_2cta(spec: Spec) -> Config:
    """The tiles are the pair's, so each CTA has 128 keys."""
    return Config(spec, tile_q=128, tile_k=256, slots=128 // spec.head_dim)
