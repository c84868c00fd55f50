"""The registry: every stage, the idea that it adds, and what it accepts.

Dispatch, the commands, the parity suite, the benchmark and the docs' tables all read this.
"""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from flash_ladder.cards import Capability
from flash_ladder.runtime.spec import E4M3

DTYPES = ("float16", "bfloat16")
RAGGED = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
MODS = ("score_mod", "mask_mod", "block_mask")


@dataclass(frozen=True)
class Needs:
    """What a call asks of a stage. `options` names those beyond `causal`, `align` and `scale`."""

    dtype: str
    head_dim: int
    head_dim_v: int
    options: frozenset[str] = frozenset()
    e4m3_cache: bool = False
    """Whether K and V are e4m3. Else they have Q's dtype."""
    sloped: bool = False
    """Whether dS needs the derivative of a softcap or a `score_mod`."""
    decodes: bool = False
    """Whether a few queries meet a long cache, so that reading it is most of the work."""

    def for_direction(self, backward: bool) -> "Needs":
        """Every forward is deterministic, and a backward does not mind how it was done."""
        dropped = {"num_splits", "quantize_q"} if backward else {"deterministic"}
        return replace(self, options=self.options - dropped)


@dataclass(frozen=True)
class Accepts:
    head_dims: Collection[int]
    options: frozenset[str] = frozenset()
    own_v_dim: bool = False
    e4m3_cache: bool = False
    dtypes: tuple[str, ...] = DTYPES
    """Q's."""

    def lacks(self, needs: Needs) -> str | None:
        """The first thing that is needed and not accepted, in words."""
        if needs.dtype not in self.dtypes:
            return f"q of dtype {needs.dtype} (it takes {either(self.dtypes)})"
        if needs.e4m3_cache != self.e4m3_cache:
            given, wanted = (E4M3, needs.dtype) if needs.e4m3_cache else (needs.dtype, E4M3)
            return f"k and v of dtype {given} (it takes {wanted})"
        for name, dim in (("q", needs.head_dim), ("v", needs.head_dim_v)):
            if dim not in self.head_dims:
                return f"{name} with head dim {dim} (it takes {self.dims_in_words})"
        if needs.head_dim_v != needs.head_dim and not self.own_v_dim:
            return f"v with head dim {needs.head_dim_v} beside q's {needs.head_dim}"
        return min(needs.options - self.options, default=None)

    @property
    def dims_in_words(self) -> str:
        dims = self.head_dims
        if not isinstance(dims, range):
            return either(dims)
        return ("any" if dims.step == 1 else f"multiples of {dims.step}") + f" up to {dims[-1]}"

    def plus(self, *options: str) -> "Accepts":
        return replace(self, options=self.options.union(options))


@dataclass(frozen=True)
class Family:
    arch: str
    """The architecture that its stages were written for."""
    oldest: Capability
    newest: Capability
    cards: str
    has_run: bool = True
    """Whether its stages have passed the parity suite on any card that has their instructions."""
    stand_in_on: Capability | None = None
    """A card that lacks their instructions, but runs them slowly on request."""


FAMILIES = {
    "sm80": Family("sm_80", (8, 0), (12, 1), "an Ampere GPU or newer (sm_80 to sm_121)"),
    "sm90": Family("sm_90a", (9, 0), (9, 0), "a Hopper GPU (sm_90: H100, H200)"),
    "sm100": Family(
        "sm_100a",
        (10, 0),
        (10, 3),
        "a data-centre Blackwell GPU (sm_100 or sm_103: B200, B300)",
        has_run=False,
        stand_in_on=(9, 0),
    ),
    "sm120": Family("sm_120a", (9, 0), (12, 1), "a Hopper GPU or newer (sm_90 to sm_121)"),
}
_BLOCK_SCALED = replace(
    FAMILIES["sm120"],
    oldest=(12, 0),
    cards="an RTX Blackwell GPU or a DGX Spark (sm_120 or sm_121)",
    has_run=False,
    stand_in_on=(9, 0),
)


