"""The registry: every stage, the idea that it adds, and what it accepts.

Dispatch, the commands, the parity suite, the benchmark and the docs' tables all read this.
"""

import difflib
import enum
from dataclasses import dataclass, replace

from flash_ladder.abi import DESCALES, E4M3
from flash_ladder.cards import Capability
from flash_ladder.families import BLOCK_SCALED, FAMILIES, READS_E4M3, Family
from flash_ladder.needs import DROPOUT, MODS, ODD_PAGES, VARLEN, Accepts, Cause, Needs, either


class DQ(enum.Enum):
    """How a backward arrives at dQ. `common.problem.Accumulator` has both sums' layouts."""

    SUMMED = "CTAs add their parts to an fp32 accumulator"
    SUMMED_IN_FOURS = "the same, with each lane's four registers side by side"
    SUMMED_IN_ORDER = "the same, in a fixed order, and the last CTA to add writes dQ"
    OWN_KERNEL = "a second kernel computes it, so there is no accumulator"
    BY_TOKEN = "each token's own CTAs compute it, and it is dK and dV that they add to"


@dataclass(frozen=True)
class Stage:
    """All that differs between stages is in these fields. Nothing depends on a stage's name."""

    name: str
    file: str
    """Its module, within the package. The folder is its family."""
    parent: str | None
    idea: str
    accepts: Accepts
    teaches: tuple[str, ...]
    """SASS instructions that it brings in, or that it rests on. Its kernel is checked for them."""
    tiles: str
    """The function in its family's `tiles` module that picks its tile shapes."""
    goes_with: str
    """The stage for the other direction, unless the caller names one."""
    dq: DQ | None = None
    """How it arrives at dQ, or None for a forward."""
    top: bool = False
    """A production kernel, which `stage=None` may pick."""
    serves: bool = False
    """Whether it schedules a batch on the device, and so takes `abi.CacheScalars`."""
    packs_heads: bool = False
    """Whether its varlen kernel uses PackGQA: all the heads of a GQA group in one tile."""
    has_many_tiles: bool = False
    """Whether its `tiles` honour the `rows_*` traits, which `runtime.query_tiles` chooses."""
    ctas: int = 1
    """How many CTAs work on each of its work tiles, if they share their MMAs."""
    loads_bias: bool = False
    """Whether it can load a bias in tiles. Any other stage that takes one runs it as a mod."""
    hands_over: tuple[tuple[str, Cause], ...] = ()
    """Stages that take some of its calls. A call goes to the first whose cause holds."""
    chapter: int | None = None
    """The chapter of the course that teaches it."""
    narrower: Family | None = None
    """The cards that run it, if it needs an instruction that some of its family's lack."""

    @property
    def family(self) -> str:
        return self.file.partition("/")[0]

    @property
    def module(self) -> str:
        return "flash_ladder." + self.file.removesuffix(".py").replace("/", ".")

    @property
    def hardware(self) -> Family:
        return self.narrower or FAMILIES[self.family]

    @property
    def arch(self) -> str:
        return self.hardware.arch

    @property
    def is_backward(self) -> bool:
        return self.dq is not None

    @property
    def is_split(self) -> bool:
        return self.dq is DQ.OWN_KERNEL

    @property
    def is_teaching(self) -> bool:
        """Whether it takes only the plain problem."""
        return self.accepts == _TEACHING

    @property
    def splits_queries(self) -> bool:
        """Whether several of its CTAs can share a key tile (`features.split_q`)."""
        return self.is_backward and not (self.is_teaching or self.accepts.leaves)

    @property
    def block_scaled(self) -> bool:
        """Whether it uses the block-scaled MMA. That loses accuracy, so it runs only by name."""
        return "quantize_q" in self.accepts.options

    @property
    def rounds_P_to_e4m3(self) -> bool:
        return self.block_scaled or E4M3 in self.accepts.dtypes

    @property
    def partner(self) -> "Stage":
        return STAGES[self.goes_with]

    def runs_on(self, capability: Capability, stand_in: bool = False) -> bool:
        """Whether that card has its instructions or, with `stand_in`, can run its stand-in."""
        has_instructions = self.hardware.oldest <= capability <= self.hardware.newest
        return has_instructions or (stand_in and self.stands_in_on(capability))

    def stands_in_on(self, capability: Capability | None) -> bool:
        return capability is not None and capability == self.hardware.stand_in_on

    def worker(self, needs: Needs) -> "Stage":
        """Whose kernel takes the call: this stage's, or that of one which it hands over to."""
        return next((STAGES[name] for name, cause in self.hands_over if cause(needs)), self)

    def cause_to_hand_over(self, needs: Needs) -> str | None:
        return next(filter(None, (cause(needs) for _, cause in self.hands_over)), None)


