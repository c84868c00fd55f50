"""Tile shapes for Hopper. They depend on the head dim, and on the `rows_*` traits.

Shared memory holds 227 KB. A consumer thread has 240 registers if there are two consumers, 160 if
there are three, and 112 if there are four.
"""

from dataclasses import replace

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config

_LIFT = 8  # with a P in e4m3, a tile's largest is 256, and e4m3 ends at 448


def teaching(spec: Spec) -> Config:
    """One shape for all the teaching forwards at a head dim, so that only their schedules differ.

    At dim 64 softmax outweighs the GEMMs, so it takes a third warpgroup to feed the tensor cores.
    """
    return Config(spec, tile_q=192 if spec.head_dim == 64 else 128, tile_k=128)


def teaching_persistent(spec: Spec) -> Config:
    """The same, with room for the next work tile's Q."""
    return replace(teaching(spec), resident_slots=2)


def _padded(spec: Spec) -> Config:
    """Tiles are 64, 128, 192 or 256 wide, or 96 if that suits both dims."""
    fits_96 = all(64 < dim <= 96 for dim in (spec.head_dim, spec.head_dim_v))
    return Config(spec, tile_q=128, tile_k=128, pad_to=32 if fits_96 else 64)


def forward(spec: Spec) -> Config:
    cfg = _padded(spec).lazy()
    widest, has_bias = max(cfg.width, cfg.width_v), cfg.has("bias_tiles")
    if "rows_64" in spec.traits:
        # One warpgroup cannot ping-pong. Other CTAs' GEMMs run under its softmax instead.
        small = replace(cfg, tile_q=64, tile_k=64, ctas_per_sm=2)
        return replace(small, resident_slots=2, ctas_per_sm=3) if widest == 64 else small
    if "rows_128" in spec.traits:
        slots = 4 if widest == 64 else 2
        return replace(cfg, slots=slots, resident_slots=2, resident_in_registers=True)
    if "rows_256" in spec.traits:
        return replace(cfg, tile_q=256, tile_k=64, slots=4, resident_slots=2)
    if widest <= 128 and spec.program.reads_by_pair and not has_bias:
        return replace(cfg, tile_k=64, slots=4)  # each score holds an address until it is read
    if widest == 64:
        # Softmax outweighs the GEMMs, so it takes a third warpgroup to feed the tensor cores.
        # That leaves no registers for mods, and would straddle a block mask's blocks.
        tile_q = 128 if spec.runs_mods else 192
        return replace(cfg, tile_q=tile_q, slots=3 if has_bias else 4, resident_slots=2)
    is_plain = not (spec.runs_mods or "paged" in spec.traits)
    if is_plain and (widest == 96 or (widest == 128 and "softcap" in spec.traits)):
        # Here too the GEMMs alone would leave the tensor cores waiting for softmax.
        return replace(cfg, tile_q=192, tile_k=64, slots=3 if widest == 96 else 2, resident_slots=2)
    if widest <= 128:
        resident_slots = 1 if has_bias else 2  # the bias takes the other's room
        return replace(cfg, resident_slots=resident_slots, resident_in_registers=not spec.runs_mods)
    if cfg.width <= 192 and cfg.width_v <= 128:
        return replace(cfg, tile_k=64, slots=3) if spec.program.reads_by_pair else cfg
    # At dim 256, 80 keys would leave no room for O's staging buffer and waste more on the diagonal.
    return replace(cfg, tile_k=96 if widest == 192 and not spec.mods else 64)


def serving(spec: Spec) -> Config:
    """Reading a cache at full speed takes many bytes in flight, so K and V fill the room left."""
    cfg = Config(spec, tile_q=128, tile_k=128, rescale_threshold=8)
    if max(cfg.width, cfg.width_v) > 128 or spec.program.reads_by_pair:
        cfg = replace(cfg, tile_k=64)
    room = 224 * 1024 - 2 * cfg.tile_q * cfg.width
    slots = room // (2 * cfg.tile_k * (cfg.width + cfg.width_v))
    has_registers = cfg.width + cfg.width_v <= 256 and not spec.mods
    return replace(cfg, slots=slots, resident_in_registers=has_registers)


