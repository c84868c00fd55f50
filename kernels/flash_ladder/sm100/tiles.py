"""Tile shapes for SM100. An MMA is 128 rows tall, and softmax works on blocks of 16 of them."""

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config


def teaching(spec: Spec) -> Config:
    return Config(spec, tile_q=128, tile_k=128)


def forward(spec: Spec) -> Config:
    """Two Q tiles, and as many of K and V as fit beside them."""
    return Config(spec, tile_q=256, tile_k=128, slots=256 // spec.head_dim, rescale_threshold=8)


def backward(spec: Spec) -> Config:
    """`sm100_bwd`'s tiles. `slots` is for dO: Q is needed a step longer, and always has two."""
    return Config(spec, tile_q=128, tile_k=128, slots=128 // spec.head_dim)
