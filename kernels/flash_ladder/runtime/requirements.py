"""What a call asks of a stage, and of its compiled kernel, from its shapes and options."""

import torch

from flash_ladder import cards, ladder
from flash_ladder.abi import E4M3, TRAITS
from flash_ladder.mods import program
from flash_ladder.needs import LEARNED_AND_WIDE
from flash_ladder.runtime import query_tiles, serving, shapes
from flash_ladder.runtime.options import Options
from flash_ladder.runtime.serving import Serving
from flash_ladder.runtime.shapes import Meta
from flash_ladder.runtime.sizes import H100_SMS, Sizes

LEAST_POSITIVE_SCALE = 1e-30  # safely above what fp32 flushes to zero

_FEW_ROWS, _MANY_KEYS = 64, 1024  # for one KV head of one sequence
_FEW_QUERIES = 32
_WORTH_SPLITTING = 2048  # planning and merging tall splits take as long as a tile of this many keys
_MOD_OF_RESULT = {
    "score": "score_mod",
    "slope": "score_mod",
    "mask": "mask_mod",
    "block_mask": "block_mask",
}


def needs_of(
    qkv: tuple[Meta, Meta, Meta],
    tables: dict[str, Meta],
    captured: list[Meta],
    options: Options,
    batch: int,
) -> ladder.Needs:
    q, k, v = qkv
    results = program.parse(options.mods).results
    mods = {_MOD_OF_RESULT[result] for result in results}
    dtype, dims = str(q.dtype).removeprefix("torch."), (int(q.shape[-1]), int(v.shape[-1]))
    odd_pages = [ladder.ODD_PAGES] * serving.has_odd_pages(k, tables)
    wide_tables = [LEARNED_AND_WIDE] * bool(options.learned and max(dims) > 256)
    return ladder.Needs(
        dtype,
        *dims,
        frozenset({*tables, *options.in_use(), *mods, *odd_pages, *wide_tables}),
        e4m3_cache=k.dtype == torch.float8_e4m3fn,
        sloped=bool(options.softcap) or "slope" in results,
        # With `num_splits=1` a row's bits must not depend on the batch, and this choice does.
        decodes=options.num_splits != 1 and _reads_a_cache(q, k, tables, batch),
        bias_tiles=max(dims) <= 128 and _suits_tiles(q, k, tables, captured, options, batch),
        reads_by_pair=program.parse(options.mods).reads_by_pair,
    )


def _suits_tiles(
    q: Meta, k: Meta, tables: dict[str, Meta], captured: list[Meta], options: Options, batch: int
) -> bool:
    """Whether the mods add a bias of Q's dtype, which the host knows to cover every pair."""
    mods = program.parse(options.mods)
    has_unknown_lengths = tables.keys() & {"cu_seqlens_q", "cu_seqlens_k", "page_table"}
    if mods.bias is None or mods.blocks or options.softcap or has_unknown_lengths:
        return False
    bias, pairs = captured[mods.table_of(mods.bias)], (batch, q.shape[2], q.shape[1], k.shape[1])
    modes = zip(mods.index_of(mods.bias), bias.shape, pairs, strict=True)
    return bias.dtype == q.dtype and all(i == "0" or has >= needs for i, has, needs in modes)


def _reads_a_cache(q: Meta, k: Meta, tables: dict[str, Meta], batch: int) -> bool:
    """Whether the keys are many beside the queries, so that they may need sharing out."""
    queries, keys = (t.shape[:-2].numel() for t in (q, k))
    rows, lines = queries * q.shape[-2], batch * k.shape[-2]
    has_few_rows = rows <= _FEW_ROWS * lines
    if table := tables.get("page_table"):
        return has_few_rows or table.shape[1] * k.shape[1] > _MANY_KEYS
    if keys < _MANY_KEYS * batch:
        return False
    if has_few_rows and (queries <= _FEW_QUERIES * batch or "seqused_k" in tables):
        return True
    if keys >= 4 * queries and tables.keys() >= {"cu_seqlens_q", "seqused_k"}:
        return True
    idle = 1 - max(rows / 128, lines) / H100_SMS  # the share of the SMs that get no tile
    return idle * keys >= _WORTH_SPLITTING * batch


