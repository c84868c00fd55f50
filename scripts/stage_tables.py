"""Write the docs' tables about the stages, from the registry and from walkthroughs/results/."""

import json
from collections import Counter
from pathlib import Path

from flash_ladder import cards, ladder
from flash_ladder.ladder import Stage
from flash_ladder.sm100 import tmem_map
from flash_ladder.tools import cases, grid, peers, results
from flash_ladder.tools.bench import FA3_E4M3, INVARIANT, Summary, best_peer, file_of, ratio
from flash_ladder.tools.results import Record
from flash_ladder.tools.speeds import RESULTS, card, headline, in_words, own_speeds, staleness
from markdown_tables import rewrite, table

ROOT = Path(__file__).parent.parent
_MANUAL = ("api", "benchmarks", "blackwell", "proofs")
PAGES = [ROOT / "README.md", *(ROOT / f"walkthroughs/manual/{n}.md" for n in _MANUAL)]
LADDER_CASES = grid.one_for_each_dim("causal")
_TRAINING = ("dense", "gqa", "window", "varlen")


def recorded(file: str) -> dict[Stage, Record]:
    records = results.read(RESULTS / file)
    return {stage: records[name] for name, stage in ladder.STAGES.items() if name in records}


def label(stage: Stage, record: Record | None = None) -> str:
    name = f"**`{stage.name}`**" if stage.top else f"`{stage.name}`"
    return name + (staleness(stage, record) if record else "")


def proved(stage: Stage) -> str:
    if (record := recorded(results.PROOFS).get(stage)) is None:
        return ""
    if not all(proof["holds"] for proof in record["proofs"]):
        return "**a proof fails**"
    return f"proofs{staleness(stage, record)}"


def how_run(stage: Stage, record: Record | None) -> str:
    """The mark of the README's legend, with anything that falls short of it."""
    if record is None:
        return "**no parity record**"
    arch = record["machine"]["arch"]
    capability = cards.capability_of(arch)
    how = "native" if arch == stage.arch else f"{arch} build"
    how = "stand-in" if stage.stands_in_on(capability) else how
    if not (record["passed"] and all(found["clean"] for found in record["sanitized"].values())):
        return f"{how} **fails**{staleness(stage, record)}"
    newer = len(cases.for_stage(stage, capability)) - record["cases"]
    return how + (staleness(stage, record) or f" **but for {newer} new cases**" * (newer > 0))


def stages() -> str:
    runs, speed, words = recorded(results.PARITY), own_speeds(), in_words()
    rows = []
    for stage in ladder.STAGES.values():
        figures = ["", "", ""]
        if (record := speed.get(stage)) and (found := headline(stage, record)):
            figures = [words[stage], ratio(found[1].to_parent), ratio(found[1].to_best_peer)]
        link = f"[{label(stage)}](kernels/{stage.module.replace('.', '/')}.py)"
        marks = filter(None, (how_run(stage, runs.get(stage)), proved(stage)))
        rows.append([link, stage.idea, *figures, ", ".join(marks)])
    heads = ["Stage", "The idea it adds", "Speed", "To parent", "To best peer", "Evidence"]
    return table(heads, rows)


def parity() -> str:
    rows = []
    for stage, record in recorded(results.PARITY).items():
        sanitized = (
            "" if found is None else f"{found['cases']}" + " **fails**" * (not found["clean"])
            for found in map(record["sanitized"].get, ("memcheck", "racecheck"))
        )
        how = how_run(stage, record)
        rows.append([label(stage), card(record), how, record["cases"], *sanitized])
    return table(["Stage", "Card", "Run as", "Cases", "Under memcheck", "Under racecheck"], rows)


def features() -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for stage in ladder.STAGES.values():
        takes = stage.accepts
        dims = takes.dims_in_words + "; V may differ" * takes.own_v_dim
        if takes.widest_v < max(takes.head_dims):
            dims += f", up to {takes.widest_v}"
        if takes.leaves:
            dims += "; one of them over 256" * ("key_indices" not in takes.options)
        if takes.e4m3_cache:
            dims += "; Q, K and V in e4m3" if ladder.E4M3 in takes.dtypes else "; K and V in e4m3"
        options = ", ".join(f"`{option}`" for option in sorted(takes.options - {ladder.ODD_PAGES}))
        rows.setdefault((dims, options), []).append(label(stage))
    return table(
        ["Stages", "Head dims", "Further options"],
        ([", ".join(names), *takes] for takes, names in rows.items()),
    )