def _is_deterministic(needs: Needs) -> str | None:
    return "deterministic=True" if "deterministic" in needs.options else None


def _sees_few_keys(needs: Needs) -> str | None:
    return "queries that see few keys" if needs.few_turns and not _has_blocks(needs) else None


def _has_blocks(needs: Needs) -> str | None:
    """Under a block mask, a key tile cannot tell which other tile adds to dQ just before it."""
    return "a block mask" if "block_mask" in needs.options else None


def _cannot_take_turns(needs: Needs) -> str | None:
    return _has_blocks(needs) and _is_deterministic(needs)


def _lacks_registers(needs: Needs) -> str | None:
    """Why Hopper's fused backward lacks the registers for this call, or None if it has them."""
    if needs.head_dim > 128 or needs.head_dim_v > (64 if needs.head_dim <= 64 else 128):
        return "this head dim"
    if needs.head_dim <= 64 and needs.runs_mods:
        return "mods at this head dim"
    if needs.reads_by_pair and not needs.bias_tiles:
        return "a mod that reads a tensor for each pair"
    return "a softcap, or a score_mod that does more than add," if needs.sloped else None


def _is_narrow(needs: Needs) -> str | None:
    return None if needs.is_wide else "head dims of 256 or less"


def _has_no_lists(needs: Needs) -> str | None:
    return None if "key_indices" in needs.options else "a call with no key_indices"


_TEACHING = Accepts(head_dims=(64, 128))
_WITHOUT_MODS = Accepts(range(1, 257), own_v_dim=True).plus("window", "softcap", "sink", *VARLEN)
_ALL = _WITHOUT_MODS.plus(*MODS, *DROPOUT)
_SM100 = replace(_ALL, head_dims=range(1, 193), widest_v=128)
_PAIRS = _TEACHING.plus("window", *VARLEN)
_SERVING = replace(_WITHOUT_MODS, head_dims=range(8, 257, 8)).plus(
    "page_table", ODD_PAGES, "num_splits", "batch_invariant", "score_mod", "mask_mod"
)
_E4M3_CACHE = replace(_SERVING, head_dims=range(16, 257, 16), e4m3_cache=True).plus(
    "k_descale", "v_descale"
)
_MX = replace(_E4M3_CACHE, head_dims=(64, 128, 256), own_v_dim=False).plus("quantize_q")
_ALL_E4M3 = replace(_WITHOUT_MODS, head_dims=range(16, 257, 16), e4m3_cache=True, dtypes=(E4M3,))
_TO_576 = replace(_WITHOUT_MODS, head_dims=range(1, 577))
_CACHES = ("page_table", ODD_PAGES, "num_splits")
_WIDE = replace(_TO_576, leaves=_is_narrow).plus("score_mod", "mask_mod")
_WIDE_E4M3 = replace(_WIDE, head_dims=range(16, 577, 16), e4m3_cache=True)
_SPARSE = replace(_TO_576, leaves=_has_no_lists).plus("key_indices")