@dataclass(frozen=True)
class Stage:
    name: str
    parent: str | None
    idea: str
    accepts: Accepts
    teaches: tuple[str, ...]
    """SASS instructions that this stage brings in. Its compiled kernel is checked for them."""
    tiles: str
    """The function in its family's `tiles` module that picks its tile shapes."""
    top: bool = False
    """A production kernel, which `stage=None` may pick."""
    narrower: Family | None = None
    """In place of its family's cards, if it needs an instruction that some lack."""

    @property
    def hardware(self) -> Family:
        return self.narrower or FAMILIES[self.family]

    @property
    def block_scaled(self) -> bool:
        """It gives up accuracy, so `stage=None` never picks it."""
        return "quantize_q" in self.accepts.options

    @property
    def rounds_P_to_e4m3(self) -> bool:
        return self.block_scaled or E4M3 in self.accepts.dtypes

    @property
    def serves(self) -> bool:
        """It reads a cache, in splits, and its family has no backward."""
        return self.family == "sm120"

    @property
    def packs_heads(self) -> bool:
        """Its kernel for ragged sequences puts all the heads of a group in one tile."""
        return self.top and self.family == "sm90"

    @property
    def family(self) -> str:
        return self.name.partition("_")[0]

    @property
    def is_backward(self) -> bool:
        return "_bwd" in self.name

    @property
    def is_split(self) -> bool:
        """A backward that computes dQ in a kernel of its own, and so needs no accumulator."""
        return self.name.endswith("_split")

    @property
    def adds_in_fours(self) -> bool:
        """Which of its two orders the dQ accumulator has. See `common.scratch`."""
        return self.name == "sm90_bwd"

    @property
    def module(self) -> str:
        return "flash_ladder." + self.name.replace("_", ".", 1)

    @property
    def arch(self) -> str:
        return FAMILIES[self.family].arch

    @property
    def partner(self) -> "Stage":
        """The stage for the other direction that goes with this one, unless the caller says."""
        if self.is_backward:
            return STAGES[f"{self.family}_fwd"]
        if self.serves:
            return STAGES["sm80_bwd"]
        basic = None if self.top else STAGES.get(f"{self.family}_bwd_basic")
        return basic or STAGES[f"{self.family}_bwd"]

    def runs_on(self, capability: Capability, stand_in: bool = False) -> bool:
        """With `stand_in`, running as one counts too."""
        has_instructions = self.hardware.oldest <= capability <= self.hardware.newest
        return has_instructions or (stand_in and self.stands_in_on(capability))

    def stands_in_on(self, capability: Capability | None) -> bool:
        return capability is not None and capability == self.hardware.stand_in_on

    @property
    def hands_over_to(self) -> "Stage | None":
        """The split stage that a top backward gives some of its calls to."""
        return STAGES.get(f"{self.name}_split")

    def worker(self, needs: Needs) -> "Stage":
        """Whose kernel takes the call: this stage's, or that of the one it hands over to."""
        return self.hands_over_to if self.hands_over_to and self.cause_to_split(needs) else self

    def cause_to_split(self, needs: Needs) -> str | None:
        if "deterministic" in needs.options:
            return "deterministic=True"
        if self.family != "sm90":
            return None
        # The fused kernel has no registers to spare.
        if needs.head_dim > 128 or needs.head_dim_v > (64 if needs.head_dim <= 64 else 128):
            return "this head dim"
        if needs.head_dim <= 64 and needs.options.intersection(MODS):
            return "mods at this head dim"
        return "a softcap, or a score_mod that does more than add," if needs.sloped else None


_TEACHING = Accepts(head_dims=(64, 128))
_WITHOUT_MODS = Accepts(range(1, 257), own_v_dim=True).plus("window", "softcap", "sink", *RAGGED)
_ALL = _WITHOUT_MODS.plus(*MODS)
_SM100 = _TEACHING.plus("window", *RAGGED)
_SM120 = replace(_WITHOUT_MODS, head_dims=range(8, 257, 8)).plus("page_table", "num_splits")
_SM120_FP8 = Accepts((64, 128, 256), _SM120.options, e4m3_cache=True).plus("k_descale", "v_descale")
_SM90_FP8 = Accepts((64, 128, 256), _WITHOUT_MODS.options, e4m3_cache=True, dtypes=(E4M3,))