def means() -> str:
    rows = []
    for stage, record in own_speeds().items():
        if (stage.top or stage.splits_queries) and (found := headline(stage, record)):
            mean, s = found
            ratios = map(ratio, (s.to_best_peer, s.worst_to_best_peer, s.to_fa2))
            rows.append([label(stage, record), mean, *ratios])
    return table(["Stage", "Mean", "To best peer", "Worst case", "To FlashAttention-2"], rows)


def overall() -> str:
    """What a plain call on Hopper gets, beside the best peer of each case."""
    kinds = {
        "Real models' shapes": ("train",),
        "`deterministic=True`": ("same_bits",),
        "The FlashAttention papers' grid": _TRAINING,
    }
    stages, rows = [ladder.find(name) for name in ("sm90_fwd", "sm90_bwd")], []
    for kind, groups in kinds.items():
        speed = recorded(file_of(groups[0]))
        both = [s for each in stages if (s := Summary.of(each, speed[each]["tflops"], groups))]
        cells = (
            f"**{ratio(s.to_best_peer)}**, at worst {ratio(s.worst_to_best_peer)}" for s in both
        )
        where = card(speed[stages[1]]) + staleness(stages[1], speed[stages[1]])
        rows.append([kind, both[0].cases, *cells, where])
    record = recorded(results.MODELS).get(server := ladder.find("sm90_fwd_serving"))
    if record and (s := Summary.of(server, record["tflops"], ("serve",))):
        cell = f"**{ratio(s.to_best_peer)}**, at worst {ratio(s.worst_to_best_peer)}"
        rows.insert(
            1, ["Serving batches", s.cases, cell, "", card(record) + staleness(server, record)]
        )
    return table(["To the best peer", "Cases", "Forward", "Backward", "Card"], rows)


def by_case(groups: tuple[str, ...], *names: str) -> str:
    """The first stage sets the peers' figures and the ratio, and may set its parent's."""
    speed = results.read(RESULTS / file_of(groups[0]))
    first = {c: r for c, r in speed[names[0]]["tflops"].items() if grid.group_of(c) in groups}
    timed = {
        n: title for n, title in peers.ALL_NAMES.items() if any(n in r for r in first.values())
    }
    rows = []
    for case, rates in first.items():
        figures = [rates.get(n) or speed[n]["tflops"].get(case, {}).get(n) for n in names]
        figures += map(rates.get, timed)
        cells = (f"{f * grid.unit_of(case):.0f}" if f else "" for f in figures)
        peer = best_peer(rates)
        rows.append([f"`{case}`", *cells, ratio(rates[names[0]] / rates[peer]) if peer else ""])
    short = (title.replace("FlashAttention-", "FA") for title in timed.values())
    return table(["Case", *(f"`{n}`" for n in names), *short, "To best"], rows)


def models() -> str:
    return "\n\n".join(by_case(("train",), f"sm90_{way}", f"sm80_{way}") for way in ("fwd", "bwd"))


def same_bits() -> str:
    return by_case(("same_bits",), "sm90_bwd_ordered", "sm90_bwd_split")


def forward() -> str:
    return by_case(_TRAINING, "sm90_fwd", "sm80_fwd")


def backward() -> str:
    return by_case(_TRAINING, "sm90_bwd", "sm90_bwd_split", "sm80_bwd")


def untuned() -> str:
    groups = "untuned", "untuned_fp16"
    return "\n\n".join(by_case(groups, s) for s in ("sm90_fwd", "sm90_bwd"))


def mods() -> str:
    stages = "sm90_fwd", "sm90_bwd"
    return "\n\n".join(by_case(grid.MOD_GROUPS, stage) for stage in stages)


def decode() -> str:
    timed = results.read(RESULTS / results.SPEED)
    in_16_bits = by_case(("decode",), *(n for n in ("sm90_fwd_serving", "sm120_fwd") if n in timed))
    return in_16_bits + "\n\n" + by_case(("decode_e4m3",), "sm120_fwd_fp8", "sm120_fwd")


def serving() -> str:
    """Microseconds, since these cases are bound by different things."""
    speed, ours = results.read(RESULTS / results.MODELS), "sm90_fwd_serving"
    if ours not in speed:
        return f"No time of `{ours}` has been recorded."
    rows = []
    for case, rates in speed[ours]["tflops"].items():
        peer = str(best_peer(rates))
        figures = rates[ours], speed["sm120_fwd"]["tflops"][case]["sm120_fwd"], rates[peer]
        times = (f"{grid.named(case).flops() / rate / 1e6:,.1f}" for rate in figures)
        cost = f"{rates[ours] / rates[ours + INVARIANT] - 1:+.0%}"
        rows.append(
            [f"`{case}`", *times, peers.NAMES[peer], ratio(rates[ours] / rates[peer]), cost]
        )
    heads = [
        "Case",
        f"`{ours}`",
        "`sm120_fwd`",
        "Best peer",
        "Which",
        "To best",
        "`batch_invariant`",
    ]
    return table(heads, rows)