_LADDER = (
    Stage(
        "sm80_fwd_tiled",
        file="sm80/fwd_tiled.py",
        parent=None,
        idea="online softmax on warp MMA (m16n8k16), plain loads",
        accepts=_TEACHING,
        teaches=("HMMA.16816",),
        tiles="teaching",
        goes_with="sm80_bwd_basic",
        chapter=7,
    ),
    Stage(
        "sm80_fwd_swizzle",
        file="sm80/fwd_swizzle.py",
        parent="sm80_fwd_tiled",
        idea="swizzled shared memory and `ldmatrix`: no bank conflicts",
        accepts=_TEACHING,
        teaches=("LDSM",),
        tiles="teaching",
        goes_with="sm80_bwd_basic",
        chapter=8,
    ),
    Stage(
        "sm80_fwd_pipelined",
        file="sm80/fwd_pipelined.py",
        parent="sm80_fwd_swizzle",
        idea="a `cp.async` pipeline: one tile loads while another is in use",
        accepts=_TEACHING,
        teaches=("LDGSTS",),
        tiles="teaching",
        goes_with="sm80_bwd_basic",
        chapter=8,
    ),
    Stage(
        "sm80_fwd",
        file="sm80/fwd.py",
        parent="sm80_fwd_pipelined",
        idea="32 rows for each warp: fewer reads of shared memory",
        accepts=_ALL.plus("return_max_logit"),
        teaches=("LDGSTS",),
        tiles="forward",
        goes_with="sm80_bwd",
        chapter=8,
        top=True,
    ),
    Stage(
        "sm80_bwd_basic",
        file="sm80/bwd_basic.py",
        parent=None,
        idea="recompute P from LSE; sum_OdO; dS; dQ by fp32 atomics",
        accepts=_TEACHING,
        teaches=("HMMA.16816", "LDGSTS", "ADD.F32.FTZ.RN"),
        tiles="teaching",
        goes_with="sm80_fwd",
        chapter=9,
        dq=DQ.SUMMED,
    ),
    Stage(
        "sm80_bwd_transposed",
        file="sm80/bwd_transposed.py",
        parent="sm80_bwd_basic",
        idea="S transposed, so P and dS stay in registers",
        accepts=_TEACHING,
        teaches=("LDS.",),
        tiles="teaching",
        goes_with="sm80_fwd",
        chapter=9,
        dq=DQ.SUMMED,
    ),
    Stage(
        "sm80_bwd_pipelined",
        file="sm80/bwd_pipelined.py",
        parent="sm80_bwd_transposed",
        idea="the next Q and dO load under dQ's GEMM",
        accepts=_TEACHING,
        teaches=(),
        tiles="teaching",
        goes_with="sm80_fwd",
        chapter=9,
        dq=DQ.SUMMED,
    ),
    Stage(
        "sm80_bwd",
        file="sm80/bwd.py",
        parent="sm80_bwd_pipelined",
        idea="32 keys for each warp, or for a team of two",
        accepts=_ALL.plus("deterministic"),
        teaches=("LDGSTS", "LDS."),
        tiles="backward",
        goes_with="sm80_fwd",
        chapter=9,
        dq=DQ.SUMMED,
        top=True,
        hands_over=(("sm80_bwd_split", _is_deterministic),),
    ),
    Stage(
        "sm80_bwd_split",
        file="sm80/bwd_split.py",
        parent="sm80_bwd",
        idea="dQ in a kernel of its own: no atomics, the same bits every run",
        accepts=_ALL.plus("deterministic"),
        teaches=(),
        tiles="backward",
        goes_with="sm80_fwd",
        chapter=9,
        dq=DQ.OWN_KERNEL,
    ),
    Stage(
        "sm80_bwd_wide",
        file="sm80/bwd_wide.py",
        parent="sm80_bwd_split",
        idea="head dims to 576: a kernel for each gradient, and the head dim streamed in chunks",
        accepts=_WIDE.plus("deterministic"),
        teaches=(),
        tiles="wide_backward",
        goes_with="sm120_fwd_wide",
        chapter=19,
        dq=DQ.OWN_KERNEL,
        top=True,
    ),
    Stage(
        "sm90_fwd_tma",
        file="sm90/fwd_tma.py",
        parent="sm80_fwd_pipelined",
        idea="TMA moves the tiles, and mbarriers track them",
        accepts=_TEACHING,
        teaches=("UTMALDG", "UTMASTG"),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=10,
    ),
    Stage(
        "sm90_fwd_wgmma",
        file="sm90/fwd_wgmma.py",
        parent="sm90_fwd_tma",
        idea="WGMMA reads its operands from shared memory",
        accepts=_TEACHING,
        teaches=("HGMMA",),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=10,
    ),
    Stage(
        "sm90_fwd_specialized",
        file="sm90/fwd_specialized.py",
        parent="sm90_fwd_wgmma",
        idea="a producer warp, consumer warpgroups, `setmaxnreg`",
        accepts=_TEACHING,
        teaches=("USETMAXREG",),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=10,
    ),
    Stage(
        "sm90_fwd_pingpong",
        file="sm90/fwd_pingpong.py",
        parent="sm90_fwd_specialized",
        idea="one warpgroup's softmax runs under the other's GEMMs",
        accepts=_TEACHING,
        teaches=("BAR.ARV",),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=11,
    ),
    Stage(
        "sm90_fwd_overlap",
        file="sm90/fwd_overlap.py",
        parent="sm90_fwd_pingpong",
        idea="softmax overlaps the next GEMM inside a warpgroup",
        accepts=_TEACHING,
        teaches=("WARPGROUP.DEPBAR.LE gsb0, 0x1",),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=11,
    ),
    Stage(
        "sm90_fwd_lazy",
        file="sm90/fwd_lazy.py",
        parent="sm90_fwd_overlap",
        idea="O is rescaled only when a maximum grows by much",
        accepts=_TEACHING,
        teaches=(),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=11,
    ),
    Stage(
        "sm90_fwd_lpt",
        file="sm90/fwd_lpt.py",
        parent="sm90_fwd_lazy",
        idea="the longest tiles start first",
        accepts=_TEACHING,
        teaches=(),
        tiles="teaching",
        goes_with="sm90_bwd_basic",
        chapter=11,
    ),
    Stage(
        "sm90_fwd_persistent",
        file="sm90/fwd_persistent.py",
        parent="sm90_fwd_lpt",
        idea="one CTA stays on each SM",
        accepts=_TEACHING,
        teaches=("ATOMG",),
        tiles="teaching_persistent",
        goes_with="sm90_bwd_basic",
        chapter=11,
    ),
    Stage(
        "sm90_fwd",
        file="sm90/fwd.py",
        parent="sm90_fwd_persistent",
        idea="every option, on tiles that suit each shape",
        accepts=_ALL.plus("page_table", "return_max_logit"),
        teaches=("ATOMG",),
        tiles="forward",
        goes_with="sm90_bwd",
        chapter=11,
        top=True,
        packs_heads=True,
        has_many_tiles=True,
        loads_bias=True,
    ),
    Stage(
        "sm90_fwd_fp8",
        file="sm90/fwd_fp8.py",
        parent="sm90_fwd",
        idea="e4m3 WGMMA, and the V transpose it needs",
        accepts=_ALL_E4M3.plus(*DESCALES, *MODS, "page_table"),
        teaches=("QGMMA", "E4M3.F32.PACK"),
        tiles="e4m3",
        goes_with="sm90_bwd",
        chapter=17,
        top=True,
        packs_heads=True,
    ),
    Stage(
        "sm90_fwd_serving",
        file="sm90/fwd_serving.py",
        parent="sm90_fwd",
        idea="prompts and decodes in one launch, their keys shared out evenly on the device",
        accepts=_SERVING,
        teaches=("LDGSTS",),
        tiles="serving",
        goes_with="sm90_bwd",
        chapter=15,
        top=True,
        serves=True,
    ),
    Stage(
        "sm90_fwd_fp8_serving",
        file="sm90/fwd_fp8_serving.py",
        parent="sm90_fwd_serving",
        idea="the same scheduler under e4m3 WGMMA, for prompts and decodes alike",
        accepts=_ALL_E4M3.plus(*DESCALES, *_SERVING.options),
        teaches=("QGMMA", "E4M3.F32.PACK"),
        tiles="e4m3_serving",
        goes_with="sm90_bwd",
        chapter=17,
        top=True,
        serves=True,
    ),
    Stage(
        "sm90_fwd_wide",
        file="sm90/fwd_wide.py",
        parent="sm90_fwd_serving",
        idea="head dims to 512 and latent attention: a warpgroup for S, and two for O",
        accepts=_WIDE.plus(*_CACHES),
        teaches=("STSM",),
        tiles="wide_forward",
        goes_with="sm90_bwd_wide",
        chapter=19,
        top=True,
        serves=True,
    ),
    Stage(
        "sm90_fwd_wide_fp8",
        file="sm90/fwd_wide_fp8.py",
        parent="sm90_fwd_wide",
        idea="an e4m3 cache, widened to 16 bits in shared memory",
        accepts=_WIDE_E4M3.plus(*_CACHES, "k_descale", "v_descale"),
        teaches=("E4M3.UNPACK",),
        tiles="wide_forward",
        goes_with="sm90_bwd_wide",
        chapter=19,
        top=True,
        serves=True,
    ),
    Stage(
        "sm90_fwd_sparse",
        file="sm90/fwd_sparse.py",
        parent="sm90_fwd_wide",
        idea="top-k sparse attention: a token's heads are the rows, and its keys are gathered",
        accepts=_SPARSE.plus(*_CACHES),
        teaches=("ARRIVES.LDGSTSBAR",),
        tiles="wide_forward",
        goes_with="sm90_bwd_sparse",
        chapter=19,
        top=True,
        serves=True,
    ),
    Stage(
        "sm90_bwd_basic",
        file="sm90/bwd_basic.py",
        parent="sm80_bwd_pipelined",
        idea="the five GEMMs on WGMMA and TMA",
        accepts=_TEACHING,
        teaches=("UTMALDG", "HGMMA"),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED,
    ),
    Stage(
        "sm90_bwd_specialized",
        file="sm90/bwd_specialized.py",
        parent="sm90_bwd_basic",
        idea="a producer warp",
        accepts=_TEACHING,
        teaches=("USETMAXREG",),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED,
    ),
    Stage(
        "sm90_bwd_reduce",
        file="sm90/bwd_reduce.py",
        parent="sm90_bwd_specialized",
        idea="dQ by bulk reduce-add",
        accepts=_TEACHING,
        teaches=("UBLKRED",),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED_IN_FOURS,
    ),
    Stage(
        "sm90_bwd_overlap",
        file="sm90/bwd_overlap.py",
        parent="sm90_bwd_reduce",
        idea="dQ put off by a step, so the warpgroups drift apart",
        accepts=_TEACHING,
        teaches=("WARPGROUP.DEPBAR.LE gsb0, 0x2",),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED_IN_FOURS,
    ),
    Stage(
        "sm90_bwd",
        file="sm90/bwd.py",
        parent="sm90_bwd_overlap",
        idea="persistent CTAs, whose spare warps see to dQ's adds",
        accepts=_ALL.plus("deterministic"),
        teaches=("USETMAXREG", "UBLKRED"),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED_IN_FOURS,
        top=True,
        loads_bias=True,
        hands_over=(
            ("sm90_bwd_split", _lacks_registers),
            ("sm90_bwd_split", _cannot_take_turns),
            ("sm90_bwd_ordered", _is_deterministic),
            ("sm90_bwd_ordered", _sees_few_keys),
        ),
    ),
    Stage(
        "sm90_bwd_ordered",
        file="sm90/bwd_ordered.py",
        parent="sm90_bwd",
        idea="dQ's adds ordered by semaphores: the same bits every run, and no pass over dQ",
        accepts=_ALL.plus("deterministic"),
        teaches=("UBLKCP", "LDG.E.STRONG.GPU"),
        tiles="backward",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.SUMMED_IN_ORDER,
        loads_bias=True,
        hands_over=(("sm90_bwd_split", _lacks_registers), ("sm90_bwd_split", _has_blocks)),
    ),
    Stage(
        "sm90_bwd_split",
        file="sm90/bwd_split.py",
        parent="sm90_bwd",
        idea="dQ in a kernel of its own, and a warpgroup each for dK and dV",
        accepts=_ALL.plus("deterministic"),
        teaches=("BAR.ARV",),
        tiles="backward_split",
        goes_with="sm90_fwd",
        chapter=12,
        dq=DQ.OWN_KERNEL,
    ),
    Stage(
        "sm90_bwd_wide",
        file="sm90/bwd_wide.py",
        parent="sm90_bwd_split",
        idea="head dims to 576: a kernel for each gradient, on clusters of two CTAs",
        accepts=_WIDE.plus("deterministic"),
        teaches=("MULTICAST",),
        tiles="wide_backward",
        goes_with="sm90_fwd_wide",
        chapter=19,
        dq=DQ.OWN_KERNEL,
        top=True,
    ),
    Stage(
        "sm90_bwd_sparse",
        file="sm90/bwd_sparse.py",
        parent="sm90_bwd_wide",
        idea="dK and dV scattered by atomic adds, once a token's heads are summed",
        accepts=_SPARSE,
        teaches=("ADD.F32x4",),
        tiles="wide_backward",
        goes_with="sm90_fwd_sparse",
        chapter=19,
        dq=DQ.BY_TOKEN,
        top=True,
    ),
    Stage(
        "sm100_fwd_tcgen05",
        file="sm100/fwd_tcgen05.py",
        parent="sm90_fwd_wgmma",
        idea="`tcgen05.mma` with accumulators in TMEM",
        accepts=_TEACHING,
        teaches=("UTCHMMA", "UTCBAR", "LDTM", "STTM"),
        tiles="teaching",
        goes_with="sm100_bwd",
        chapter=13,
    ),
    Stage(
        "sm100_fwd",
        file="sm100/fwd.py",
        parent="sm100_fwd_tcgen05",
        idea="load, MMA, softmax and correction warps; two Q tiles in flight; P fed from TMEM",
        accepts=_SM100.plus("page_table", "return_max_logit"),
        teaches=("USETMAXREG", "UTCHMMA tmem["),
        tiles="forward",
        goes_with="sm100_bwd",
        chapter=13,
        top=True,
        packs_heads=True,
    ),
    Stage(
        "sm100_fwd_2cta",
        file="sm100/fwd_2cta.py",
        parent="sm100_fwd",
        idea="two CTAs share each MMA, so each holds and reads only half of K and V",
        accepts=_PAIRS,
        teaches=("UTCHMMA.2CTA", "UTCBAR.2CTA.MULTICAST"),
        tiles="forward_2cta",
        goes_with="sm100_bwd_2cta",
        chapter=20,
        packs_heads=True,
        ctas=2,
    ),
    Stage(
        "sm100_bwd",
        file="sm100/bwd.py",
        parent="sm90_bwd",
        idea="load, MMA, compute and reduce warps; S/P and dP/dQ share TMEM columns",
        accepts=_SM100.plus("deterministic"),
        teaches=("UTCHMMA tmem[", "LDTM", "USETMAXREG", "UBLKRED"),
        tiles="backward",
        goes_with="sm100_fwd",
        chapter=14,
        dq=DQ.SUMMED,
        top=True,
        hands_over=(
            ("sm80_bwd_split", _cannot_take_turns),
            ("sm100_bwd_ordered", _is_deterministic),
        ),
    ),
    Stage(
        "sm100_bwd_ordered",
        file="sm100/bwd_ordered.py",
        parent="sm100_bwd",
        idea="the reduce warps take turns at dQ: the same bits every run",
        accepts=_SM100.plus("deterministic"),
        teaches=("UBLKCP", "STG.E.STRONG.GPU"),
        tiles="backward",
        goes_with="sm100_fwd",
        chapter=14,
        dq=DQ.SUMMED_IN_ORDER,
        hands_over=(("sm80_bwd_split", _has_blocks),),
    ),
    Stage(
        "sm100_bwd_2cta",
        file="sm100/bwd_2cta.py",
        parent="sm100_bwd",
        idea="two CTAs share each MMA, and swap half of dS to halve the adds to dQ",
        accepts=_PAIRS,
        teaches=("UTCHMMA.2CTA", "UTMALDG.4D.MULTICAST", "UBLKCP"),
        tiles="backward_2cta",
        goes_with="sm100_fwd_2cta",
        chapter=21,
        dq=DQ.SUMMED,
        ctas=2,
    ),
    Stage(
        "sm120_fwd",
        file="sm120/fwd.py",
        parent="sm80_fwd",
        idea="a TMA producer warp over warp MMA in 99 KB; paged KV; split-KV",
        accepts=_SERVING,
        teaches=("UTMALDG.4D", "HMMA.16816"),
        tiles="forward",
        goes_with="sm80_bwd",
        chapter=15,
        top=True,
        serves=True,
    ),
    Stage(
        "sm120_fwd_wide",
        file="sm120/fwd_wide.py",
        parent="sm120_fwd",
        idea="head dims to 512 and latent attention, 16 rows at a time: four warps split the dim",
        accepts=_WIDE.plus(*_CACHES),
        teaches=("STS.128",),
        tiles="wide",
        goes_with="sm80_bwd_wide",
        chapter=19,
        top=True,
        serves=True,
    ),
    Stage(
        "sm120_fwd_fp8",
        file="sm120/fwd_fp8.py",
        parent="sm120_fwd",
        idea="an e4m3 KV cache, widened to 16 bits in registers",
        accepts=_E4M3_CACHE,
        teaches=("E4M3.UNPACK",),
        tiles="widened",
        goes_with="sm80_bwd",
        chapter=16,
        top=True,
        serves=True,
        narrower=READS_E4M3,
    ),
    Stage(
        "sm120_fwd_mxfp8",
        file="sm120/fwd_mxfp8.py",
        parent="sm120_fwd_fp8",
        idea="P and Q quantized too: block-scaled m16n8k32 MMA",
        accepts=_MX,
        teaches=("QMMA.SF.16832",),
        tiles="e4m3",
        goes_with="sm80_bwd",
        chapter=16,
        top=True,
        serves=True,
        narrower=BLOCK_SCALED,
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