_LADDER = (
    Stage(
        "sm80_fwd_tiled",
        parent=None,
        idea="online softmax on warp MMA (m16n8k16), plain loads",
        accepts=_TEACHING,
        teaches=("HMMA.16816",),
        tiles="teaching",
    ),
    Stage(
        "sm80_fwd_swizzle",
        parent="sm80_fwd_tiled",
        idea="swizzled shared memory and `ldmatrix`: no bank conflicts",
        accepts=_TEACHING,
        teaches=("LDSM",),
        tiles="teaching",
    ),
    Stage(
        "sm80_fwd",
        parent="sm80_fwd_swizzle",
        idea="a `cp.async` pipeline, Q kept in registers",
        accepts=_ALL,
        teaches=("LDGSTS",),
        tiles="forward",
        top=True,
    ),
    Stage(
        "sm80_bwd_basic",
        parent=None,
        idea="recompute P from LSE; sum_OdO; dS; dQ by fp32 atomics",
        accepts=_TEACHING,
        teaches=("HMMA.16816", "ADD.F32.FTZ.RN"),
        tiles="teaching",
    ),
    Stage(
        "sm80_bwd",
        parent="sm80_bwd_basic",
        idea="pipelined Q and dO; S transposed, so P and dS stay in registers",
        accepts=_ALL.plus("deterministic"),
        teaches=("LDGSTS", "LDS."),
        tiles="backward",
        top=True,
    ),
    Stage(
        "sm80_bwd_split",
        parent="sm80_bwd",
        idea="dQ in a kernel of its own: no atomics, the same bits every run",
        accepts=_ALL.plus("deterministic"),
        teaches=(),
        tiles="backward",
    ),
    Stage(
        "sm90_fwd_wgmma",
        parent="sm80_fwd",
        idea="TMA loads and WGMMA",
        accepts=_TEACHING,
        teaches=("UTMALDG", "HGMMA", "UTMASTG"),
        tiles="teaching",
    ),
    Stage(
        "sm90_fwd_specialized",
        parent="sm90_fwd_wgmma",
        idea="a producer warp, consumer warpgroups, `setmaxnreg`",
        accepts=_TEACHING,
        teaches=("USETMAXREG",),
        tiles="teaching",
    ),
    Stage(
        "sm90_fwd_pingpong",
        parent="sm90_fwd_specialized",
        idea="one warpgroup's softmax runs under the other's GEMMs",
        accepts=_TEACHING,
        teaches=("BAR.ARV",),
        tiles="teaching",
    ),
    Stage(
        "sm90_fwd_overlap",
        parent="sm90_fwd_pingpong",
        idea="softmax overlaps the next GEMM inside a warpgroup",
        accepts=_TEACHING,
        teaches=("WARPGROUP.DEPBAR.LE gsb0, 0x1",),
        tiles="teaching",
    ),
    Stage(
        "sm90_fwd",
        parent="sm90_fwd_overlap",
        idea="persistent CTAs, longest tiles first, L2-aware order",
        accepts=_ALL.plus("page_table"),
        teaches=("ATOMG",),
        tiles="forward",
        top=True,
    ),
    Stage(
        "sm90_fwd_fp8",
        parent="sm90_fwd",
        idea="e4m3 WGMMA, and the V transpose it needs",
        accepts=_SM90_FP8.plus("q_descale", "k_descale", "v_descale"),
        teaches=("QGMMA", "E4M3.F32.PACK"),
        tiles="e4m3",
        top=True,
    ),
    Stage(
        "sm90_bwd_basic",
        parent="sm80_bwd",
        idea="the five GEMMs on WGMMA and TMA",
        accepts=_TEACHING,
        teaches=("UTMALDG", "HGMMA"),
        tiles="backward",
    ),
    Stage(
        "sm90_bwd",
        parent="sm90_bwd_basic",
        idea="warp specialization; dQ by bulk reduce-add",
        accepts=_ALL.plus("deterministic"),
        teaches=("USETMAXREG", "UBLKRED"),
        tiles="backward",
        top=True,
    ),
    Stage(
        "sm90_bwd_split",
        parent="sm90_bwd",
        idea="dQ in a kernel of its own, and a warpgroup each for dK and dV",
        accepts=_ALL.plus("deterministic"),
        teaches=("BAR.ARV",),
        tiles="backward_split",
    ),
    Stage(
        "sm100_fwd_tcgen05",
        parent="sm90_fwd_wgmma",
        idea="`tcgen05.mma` with accumulators in TMEM",
        accepts=_TEACHING,
        teaches=("UTCHMMA", "UTCBAR", "LDTM", "STTM"),
        tiles="teaching",
    ),
    Stage(
        "sm100_fwd",
        parent="sm100_fwd_tcgen05",
        idea="load, MMA, softmax and correction warps; two Q tiles in flight; P fed from TMEM",
        accepts=_SM100,
        teaches=("USETMAXREG", "UTCHMMA tmem["),
        tiles="forward",
        top=True,
    ),
    Stage(
        "sm100_bwd",
        parent="sm90_bwd",
        idea="load, MMA, compute and reduce warps; S/P and dP/dQ share TMEM columns",
        accepts=_SM100,
        teaches=("UTCHMMA tmem[", "LDTM", "USETMAXREG", "UBLKRED"),
        tiles="backward",
        top=True,
    ),
    Stage(
        "sm120_fwd",
        parent="sm80_fwd",
        idea="a TMA producer warp over warp MMA in 99 KB; paged KV; split-KV",
        accepts=_SM120,
        teaches=("UTMALDG.4D", "HMMA.16816"),
        tiles="forward",
        top=True,
    ),
    Stage(
        "sm120_fwd_fp8",
        parent="sm120_fwd",
        idea="an e4m3 KV cache, widened to 16 bits in registers",
        accepts=_SM120_FP8,
        teaches=("E4M3.UNPACK",),
        tiles="widened",
        top=True,
    ),
    Stage(
        "sm120_fwd_mxfp8",
        parent="sm120_fwd_fp8",
        idea="P and Q quantized too: block-scaled m16n8k32 MMA",
        accepts=_SM120_FP8.plus("quantize_q"),
        teaches=("QMMA.SF.16832",),
        tiles="e4m3",
        top=True,
        narrower=_BLOCK_SCALED,
    ),
)

STAGES = {stage.name: stage for stage in _LADDER}


def find(name: str) -> Stage:
    """The stage of that name, in any case and with dashes or underscores."""
    plain = name.strip().lower().replace("-", "_")
    if plain in STAGES:
        return STAGES[plain]
    nearest = difflib.get_close_matches(plain, STAGES, n=3, cutoff=0.5)
    hint = f"did you mean {either(nearest)}?" if nearest else f"choose {either(STAGES)}"
    raise ValueError(f"unknown stage {name!r}: {hint}")


def either(choices: Iterable[object]) -> str:
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last
