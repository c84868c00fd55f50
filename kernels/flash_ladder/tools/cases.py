"""The parity suite's cases. Every stage runs each one that it accepts.

They are the oracle's conformance suite, and the cases here, which aim at how these kernels are
built: their tiles at each head dim, their schedulers, splits, pages, and e4m3.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import cards, ladder
from flash_ladder.tools import modded, training_cases, wide_cases
from flash_ladder.tools.parity_case import ParityCase
from flash_oracle import conformance
from flash_oracle.conformance import Case
from flash_oracle.precision import E4M3

Cases = Iterator[ParityCase]

DIMS = (64, 128, 256)
SINK = (-math.inf, 0.0, 5.0, 60.0)
MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "align": "top_left"},
}

_GQA = Case(300, 300, batch=2, heads=4, group=2)
_PEAKED = replace(_GQA, inputs="peaked")


def _vary(name: str, base: Case, **changes: Any) -> ParityCase:
    return ParityCase(name, replace(base, **changes))


def _in_fp16(case: ParityCase) -> ParityCase:
    return replace(case, dtype=torch.float16)


def _tile_edges(dim: int) -> Cases:
    """Lengths round the edges of warps and of the first tiles."""
    lengths = [(1, 1), (1, 777), (17, 63), (64, 64), (65, 129), (128, 128), (127, 257), (257, 1)]
    yield from _masked(dim, lengths, "full", "causal")
    yield from _masked(dim, [(65, 129), (257, 1)], "top_left")


def _several_tiles(dim: int) -> Cases:
    yield from _masked(dim, [(193, 191), (1100, 1100)], "full", "causal")
    yield from _masked(dim, [(640, 130), (384, 1153)], *MASKS)


def _masked(dim: int, lengths: list[tuple[int, int]], *masks: str) -> Cases:
    for (q, k), mask in itertools.product(lengths, masks):
        yield _vary(f"{q}x{k}-{mask}", _PEAKED, len_q=q, len_k=k, dim=dim, **MASKS[mask])


def _windows(dim: int) -> Cases:
    """Every head dim gets every window and every shape, and a third of their combinations."""
    windows = [(0, 0), (1, None), (None, 5), (127, 0), (128, 129), (300, 40), (10**12, 10**12)]
    unequal = itertools.product([(200, 650), (650, 200)], [None, "top_left"])
    shapes = [((700, 700), None), *unequal]
    combinations = list(itertools.product(windows, shapes))
    base = replace(_PEAKED, batch=1, dim=dim)
    for (left, right), ((q, k), align) in combinations[DIMS.index(dim) :: len(DIMS)]:
        name = f"{q}x{k}-window-{left}-{right}-{align or 'bottom_right'}"
        yield _vary(name, base, len_q=q, len_k=k, window=(left, right), align=align)


def _many_tiles(dim: int) -> Cases:
    """Several tiles for each persistent CTA, so that every ring of slots wraps round."""
    base = Case(900, 900, batch=5, heads=24, group=2, dim=dim)
    yield _vary("many-tiles-full", base)
    yield _vary("many-tiles-causal", base, causal=True)
    yield _vary("many-tiles-window", base, window=(200, 0))


def _few_key_tiles(dim: int) -> Cases:
    """Long key tiles that are too few to fill the card, so that the backward splits them."""
    base = replace(_PEAKED, batch=1, dim=dim)
    yield _vary("split-cross", base, len_q=6000, len_k=77, heads=2, group=1)
    yield _vary("split-one-kv-head", base, len_q=700, len_k=700, heads=14, group=14, causal=True)
    lengths = (900, 0, 17, 130, 1)
    packed = replace(base, len_q=lengths, len_k=lengths, layout="packed", spare=3, unused="nan")
    yield _vary("split-packed", packed, batch=5, heads=7, group=7, causal=True)


def _tile_heights() -> Cases:
    """Enough heads to fill the card, so that the lengths alone decide how tall a tile is."""
    for dim, length in itertools.product((64, 72, 128), (120, 250, 380)):
        base = replace(_PEAKED, batch=11, heads=12, group=3, dim=dim, len_q=length, len_k=length)
        yield _vary(f"d{dim}-full-card-{length}", base)
        behind = replace(base, len_k=length + 700, causal=True)
        yield _vary(f"d{dim}-full-card-{length}-causal", behind)
        yield _vary(f"d{dim}-full-card-{length}-softcap", behind, softcap=5.0, window=(800, 0))
        lengths = tuple(range(length - 4, length + 7))
        yield _vary(
            f"d{dim}-full-card-{length}-packed", base, len_q=lengths, len_k=lengths, layout="packed"
        )


def _steep_values(dim: int) -> Cases:
    base = replace(_GQA, dim=dim, causal=True)
    long = replace(base, batch=1, len_q=200, len_k=4000)
    yield _in_fp16(_vary("fp16", base, inputs="peaked"))
    yield _in_fp16(_vary("fp16-falling", long, inputs="falling_steeply"))
    yield _vary("rising", long, inputs="rising_steeply")
    yield _vary("falling", long, inputs="falling_steeply")


def _usual_values(dim: int) -> Cases:
    base = replace(_GQA, dim=dim, causal=True)
    yield _vary("huge-scores", base, inputs="huge")
    yield _vary("v-mean-8", base, inputs="offset")
    yield _vary("dlse", base, len_k=200, loss="both")
    yield _vary("dlse-alone", base, loss="lse")
    yield _vary("scale1.0", base, scale=1.0)


def _odd_views(dim: int) -> Cases:
    base = replace(_GQA, dim=dim, causal=True)
    yield _vary("dim_first", base, view="dim_first")
    yield _vary("unaligned", base, view="unaligned")
    yield _vary("each_shared", base, view="each_shared", loss="sum")


def _usual_views(dim: int) -> Cases:
    base = replace(_GQA, dim=dim, causal=True)
    for view in ("fused", "heads_first", "sliced"):
        yield _vary(view, base, view=view)
    yield _vary("28-heads-on-4", base, len_q=19, heads=28, group=7)
    yield _vary("one-kv-head", base, heads=5, group=5)


def _extremes() -> Cases:
    equal = replace(_GQA, batch=1, len_q=96, len_k=96)
    # At 50,000 the textbook backward overflows dK, and `common.preprocess` must prevent that.
    for inputs in ("equal_100", "equal_1000", "equal_50000"):
        yield _in_fp16(_vary(f"{inputs}-fp16", equal, inputs=inputs))
    yield _vary("equal_1000-long", equal, len_q=70, len_k=700, inputs="equal_1000", causal=True)
    yield _vary(
        "offsets-past-int32", equal, len_q=288, len_k=288, causal=True, view="all_far_apart"
    )
    yield _vary("scale1e-45", _GQA, causal=True, scale=1e-45)
    yield ParityCase("batch-65536", Case(3, 5, batch=65536))
    yield ParityCase("long", Case(130, 40000, heads=2, group=2, dim=128, causal=True))


def _head_dims() -> Cases:
    for dim, dim_v in [
        (8, 8),
        (88, 88),
        (152, 152),
        (192, 128),
        (40, 232),
        (83, 85),
        (104, 56),
        (32, 200),
    ]:
        base = replace(_GQA, dim=dim, dim_v=dim_v, view="sliced")
        yield _vary(f"d{dim}v{dim_v}-causal", base, causal=True)
        yield _vary(f"d{dim}v{dim_v}-full", base, len_q=77, len_k=513)
        yield _vary(f"d{dim}v{dim_v}-split", base, batch=1, len_q=2000, len_k=150)


def _softcaps() -> Cases:
    base = replace(_PEAKED, len_q=333, len_k=250, loss="both")
    for name, mask in MASKS.items():
        yield _vary(f"softcap-{name}", base, softcap=3.0, **mask)
    yield _vary("softcap-negative-scale", base, softcap=30.0, scale=-1.0)


def _sinks() -> Cases:
    base = replace(_PEAKED, len_q=333, len_k=250, sink=SINK, loss="both")
    for name, mask in MASKS.items():
        yield _vary(f"sink-{name}", base, **mask)
    yield _vary("sink-no-keys", base, len_k=0)


_VARLEN = replace(_PEAKED, layout="packed", unused="nan", loss="both")
_PARTLY_USED = replace(
    _VARLEN, len_q=(0, 100, 136, 0, 1, 33), len_k=(7, 0, 84, 300, 1, 0), spare=50
)


def _varlen() -> Cases:
    """Packed and padded sequences, some of them empty, with NaN in every unused row."""
    even = replace(_VARLEN, len_q=(144, 288, 512), len_k=(144, 288, 512), spare=2)
    uneven = replace(_VARLEN, len_q=(0, 120, 136, 0, 1, 643), len_k=(250, 178, 84, 307, 1, 0))
    keys_used = replace(_VARLEN, len_q=128, len_k=(32, 64, 96, 48), layout="padded", spare=32)
    for name, mask in (MASKS | {"window": {"window": (40, 9)}}).items():
        yield _vary(f"packed-{name}", even, **mask)
        yield _vary(f"packed-with-empty-{name}", uneven, **mask)
        yield _vary(f"packed-seqused-{name}", _PARTLY_USED, layout="packed_padded", **mask)
        yield _vary(f"seqused_k-{name}", keys_used, **mask)
        yield _vary(f"seqused-{name}", _PARTLY_USED, layout="padded", **mask)
    causal = replace(_VARLEN, causal=True)
    yield _vary("packed-q-alone", causal, len_q=(1, 298), len_k=150, layout="packed_q", spare=1)
    yield _vary("packed-k-alone", causal, len_q=70, len_k=(333, 167), layout="packed_k")
    yield _vary("packed-no-batch", _VARLEN, batch=0, spare=5)
    yield _vary("packed-no-keys", _VARLEN, batch=1, len_q=4, len_k=0)
    yield ParityCase("packed-80000", Case(16, 16, batch=80000, layout="packed", causal=True))


def _varlen_in_16_bits() -> Cases:
    yield _vary("packed-far-apart", _VARLEN, len_q=(9, 279), len_k=(9, 279), view="all_far_apart")
    yield _in_fp16(_everything())


def _everything() -> ParityCase:
    base = replace(_PARTLY_USED, dim=128, layout="packed_padded")
    return _vary("everything", base, sink=SINK, softcap=5.0, window=(90, 0))


def _varlen_groups() -> Cases:
    """Wider tiles, and groups of heads that straddle them."""
    lengths = (1, 0, 19, 16, 297, 367)
    base = Case(lengths, lengths, layout="packed", spare=10, unused="nan", inputs="peaked")
    for dim, heads in ((64, 14), (128, 2), (128, 6), (128, 22), (256, 4)):
        name = f"d{dim}-packed-{heads}-heads-on-2"
        yield _vary(name, base, dim=dim, heads=heads, group=heads // 2, causal=True)


def _mods() -> Cases:
    """Mods that read tensors, and block masks that differ from head to head."""
    base = replace(_PEAKED, len_q=333, len_k=520, dim=128, loss="both")
    yield ParityCase("alibi", base, mods=modded.alibi)
    yield ParityCase("alibi-causal", replace(base, causal=True), mods=modded.alibi)
    yield ParityCase("bias-and-prefix", base, mods=modded.bias_and_prefix)
    small = replace(base, len_q=150, len_k=150, causal=True)
    for make in (modded.alibi, modded.bias_and_prefix, modded.documents):
        yield ParityCase(f"small-{make.__name__}", small, mods=make, documents=(7, 143))
    yield ParityCase("small-mask-as-bias", small, mods=modded.mask_as_bias(-1e4))
    lowest = (torch.finfo(dtype).min for dtype in (torch.bfloat16, torch.float32))
    for bias in (-1e4, -1e9, -1e30, *lowest):
        yield ParityCase(f"mask-as-bias{bias:.3g}", base, mods=modded.mask_as_bias(bias))
    for name, window in (("documents", None), ("documents-window", (99, 0))):
        square = replace(base, len_q=900, len_k=900, window=window)
        yield ParityCase(name, square, mods=modded.documents, documents=(1, 127, 400, 30, 342))

    padded = replace(base, len_q=(333, 70), len_k=(129, 520), layout="padded", unused="nan")
    yield ParityCase("d64-sloped-softcap", replace(padded, dim=64, softcap=5.0), mods=modded.sloped)
    for name, mask in MASKS.items():
        masked = replace(padded, **mask)
        yield ParityCase(f"blocks-by-head-{name}", masked, mods=modded.blocks_by_head)


def _caches(dim: int) -> Cases:
    """Pages and teams. Unused memory holds NaN, and unused table entries are wild."""
    used = (0, 1, 15, 16, 17, 129, 1000, 2048)
    base = Case(1, used, heads=8, group=4, dim=dim, inputs="peaked", layout="paged")
    base = replace(base, unused="nan", wild_table=True)
    causal = replace(base, causal=True)
    for size in (1, 5, 16, 32, 48, 128, 2048):
        yield _vary(f"pages-of-{size}", base, page_size=size)
    for splits in (1, 7):
        options = {"num_splits": splits}
        yield ParityCase(f"{splits}-splits", replace(causal, len_q=3), options=options)
    for queries, heads in ((1, 2), (1, 14), (5, 6), (2, 32), (19, 14), (1, 142), (300, 4)):
        name = f"paged-{queries}-queries-{heads}-heads"
        yield _vary(name, causal, len_q=queries, heads=heads, group=heads // 2)
    chunks = (0, 1, 1, 7, 0, 100, 1, 3)
    yield _vary("paged-packed", causal, len_q=chunks, layout="packed_paged", spare=2)
    yield _vary("paged-window", base, len_q=2, window=(200, 0))
    yield _vary("paged-top_left", causal, len_q=40, align="top_left")
    evicted = replace(base, batch=2, len_k=608, window=(100, 0), evicted=True)
    for queries in (1, 150):
        yield _vary(f"evicted-{queries}-queries", evicted, len_q=queries)
    if dim == 64:
        with_sink = replace(base, heads=4, group=2, sink=SINK)
        yield ParityCase("paged-sink", with_sink, options={"num_splits": 5})
        yield _in_fp16(_vary("paged-fp16", base))
    yield _vary("long-flat", _long_flat(dim), layout="paged", page_size=128)


def _batches(dim: int) -> Cases:
    """What a server sends: the scheduler's line, its queue, and both, by TMA and by row gather."""
    base = Case(1, 1, heads=8, group=4, dim=dim, inputs="peaked", layout="paged", causal=True)
    base = replace(base, unused="nan", wild_table=True, page_size=16)
    packed = replace(base, layout="packed_paged", spare=3)
    mixed = replace(packed, len_q=(1, 900, 4, 0, 1, 70), len_k=(5000, 1100, 333, 50, 1, 3000))
    recipes = {
        "one-long": replace(base, len_k=(30000, 70, 0, 700, 129), heads=16),
        "chunk-on-prefix": replace(base, batch=1, len_q=100, len_k=9000, heads=3, group=3),
        "mixed": mixed,
        "mixed-pages-of-3": replace(mixed, page_size=3),
        "mixed-window": replace(mixed, window=(1500, 0), evicted=True, page_size=1),
        "many-prompts": replace(packed, len_q=(2100, 40, 1300), len_k=(2100, 1040, 1300), heads=32),
    }
    for name, recipe in recipes.items():
        yield ParityCase(name, recipe)
        if dim == 128:
            yield ParityCase(f"invariant-{name}", recipe, options={"batch_invariant": True})