def steps() -> str:
    """Each step's speed, and its ratio to its parent's, on one problem for each head dim."""
    rows = []
    for stage, record in recorded(results.SPEED).items():
        if grid.groups_for(stage) == grid.HEADLINE_GROUPS:
            cells: list[str] = []
            for rates in (record["tflops"][case] for case in LADDER_CASES.values()):
                gain = rates[stage.name] / rates[stage.parent] if stage.parent in rates else None
                cells += [f"{rates[stage.name]:.0f}", ratio(gain)]
            rows.append([label(stage, record), *cells])
    return table(["Stage", *(h for dim in LADDER_CASES for h in (f"Dim {dim}", "To parent"))], rows)


def e4m3() -> str:
    """Microseconds, since some of these cases are bound by memory."""
    rows = []
    for stage, record in recorded(results.SPEED).items():
        for case, rates in record["tflops"].items() if ladder.E4M3 in stage.accepts.dtypes else ():
            ours, flops = rates[stage.name], grid.named(case).flops()
            gains = (ratio(ours / rates[n]) for n in (FA3_E4M3, stage.parent, best_peer(rates)))
            times = f"{flops / ours / 1e6:,.0f}", f"{ours:.0f}"
            rows.append([f"`{case}`", label(stage, record), *times, *gains])
    gains_over = "To FA3 in e4m3", "To its parent, in bf16", "To the best peer, in bf16"
    return table(["Case", "Stage", "µs", "TFLOP/s", *gains_over], rows)


def quantize() -> str:
    record = json.loads((RESULTS / "quantize.json").read_bytes())
    rows = []
    for call in record["calls"]:
        ms, shape = call["ms"], ", ".join(f"{size:,}" for size in call["shape"])
        alone = (f"{1e3 * ms[f'quantize, {way}']:.0f}" for way in ("plain", "both"))
        whole = (ratio(ms["sm90_fwd"] / ms[f"whole path, {way}"]) for way in ("plain", "both"))
        rows.append([f"({shape})", "causal" if call["causal"] else "full", *alone, *whole])
    where = f"Batch, seqlen, heads, KV heads, dim; on {card(record)}"
    heads = "`quantize`, µs", "with both options", "Whole path, to `sm90_fwd`", "with both options"
    return table([where, "Mask", *heads], rows)


def options() -> str:
    if not recorded(results.OPTIONS):
        return "No time with these options has been recorded."
    return "\n\n".join(
        by_case(("options",), f"sm90_{way}", f"sm80_{way}") for way in ("fwd", "bwd")
    )


def wide() -> str:
    if not recorded(results.WIDE):
        return "No time of these stages has been recorded."
    tables = (
        by_case(("latent",), "sm90_fwd_wide", "sm120_fwd_wide"),
        by_case(("latent_e4m3",), "sm90_fwd_wide_fp8", "sm90_fwd_wide"),
        by_case(("wide",), "sm90_fwd_wide", "sm120_fwd_wide"),
        by_case(("wide",), "sm90_bwd_wide", "sm80_bwd_wide"),
        by_case(("sparse",), "sm90_fwd_sparse", "sm90_bwd_sparse"),
    )
    return "\n\n".join(tables)


def kernel_cosines() -> str:
    columns = {
        label(stage, record) + key.removeprefix("cosines").replace("_with_", " with "): record[key]
        for stage, record in recorded("fp8.json").items()
        for key in record
        if key.startswith("cosines")
    }
    rows = (
        [*row.split("; "), *(f"{column[row]:.6f}" for column in columns.values())]
        for row in next(iter(columns.values()))
    )
    return table(["Inputs", "Against the oracle on", *columns], rows)


def kernel_lengths() -> str:
    record = recorded("fp8.json")[stage := ladder.find("sm90_fwd_fp8")]
    errors = record["errors_by_length"]
    lengths = (f"{int(keys):,} keys" for keys in next(iter(errors.values())))
    rows = ([spread, *(f"{e:.2%}" for e in row.values())] for spread, row in errors.items())
    return table([f"Spread of the scores, for {label(stage, record)}", *lengths], rows)


def machines() -> str:
    names = ("card", "date", "torch", "cudnn", "nvidia-cutlass-dsl")
    speed = [record for file in results.SPEEDS for record in recorded(file).values()]
    rows = dict.fromkeys((*(r["machine"][n] for n in names), r["flash-attn-4"]) for r in speed)
    return table(["Card", "Date", "torch", "cuDNN", "CuTe DSL", "FlashAttention-4"], rows)