def e4m3(spec: Spec) -> Config:
    """As many consumer warpgroups as registers allow, since none overlaps its own GEMMs."""
    tile_q = 192 if spec.head_dim_v <= 128 and not spec.mods else 128
    if tile_q == 192 and max(spec.head_dim, spec.head_dim_v) <= 64 and "varlen" not in spec.traits:
        tile_q = 256
    cfg = Config(spec, tile_q, tile_k=128, lift=_LIFT)
    return _with_e4m3_slots(replace(cfg, resident_slots=2 if cfg.width <= 128 else 1))


def e4m3_serving(spec: Spec) -> Config:
    """Prompts get a third warpgroup, unless the producer's or a mod's registers are needed."""
    cfg = Config(spec, tile_q=128, tile_k=128, pad_to=128, lift=_LIFT)  # a gather's whole strips
    is_crowded = spec.mods or {"gather", "batch_invariant"} & set(spec.traits)
    if max(cfg.width, cfg.width_v) == 128 and not (is_crowded or cfg.has("rows_128")):
        cfg = replace(cfg, tile_q=192)
    return _with_e4m3_slots(cfg)


def _with_e4m3_slots(cfg: Config) -> Config:
    """K and V fill the room that Q and two transposed tiles of V leave."""
    room = 224 * 1024 - cfg.resident_slots * cfg.tile_q * cfg.width - 2 * cfg.tile_k * cfg.width_v
    return replace(cfg, slots=min(room // (cfg.tile_k * (cfg.width + cfg.width_v)), 4))


def backward(spec: Spec) -> Config:
    """A tile of dQ is 64 by 64 for each of two warpgroups, so dim 64 takes twice the queries."""
    cfg = _padded(spec)
    return replace(cfg, tile_q=128 if cfg.width == 64 else 64)


def backward_split(spec: Spec) -> Config:
    """For the dK and dV kernel. The dQ kernel streams as many keys as this one streams queries."""
    cfg = _padded(spec)
    widest, is_plain = max(cfg.width, cfg.width_v), not (spec.mods or "softcap" in spec.traits)
    return replace(
        cfg,
        tile_q=128 if widest == 64 and is_plain else 64,
        tile_k=64,
        resident_in_registers=widest <= 128 or (is_plain and cfg.width + cfg.width_v <= 320),
    )


def _wide(spec: Spec) -> Config:
    """Steps of 32 keys keep S small, which leaves the score warpgroup's registers to Q."""
    is_crowded = spec.mods or "softcap" in spec.traits
    held = 256 if is_crowded else 384
    return Config(spec, tile_q=64, tile_k=32, rescale_threshold=8, resident_columns=held)


def wide_forward(spec: Spec) -> Config:
    """The room that Q and P leave goes to K and V, or with an e4m3 cache to its bytes."""
    cfg = _wide(spec)
    if cfg.has("latent") and not cfg.has("e4m3") and cfg.resident_columns == 384:
        # With no V to hold, three longer tiles fit, and a step's fixed costs come less often.
        cfg = replace(cfg, tile_k=48)
    widths = [cfg.width] if cfg.has("latent") else [cfg.width, cfg.width_v]
    room = (212 * 1024 - 128 * max(cfg.width - cfg.resident_columns, 0)) // (2 * cfg.tile_k)
    if cfg.has("e4m3"):
        room -= sum(widths) * (3 if cfg.has("latent") else 2)
        widths = [-(-width // 128) * 64 for width in widths]
    return replace(cfg, slots=min(room // sum(widths), 8))


def wide_backward(spec: Spec) -> Config:
    """A cluster keeps 128 rows. `bwd_wide.Budget` works out each sweep's slots."""
    return replace(_wide(spec), tile_q=32, tile_k=128)