def _rare_batches() -> Cases:
    base = Case(3, (2500, 0, 300, 17), heads=4, group=2, inputs="peaked", layout="paged")
    base = replace(base, unused="nan", causal=True, page_size=16)
    yield _vary("2100-sequences", base, len_q=1, len_k=tuple(i * 37 % 200 for i in range(2100)))
    yield _vary("paged-huge-scores", base, inputs="huge")
    invariant = {"batch_invariant": True}
    yield ParityCase("invariant-sink", replace(base, sink=SINK), options=invariant)
    for dim, dim_v in ((96, 96), (192, 128), (16, 240)):
        for size in (16, 7):
            yield _vary(
                f"d{dim}v{dim_v}-pages-of-{size}", base, dim=dim, dim_v=dim_v, page_size=size
            )
    for make in (modded.alibi, modded.sloped):
        yield ParityCase(f"paged-{make.__name__}", replace(base, dim=128), mods=make)


def _long_flat(dim: int) -> Case:
    return Case(1, 131072, heads=4, group=4, dim=dim, inputs="nearly_flat")


def _by_dim(*families: Callable[[int], Cases], dims: Iterable[int] = DIMS) -> list[ParityCase]:
    return [
        replace(case, name=f"d{dim}-{case.name}")
        for dim in dims
        for family in families
        for case in family(dim)
    ]


