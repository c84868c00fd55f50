"""Tile shapes for 99 KB of shared memory. Q stays in registers, so all of it goes to K and V."""

from dataclasses import replace

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config

_SLOT_BYTES = 24 * 1024


def forward(spec: Spec) -> Config:
    cfg = Config(spec, tile_q=64, tile_k=64, slots=4, rescale_threshold=8)
    return _fitted(cfg, key_bytes=2 * (cfg.width + cfg.width_v))


def e4m3(spec: Spec) -> Config:
    """A row in shared memory is at least 128 bytes wide, as the swizzle is."""
    cfg = Config(spec, tile_q=64, tile_k=64, slots=4, rescale_threshold=8)
    return _fitted(cfg, key_bytes=2 * max(cfg.width, 128))


def widened(spec: Spec) -> Config:
    """Widening takes registers, so tiles are short: at dim 256, one block."""
    # P is kept near the top of fp16, whose range ends at 2 ** -24 where bf16's goes on.
    cfg = replace(e4m3(spec), rescale_threshold=3, lift=11)
    if spec.head_dim == 256:
        return replace(cfg, tile_k=16)
    return replace(cfg, tile_k=32, slots=8)


def _fitted(cfg: Config, key_bytes: int) -> Config:
    return replace(cfg, tile_k=next(k for k in (64, 32, 16) if k * key_bytes <= _SLOT_BYTES))