def counters() -> str:
    rows = [
        [
            label(stage, record),
            card(record),
            f"{c['bank_conflicts'] / 1e6:,.1f}",
            *(
                f"{c[f'stall_{cause}']:.2f}"
                for cause in ("shared_memory", "global_memory", "barrier")
            ),
            f"{c['tensor_core_percent']:.0f}%",
        ]
        for stage, record in recorded("profile.json").items()
        if grid.is_headline(record["case"])
        for c in [record["counters"]]
    ]
    stalls = ["Stalled on shared memory", "on global memory", "on barriers"]
    return table(["Stage", "Card", "Bank conflicts, millions", *stalls, "Tensor cores busy"], rows)


def costs() -> str:
    ((stage, record),) = recorded("costs.json").items()
    host = (
        [f"Host time, {mode}, µs", us["ours"], us["sdpa"]] for mode, us in record["host_us"].items()
    )
    peak = (
        [f"Peak MiB, {size}", mib["ours"], mib["fa2"]] for size, mib in record["peak_mib"].items()
    )
    return table([f"On {card(record)}{staleness(stage, record)}", "Ours", "SDPA"], [*host, *peak])


def transformers() -> str:
    ((stage, record),) = recorded("transformers.json").items()
    rows = (
        [
            f"{record[prefix + 'sizes']['layers']} layers: {case}",
            *(each[what][who] for what in ("ms", "peak_mib") for who in ("ours", "sdpa")),
            f"{each['time_ratio'] - 1:+z.0%}",
        ]
        for prefix in ("", "small_")
        for case, each in record[prefix + "cases"].items()
    )
    where = f"On {card(record)}{staleness(stage, record)}"
    heads = "Ours, ms", "SDPA, ms", "Ours, peak MiB", "SDPA, peak MiB", "Our time, round by round"
    return table([where, *heads], rows)


def training() -> str:
    ((stage, record),) = recorded("training.json").items()
    names = {"sdpa": "SDPA", "ours": "ours", "without_dq_and_dk": "a backward with no dQ or dK"}
    rows = (
        [
            name,
            *(f"{loss:.3f}" for loss in record["losses"][key][1::2]),
            f"{record['gaps'][key]:.2%}",
        ]
        for key, name in names.items()
    )
    steps = map(str, range(50, record["steps"] + 1, 50))
    return table(
        [f"Loss by step, on {card(record)}{staleness(stage, record)}", *steps, "Largest gap"], rows
    )


def proofs() -> str:
    rows = (
        [
            label(stage, record),
            p["about"],
            f"`{p['result']}`" + " **fails**" * (not p["holds"]),
            p["seconds"],
        ]
        for stage, record in recorded(results.PROOFS).items()
        for p in record["proofs"]
    )
    return table(["Stage", "Claim", "Verdict", "Seconds"], rows)


def breaks() -> str:
    kinds = {
        "no wait": "A wait dropped",
        "no fence": "A fence dropped",
        "the fence": "A fence before its store",
        "the last tile": "Tiles overlap in TMEM",
        "no GEMM": "Never accumulate",
        "warps": "Wrong lane quarter",
        "a descriptor": "A descriptor's major mode or stride",
    }

    def caught(found: list[Record], kind: str) -> str:
        checks = Counter(
            (each["check"] or "implied by another") if each["holds"] else "**not caught**"
            for each in found
            if each["about"].startswith(kind)
        )
        return ", ".join(f"{check} ({count})" for check, count in checks.items())

    rows = (
        [label(stage, record), *(caught(record["breaks"], kind) for kind in kinds)]
        for stage, record in recorded(results.BREAKS).items()
    )
    return table(["Caught by", *kinds.values()], rows)


def tmem() -> str:
    maps = {"sm100_fwd": tmem_map.forward(128), "sm100_bwd": tmem_map.backward(128, 128)}
    maps["sm100_bwd at dim 192"] = tmem_map.backward(192, 128, queries=64)
    maps["sm100_bwd_2cta"] = tmem_map.backward_2cta(128, 128)
    return "```\n" + "\n\n".join(f"{name}\n{drawn}" for name, drawn in maps.items()) + "\n```"


MAKERS = (
    proofs,
    breaks,
    tmem,
    stages,
    parity,
    features,
    means,
    overall,
    models,
    same_bits,
    forward,
    backward,
    untuned,
    mods,
    decode,
    serving,
    steps,
    e4m3,
    quantize,
    options,
    wide,
    machines,
    counters,
    costs,
    transformers,
    training,
)

if __name__ == "__main__":
    rewrite(PAGES, MAKERS)