_LONGER = (_several_tiles, _windows, _many_tiles)


def _as_mods() -> Cases:
    """The options that the host turns into mods."""
    yield ParityCase("bias", _PEAKED, mods=modded.learned_bias)
    yield _vary("chunk", _PEAKED, len_q=70, causal=True, chunk=100)


def _e4m3_cache() -> Cases:
    """A 16-bit Q over an e4m3 K and V."""

    def narrow(case: ParityCase, prefix: str = "e4m3", **options: Any) -> ParityCase:
        recipe = replace(case.recipe, e4m3_cache=True, descale="per_head")
        options |= case.options
        return replace(case, name=f"{prefix}-{case.name}", recipe=recipe, options=options)

    yield from map(narrow, _by_dim(_tile_edges, *_LONGER, _caches))
    yield from map(narrow, (*_by_dim(_batches, dims=[128]), *_rare_batches()))
    views = (*_usual_views(64), *_odd_views(64))
    yield from (narrow(case) for case in views if case.name != "fused")  # that takes one dtype
    yield from map(narrow, (*_varlen(), _in_fp16(_everything()), *_as_mods()))
    for case in _by_dim(_caches):
        if case.name.endswith(("pages-of-16", "paged-packed")):
            yield narrow(case, "e4m3-q", quantize_q=True)
    few = replace(_GQA, batch=1, len_q=5, len_k=96)
    for inputs in ("equal_1000", "equal_3e6", "equal_1e7", "equal_1e12"):  # K stops at 448
        yield narrow(_vary(inputs, few, inputs=inputs))
    yield narrow(ParityCase("faint", Case(5, 30, heads=8, inputs="faint")))


