"""Tile shapes for warp MMA. They depend on the head dims and on the card's shared memory.

Every operand reaches the tensor cores through registers, and reading it from shared memory takes
about as long as the MMAs that use it. So a warp takes 32 rows wherever its 255 registers allow:
each block that it reads then feeds twice as many MMAs.
"""

from dataclasses import replace

from flash_ladder import cards
from flash_ladder.abi import Spec
from flash_ladder.common.config import Config


def teaching(spec: Spec) -> Config:
    """Four warps of 16 rows, for all the teaching stages."""
    return Config(spec, tile_q=64, tile_k=64)


def forward(spec: Spec) -> Config:
    """The tiles of `sm80_fwd`. Every choice fits in 99 KB of shared memory."""
    cfg = Config(spec, tile_q=64, tile_k=64, pad_to=32).lazy()
    if spec.program.reads_by_pair:  # each score then holds an address until its load is issued
        return replace(cfg, tile_k=32)
    if spec.mods or cfg.has("dropout") or cfg.has("return_max_logit"):  # they need registers too
        return cfg
    if max(cfg.width, cfg.width_v) <= 64:
        return replace(cfg, tile_q=128, warp_rows=32, resident_in_registers=True)
    if max(cfg.width, cfg.width_v) <= 128:
        # O takes half of the registers. With more than 32 keys in S, the rest would spill.
        return replace(cfg, tile_q=128, tile_k=32, warp_rows=32)
    return replace(cfg, resident_in_registers=cfg.width // 4 + cfg.width_v // 2 <= 128)


def backward(spec: Spec) -> Config:
    """The tiles of `sm80_bwd`: the largest that fit the card."""
    # A softcap keeps S alive beside P and dP, and the others take registers too.
    crowded = bool({"softcap", "varlen", "dropout"} & set(spec.traits) or spec.mods)
    narrow = Config(spec, tile_q=32, tile_k=128, warp_rows=32, pad_to=32)
    if narrow.width + narrow.width_v <= 128:
        tile_q = 32 if spec.mods else 64
        return replace(narrow, tile_q=tile_q, tile_k=64, warp_rows=16) if crowded else narrow
    cfg = Config(spec, tile_q=64, tile_k=64)
    if cfg.width + cfg.width_v <= 256:
        return replace(cfg, tile_q=32 if crowded else 64, warp_rows=32)
    choices = cfg, replace(cfg, tile_q=32), replace(cfg, tile_q=32, tile_k=32)
    return next(c for c in choices if _backward_bytes(c) <= cards.shared_limit(spec.arch))


def _backward_bytes(cfg: Config) -> int:
    Q_K_V_dO = (cfg.tile_q + cfg.tile_k) * (cfg.width + cfg.width_v)
    P_dS = 2 * cfg.tile_q * cfg.tile_k
    return 2 * (Q_K_V_dO + P_dS) + 8 * cfg.tile_q


def dQ_alone(spec: Spec) -> Config:
    """For `sm80_bwd_split`'s second kernel, which holds one tile each of Q, dO, K and V."""
    cfg = Config(spec, tile_q=64, tile_k=64, pad_to=32)
    return cfg if cfg.width + cfg.width_v <= 256 and not spec.mods else replace(cfg, tile_k=32)


def wide_backward(spec: Spec) -> Config:
    """The same for all three sweeps of `sm80_bwd_wide`."""
    return Config(spec, tile_q=32 if spec.head_dim > 512 or spec.mods else 64, tile_k=64)