def known_lengths(
    q: Meta, k: Meta, tables: dict[str, Meta], cache: Serving | None
) -> dict[str, int]:
    """The lengths that the host knows: of q or k, if no table can make its sequences shorter."""
    whole = {"q": q.shape[-3], "k": cache.capacity if cache else k.shape[-3]}
    return {s: n for s, n in whole.items() if not {f"cu_seqlens_{s}", f"seqused_{s}"} & set(tables)}


def packs_heads(stage: ladder.Stage, needs: ladder.Needs, sizes: Sizes) -> bool:
    """Whether dense queries should go to the varlen kernel, which has PackGQA."""
    fits = sizes.lines * sizes.group * sizes.queries < shapes.MOST_ROWS
    if not (stage.packs_heads and sizes.group > 1 and fits):
        return False
    if sizes.queries <= _FEW_ROWS:
        return True
    has_choice = stage.has_many_tiles and not needs.runs_mods
    return has_choice and query_tiles.gains_by_packing(sizes, needs.head_dim, needs.head_dim_v)


def forward_traits(
    stage: ladder.Stage, needs: ladder.Needs, scale: float, varlen: bool, v_by_key: bool
) -> dict[str, bool]:
    all_e4m3 = needs.dtype == E4M3  # that stage sees to the scale's sign itself
    # K's descale joins the scale, and is not known here.
    may_be_negative = scale < LEAST_POSITIVE_SCALE or needs.e4m3_cache
    return dict.fromkeys(needs.options & TRAITS.keys(), True) | {
        "any_scale": may_be_negative and not ("softcap" in needs.options or all_e4m3),
        "varlen": varlen and not stage.serves,
        "e4m3": needs.e4m3_cache and not all_e4m3,
        "paged": "page_table" in needs.options and not stage.serves,
        "bias_tiles": needs.bias_tiles and stage.loads_bias,
        "v_by_key": v_by_key and all_e4m3 and not (varlen or stage.serves),
    }


def load_traits(
    stage: ladder.Stage, needs: ladder.Needs, arch: str, is_latent: bool
) -> dict[str, bool]:
    """How a serving stage loads K and V."""
    uses_tma = cards.has_tma(arch) and not needs.options & {ladder.ODD_PAGES, "key_indices"}
    return {
        "gather": stage.serves and not uses_tma,
        "latent": is_latent and stage.accepts.leaves is not None,
    }


def tile_trait(
    stage: ladder.Stage, needs: ladder.Needs, sizes: Sizes, packs_gqa: bool
) -> dict[str, bool]:
    """The trait for another height of tile, if the stage has such tiles and one is quicker."""
    if stage.serves and needs.dtype == E4M3:
        return {"rows_128": sizes.queries * sizes.group <= 128}
    if not stage.has_many_tiles or needs.runs_mods or "page_table" in needs.options:
        return {}
    if sizes.is_packed and not sizes.may_follow_batch:
        return {}
    trait = query_tiles.trait(sizes, needs.head_dim, needs.head_dim_v, packs_gqa)
    return {trait: True} if trait else {}


def backward_traits(
    stage: ladder.Stage, needs: ladder.Needs, varlen: bool, is_latent: bool
) -> dict[str, bool]:
    """The traits of a backward. It needs no sink: the host computes that gradient itself."""
    named = needs.for_direction(backward=True).options & TRAITS.keys() - {"sink"}
    scatters = stage.dq is ladder.DQ.BY_TOKEN
    sums = {
        "accumulate": not (stage.is_split or scatters),
        "in_order": stage.dq is ladder.DQ.SUMMED_IN_ORDER,
        "scatter": scatters,
        "latent": scatters and is_latent,
    }
    return (
        dict.fromkeys(named, True)
        | {"varlen": varlen, "bias_tiles": needs.bias_tiles and stage.loads_bias}
        | sums
    )
