"""Tile shapes for 99 KB of shared memory. Q stays in registers, so all of it goes to K and V."""

from dataclasses import replace

from flash_ladder import cards
from flash_ladder.abi import Spec
from flash_ladder.common.config import Config

_SLOT_BYTES = 24 * 1024


def forward(spec: Spec) -> Config:
    cfg = Config(spec, tile_q=64, tile_k=64, slots=4, rescale_threshold=8)
    return _fitted(cfg, key_bytes=2 * (cfg.width + cfg.width_v))


def e4m3(spec: Spec) -> Config:
    """Tiles for an e4m3 cache. A row in shared memory is at least the swizzle's 128 bytes."""
    cfg = Config(spec, tile_q=64, tile_k=64, slots=4, rescale_threshold=8)
    return _fitted(cfg, key_bytes=_e4m3_key_bytes(cfg))


def widened(spec: Spec) -> Config:
    """The tiles of `sm120_fwd_fp8`. Widening takes registers, so they are short: 16 or 32 keys."""
    # P is kept near the top of fp16, whose range ends at 2 ** -24 where bf16's goes on.
    cfg = replace(e4m3(spec), rescale_threshold=3, lift=11)
    tile_k = 32 if max(cfg.width, cfg.width_v) <= 128 else 16
    return replace(cfg, tile_k=tile_k, slots=8)


def wide(spec: Spec) -> Config:
    """The tiles of `sm120_fwd_wide`, which takes all the shared memory that the card has."""
    limit = cards.shared_limit(spec.arch)
    cfg = Config(spec, tile_q=32, tile_k=32 if limit > 200 * 1024 else 16, rescale_threshold=8)
    key_bytes = 2 * (cfg.width + cfg.width_v * (not cfg.has("latent")))
    room = limit - 3 * 1024 - 2 * 4 * 4 * cfg.tile_q * cfg.tile_k  # less the warps' parts of S
    return replace(cfg, slots=min(room // (cfg.tile_k * key_bytes), 8))


def _e4m3_key_bytes(cfg: Config) -> int:
    return sum(-(-width // 128) * 128 for width in (cfg.width, cfg.width_v))


def _fitted(cfg: Config, key_bytes: int) -> Config:
    """The config with the most keys to a tile that fit in a slot, at `key_bytes` for each."""
    return replace(cfg, tile_k=next(k for k in (64, 32, 16) if k * key_bytes <= _SLOT_BYTES))