def _all_e4m3() -> Cases:
    """Q, K and V in e4m3."""
    shapes = [*_by_dim(_tile_edges, *_LONGER), *_e4m3_head_dims()]
    cases = [*shapes, *_odd_views(64), *_sinks(), *_softcaps(), *_varlen(), *_varlen_groups()]
    cases += [
        _vary(f"by-key-{case.name}", case.recipe, view="v_by_key")
        for case in shapes
        if case.name.endswith("causal")
    ]
    cases += [_vary(f"equal{s:g}", _GQA, inputs="equal_200", scale=s) for s in (1.0, 30.0, 1e4)]
    cases += [*_by_dim(_caches), *_by_dim(_batches, dims=[128]), *_rare_batches(), *_mods()]
    cases += [ParityCase(f"d{dim}-long-flat-dense", _long_flat(dim)) for dim in DIMS]
    for case in (*cases, *_as_mods()):
        is_slow = case.name == "2100-sequences"  # in the oracle
        if case.dtype != torch.float16 and not is_slow:
            recipe = replace(case.recipe, descale="per_head")
            yield replace(case, name=f"all-e4m3-{case.name}", recipe=recipe, dtype=E4M3)


def _e4m3_head_dims() -> Cases:
    """Every width of tile, and dims that end halfway through a GEMM's step of 32."""
    for dim, dim_v in ((16, 16), (96, 96), (80, 112), (192, 128), (48, 208), (176, 144)):
        base = replace(_PEAKED, dim=dim, dim_v=dim_v)
        yield _vary(f"d{dim}v{dim_v}-causal", base, len_k=777, causal=True)


