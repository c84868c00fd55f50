"""The parity suite's cases. Every stage runs each one that it accepts."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import cards, ladder
from flash_ladder.tools import edits, modded
from flash_ladder.tools.workload import Workload

CAUSAL: dict[str, Any] = {"causal": True}
TOP_LEFT: dict[str, Any] = {"causal": True, "align": "top_left"}
SINK: dict[str, Any] = {"sink": [-math.inf, 0.0, 5.0, 60.0]}
MASKS = {"full": {}, "causal": CAUSAL, "top_left": TOP_LEFT}


def _shapes(dim: int) -> Iterator[Workload]:
    """Lengths round the edges of warps and tiles, under every mask."""
    lengths = [(1, 1), (1, 777), (17, 63), (64, 64), (65, 129), (128, 128), (127, 257), (193, 191)]
    lengths += [(257, 1), (640, 130), (384, 1153), (1100, 1100)]
    for (q, k), (mask, options) in itertools.product(lengths, MASKS.items()):
        yield Workload(f"{q}x{k}-{mask}", 2, q, k, head_dim=dim, options=options, edit=edits.peaked)

    windows = [(0, 0), (1, None), (None, 5), (127, 0), (128, 129), (300, 40), (10**12, 10**12)]
    for (left, right), (q, k) in itertools.product(windows, [(700, 700), (200, 650), (650, 200)]):
        for align in ("bottom_right", "top_left")[: 1 + (q != k)]:
            options = {"window": (left, right), "align": align}
            name = f"{q}x{k}-window-{left}-{right}-{align}"
            yield Workload(name, 1, q, k, head_dim=dim, options=options, edit=edits.peaked)

    # Several tiles for each persistent CTA, so that every ring of slots wraps round.
    for mask, options in (("full", {}), ("causal", CAUSAL), ("window", {"window": (200, 0)})):
        yield Workload(f"many-tiles-{mask}", 5, 900, 900, 24, 12, dim, options=options)


def _values(dim: int) -> Iterator[Workload]:
    base = Workload("", head_dim=dim, options=CAUSAL)
    long = replace(base, batch=1, seqlen_q=200, seqlen_k=4000)
    yield replace(base, name="fp16", dtype=torch.float16, edit=edits.peaked)
    yield replace(long, name="fp16-rising", dtype=torch.float16, edit=edits.sloped(100, -100))
    yield replace(long, name="rising", edit=edits.sloped(100, -100))
    yield replace(long, name="falling", edit=edits.sloped(-100, 100))
    yield replace(base, name="huge-scores", edit=edits.huge_scores)
    yield replace(base, name="v-mean-8", edit=edits.v_with_a_mean)
    yield replace(base, name="dlse", seqlen_k=200, dlse=True)
    yield replace(base, name="dlse-alone", dlse=True, edit=edits.loss_on_lse_alone)
    for scale in (1.0, 0.0, -0.3, 1e-45) if dim == 64 else (1.0,):
        yield replace(base, name=f"scale{scale}", options=CAUSAL | {"scale": scale})


def _layouts(dim: int) -> Iterator[Workload]:
    base = Workload("", head_dim=dim, options=CAUSAL)
    yield replace(base, name="fused-qkv", edit=edits.fused)
    yield replace(base, name="heads-first", edit=edits.stored_with_swapped(1, 2))
    yield replace(base, name="dim-first", edit=edits.stored_with_swapped(1, 3))
    yield replace(base, name="broadcast", edit=edits.broadcast)
    yield replace(base, name="among-nans", edit=edits.among_nans(8))
    yield replace(base, name="unaligned", edit=edits.among_nans(1))
    yield replace(base, name="28-heads-on-4", seqlen_q=19, heads=28, heads_kv=4)
    yield replace(base, name="one-kv-head", heads=5, heads_kv=1)


def _singles() -> Iterator[Workload]:
    yield Workload("ramp-5x2", 1, 5, 2, 1, 1, options=CAUSAL, edit=edits.ramp)
    yield Workload("ramp-2x5", 1, 2, 5, 1, 1, options=CAUSAL, edit=edits.ramp)
    yield Workload("ramp-2x5-top_left", 1, 2, 5, 1, 1, options=TOP_LEFT, edit=edits.ramp)
    yield Workload("ramp-window", 1, 8, 8, 1, 1, options={"window": (3, 0)}, edit=edits.ramp)
    yield Workload("far-below-zero", 1, 1, 64, 1, 1, 128, edit=edits.far_below_zero)
    for value, dtype in itertools.product((100, 1000, 50000), (torch.bfloat16, torch.float16)):
        equal = Workload("", 1, 96, 96, dtype=dtype, edit=edits.all_equal(value))
        yield replace(equal, name=f"all-{value}-{str(dtype).removeprefix('torch.')}")
    yield Workload("one-token-of-133120", 1, 1, 1, head_dim=128, edit=edits.all_equal(133120))
    yield Workload("all-1000-long", 1, 70, 700, options=CAUSAL, edit=edits.all_equal(1000))
    yield Workload("offsets-past-int32", 1, 288, 288, options=CAUSAL, edit=edits.far_apart)
    yield Workload("batch-65536", 65536, 3, 5, 1, 1)
    yield Workload("long", 1, 130, 40000, 2, 1, 128, options=CAUSAL)
    yield Workload("no-batch", batch=0)
    yield Workload("no-queries", seqlen_q=0)
    yield Workload("no-keys", seqlen_k=0)


def _head_dims() -> Iterator[Workload]:
    for dim, dim_v in [(8, 8), (88, 88), (152, 152), (192, 128), (40, 232), (83, 85), (104, 56)]:
        base = Workload("", head_dim=dim, head_dim_v=dim_v, edit=edits.among_nans(8))
        yield replace(base, name=f"d{dim}v{dim_v}-causal", options=CAUSAL)
        yield replace(base, name=f"d{dim}v{dim_v}-full", seqlen_q=77, seqlen_k=513)


def _softcaps_and_sinks() -> Iterator[Workload]:
    base = Workload("", seqlen_q=333, seqlen_k=250, dlse=True, edit=edits.peaked)
    for mask, options in MASKS.items():
        yield replace(base, name=f"softcap-{mask}", options=options | {"softcap": 3.0})
        yield replace(base, name=f"sink-{mask}", options=options | SINK)
    yield replace(base, name="softcap-negative-scale", options={"softcap": 30.0, "scale": -1.0})
    yield replace(base, name="sink-no-keys", seqlen_k=0, options=SINK)


def _ragged() -> Iterator[Workload]:
    def case(name: str, batch: int, q: int, k: int, **options: Any) -> Workload:
        return Workload(
            name, batch, q, k, options=options, dlse=True, edit=edits.nan_in_unused_rows
        )

    def packed(offsets_q: list[int], offsets_k: list[int] | None = None) -> dict[str, Any]:
        return {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k or offsets_q}

    uneven = packed([0, 0, 120, 256, 256, 257, 900], [0, 250, 428, 512, 819, 820, 820])
    some = {"seqused_q": [0, 100, 136, 0, 1, 33], "seqused_k": [7, 0, 84, 300, 1, 0]}
    for mask, more in (MASKS | {"window": {"window": (40, 9)}}).items():
        yield case(f"packed-{mask}", 3, 946, 946, **packed([0, 144, 432, 944]), **more)
        yield case(f"packed-with-empty-{mask}", 6, 900, 820, **uneven, **more)
        yield case(f"packed-seqused-{mask}", 6, 900, 820, **uneven, **some, **more)
        yield case(f"seqused_k-{mask}", 4, 128, 128, seqused_k=[32, 64, 96, 48], **more)
        yield case(f"seqused-{mask}", 6, 200, 300, **some, **more)
    yield case("packed-q-alone", 2, 300, 150, cu_seqlens_q=[0, 1, 299], causal=True)
    yield case("packed-k-alone", 2, 70, 500, cu_seqlens_k=[0, 333, 500], causal=True)
    yield case("packed-no-batch", 0, 5, 5, **packed([0]))
    yield case("packed-no-keys", 1, 5, 0, **packed([0, 4], [0, 0]))
    yield replace(
        case("packed-far-apart", 2, 288, 288, **packed([0, 9, 288])), edit=edits.far_apart
    )
    many = packed(list(range(0, 16 * 80001, 16)))
    yield Workload("packed-80000", 80000, 16 * 80000, 16 * 80000, 1, 1, options=many | CAUSAL)
    everything = case(
        "everything", 6, 900, 820, **uneven, **some, **SINK, softcap=5.0, window=(90, 0)
    )
    yield replace(everything, head_dim=128, dtype=torch.float16)


def _ragged_groups() -> Iterator[Workload]:
    """Wider tiles, and groups of heads that straddle them."""
    offsets = [0, 1, 1, 20, 36, 333, 700]
    options = CAUSAL | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    base = Workload("", 6, 710, 710, options=options, edit=edits.nan_in_unused_rows)
    for dim, heads in ((64, 14), (128, 2), (128, 6), (128, 22), (256, 4)):
        yield replace(base, name=f"d{dim}-packed-{heads}-heads-on-2", head_dim=dim, heads=heads)


def _mods() -> Iterator[Workload]:
    base = Workload("", 2, 333, 520, head_dim=128, dlse=True, edit=edits.peaked)
    ragged = {"seqused_q": [333, 70], "seqused_k": [129, 520]}
    square = replace(base, seqlen_q=900, seqlen_k=900, documents=(1, 127, 400, 30, 342))
    yield replace(base, name="alibi", mods=modded.alibi)
    yield replace(base, name="alibi-causal", mods=modded.alibi, options=CAUSAL)
    yield replace(base, name="bias-and-prefix", mods=modded.bias_and_prefix)
    small = replace(base, seqlen_q=150, seqlen_k=150, documents=(7, 143))
    for make in (modded.alibi, modded.bias_and_prefix, modded.documents):
        yield replace(small, name=f"small-{make.__name__}", mods=make, options=CAUSAL)
    for bias in (
        -1e4,
        -1e9,
        -1e30,
        torch.finfo(torch.bfloat16).min,
        torch.finfo(torch.float32).min,
    ):
        yield replace(base, name=f"mask-as-bias{bias:.3g}", mods=modded.mask_as_bias(bias))
    yield replace(square, name="documents", mods=modded.documents)
    yield replace(
        square, name="documents-window", mods=modded.documents, options={"window": (99, 0)}
    )
    yield replace(
        base,
        name="d64-sloped-softcap-ragged",
        head_dim=64,
        mods=modded.sloped,
        options=ragged | {"softcap": 5.0},
        edit=edits.nan_in_unused_rows,
    )
    for mask, options in MASKS.items():
        yield replace(
            base,
            name=f"blocks-by-head-{mask}",
            mods=modded.blocks_by_head,
            options=ragged | options,
        )


def _caches(dim: int) -> Iterator[Workload]:
    """For the serving stages: pages, splits and teams."""
    used = [0, 1, 15, 16, 17, 129, 1000, 2048]
    base = Workload("", 8, 1, 2048, 8, 2, dim, page_size=16, edit=edits.nan_in_unused_pages)

    def case(name: str, options: dict[str, Any], **changes: Any) -> Workload:
        return replace(base, name=name, options={"seqused_k": used} | options, **changes)

    for size in (16, 32, 128, 2048):
        yield case(f"pages-of-{size}", {}, page_size=size)
    for splits in (1, 2, 7, 128):
        yield case(f"{splits}-splits", CAUSAL | {"num_splits": splits}, seqlen_q=3)
    for queries, heads in ((1, 2), (1, 14), (5, 6), (2, 32), (19, 14), (1, 142), (300, 4)):
        yield case(f"paged-{queries}-queries-{heads}-heads", CAUSAL, seqlen_q=queries, heads=heads)
    offsets = [0, 0, 1, 2, 9, 9, 109, 110, 113]
    yield case("paged-packed", CAUSAL | {"cu_seqlens_q": offsets}, seqlen_q=115)
    yield case("paged-window", {"window": (200, 0)}, seqlen_q=2)
    yield case("paged-top_left", TOP_LEFT, seqlen_q=40)
    for queries in (1, 150):
        evicted = Workload("", 2, queries, 608, 8, 2, dim, page_size=16, edit=edits.evicted_pages)
        yield replace(evicted, name=f"evicted-{queries}-queries", options={"window": (100, 0)})
    if dim == 64:
        yield case("paged-sink", SINK | {"num_splits": 5}, heads=4)
        yield case("paged-fp16", {}, dtype=torch.float16)
    yield Workload("long-flat", 1, 1, 131072, 4, 1, dim, page_size=128, edit=edits.nearly_flat)


def _in_every_dim(*families: Callable[[int], Iterator[Workload]]) -> list[Workload]:
    return [
        replace(case, name=f"d{dim}-{case.name}")
        for dim in (64, 128, 256)
        for family in families
        for case in family(dim)
    ]


def _e4m3() -> Iterator[Workload]:
    for case in (*_in_every_dim(_shapes, _caches), *_layouts(64), *_ragged()):
        yield replace(case, name=f"e4m3-{case.name}", e4m3=True)
    for case in _in_every_dim(_caches):
        if case.name.endswith(("pages-of-16", "paged-packed")):
            options = case.options | {"quantize_q": True}
            yield replace(case, name=f"e4m3-q-{case.name}", e4m3=True, options=options)
    for value in (1000, 3e6, 1e7, 1e12):  # K is cut off at 224, and Q is not
        yield Workload(f"e4m3-all-{value:g}", 1, 5, 96, e4m3=True, edit=edits.all_equal(value))
    yield Workload("e4m3-faint", 1, 5, 30, 8, 8, e4m3=True, edit=edits.faint)


def _all_e4m3() -> Iterator[Workload]:
    def narrow(case: Workload, **changes: Any) -> Workload:
        name = f"all-e4m3-{'by-key-' * len(changes)}{case.name}"
        return replace(case, name=name, dtype=torch.float8_e4m3fn, e4m3=True, **changes)

    sinks = (case for case in _softcaps_and_sinks() if "sink" in case.name)
    yield from map(narrow, (*_in_every_dim(_shapes), *_layouts(64), *sinks))
    yield from (
        narrow(case) for case in (*_ragged(), *_ragged_groups()) if case.name != "everything"
    )
    yield from (narrow(c, v_by_key=True) for c in _in_every_dim(_shapes) if "causal" in c.name)
    for scale in (1.0, 30.0, 1e4):
        yield narrow(
            Workload(f"equal{scale:g}", options={"scale": scale}, edit=edits.all_equal(200))
        )
    for scale in (0.0, -0.3):
        yield narrow(Workload(f"scale{scale}", options=CAUSAL | {"scale": scale}))
    for dim in (64, 128, 256):
        yield narrow(Workload(f"d{dim}-long-flat", 1, 1, 131072, 4, 1, dim, edit=edits.nearly_flat))


CASES = (
    *_in_every_dim(_shapes, _values, _layouts),
    *_singles(),
    *_head_dims(),
    *_softcaps_and_sinks(),
    *_ragged(),
    *_in_every_dim(_caches),
    *_e4m3(),
    *_ragged_groups(),
    *_mods(),
    *_all_e4m3(),
)


@functools.cache
def for_stage(stage: ladder.Stage, capability: cards.Capability | None = None) -> list[Workload]:
    """On that card, where a stand-in may take fewer, or else on the stage's own."""
    return [case for case in CASES if case.accepted_by(stage, capability)]


def to_racecheck(stage: ladder.Stage, capability: cards.Capability | None = None) -> list[Workload]:
    """That tool follows every access to shared memory, and is too slow for the large cases.

    A race depends on the kernel and on how its loops run, not on the values. So it gets every
    small case, and for each compiled kernel the largest of middling size.
    """

    def scores(case: Workload) -> float:
        return case.flops() / (2 * (case.head_dim + case.dim_v))

    affordable = sorted(
        (c for c in for_stage(stage, capability) if c.batch < 100 and scores(c) <= 2**19),
        key=scores,
    )
    card = cards.capability_of(stage.arch)
    largest = {case.specs(stage, card)[-1]: case for case in affordable}.values()
    return [case for case in affordable if scores(case) <= 2**16 or case in largest]