def _from_the_oracle(cases: Iterable[Case], dtype: torch.dtype, prefix: str = "") -> Cases:
    return (ParityCase(prefix + case.name, case, dtype) for case in cases)


CONFORMANCE = (
    *_from_the_oracle(conformance.cases(), torch.bfloat16),
    *_from_the_oracle(conformance.cases(families="e4m3_cache"), torch.bfloat16),
    *_from_the_oracle(conformance.cases(E4M3), E4M3, "all-e4m3-"),
)
FOR_KERNELS = (
    *_by_dim(*_LONGER, _few_key_tiles, _steep_values, _odd_views),
    # At dim 64 the conformance suite has cases of these kinds.
    *_by_dim(_tile_edges, _usual_values, _usual_views, dims=(128, 256)),
    *_tile_heights(),
    *_extremes(),
    *_head_dims(),
    *_softcaps(),
    *_sinks(),
    *_varlen(),
    *_varlen_in_16_bits(),
    *_by_dim(_caches, _batches),
    *_rare_batches(),
    *_e4m3_cache(),
    *_varlen_groups(),
    *_mods(),
    *training_cases.CASES,
    *wide_cases.CASES,
    *_all_e4m3(),
)
CASES = (*FOR_KERNELS, *CONFORMANCE)


@functools.cache
def for_stage(stage: ladder.Stage, capability: cards.Capability | None = None) -> list[ParityCase]:
    """The cases that a stage takes on that card, where a stand-in may take fewer, or on its own."""
    return [case for case in CASES if case.accepted_by(stage, capability)]


def to_racecheck(
    stage: ladder.Stage, capability: cards.Capability | None = None
) -> list[ParityCase]:
    """The cases for `racecheck`, which follows every access to shared memory and so is slow.

    A race depends on the kernel and on how its loops run, not on the values. So it gets the small
    cases that aim at the kernels, and for each compiled kernel the largest of middling size,
    or if it has none, its smallest.
    """
    sized = (case for case in for_stage(stage, capability) if case.workload.batch < 100)
    scores = {
        case.name: case.workload.flops() / (2 * (case.workload.head_dim + case.workload.dim_v))
        for case in sized
    }
    by_size = sorted((case for case in CASES if case.name in scores), key=lambda c: scores[c.name])
    card, for_kernel = cards.capability_of(stage.arch), {}
    for case in by_size:
        if (spec := case.specs(stage, card)[-1]) not in for_kernel or scores[case.name] <= 2**19:
            for_kernel[spec] = case.name
    small = {case.name for case in FOR_KERNELS if scores.get(case.name, math.inf) <= 2**16}
    return [case for case in by_size if case.name in small or case.name in for_kernel.values()]
