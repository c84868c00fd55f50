"""`flash-ladder run`: a stage, or a kernel of yours, checked and timed as far as possible here."""

import argparse
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import flash_oracle
from flash_ladder import cards, ladder
from flash_ladder.compiling import cache, loader
from flash_ladder.errors import KernelUnavailableError, UnsupportedError
from flash_ladder.tools import bench, evidence, inspection, machine, parity, prove, run_display
from flash_ladder.tools.experiments.trial import Trial
from flash_ladder.tools.workload import Workload, usual_for

VERSION = 1

_DTYPES = {
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "f16", "float16", "half"),
}
# A GPU gets a case from the benchmark. The torch model gets one that takes it a second.
_GPU_SHAPE = {"batch": 4, "seqlen": 4096, "heads": 16}
_CPU_SHAPE = {"batch": 1, "seqlen": 512, "heads": 4}
_HEAD_DIM = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", nargs="?", metavar="STAGE|FILE.py")
    parser.add_argument("--list", action="store_true", help="show the ladder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the PTX and the SASS there")
    parser.add_argument("--require-gpu", action="store_true", help="fail if the kernel cannot run")
    parser.add_argument("--prove", action="store_true", help="run all of the stage's proofs")
    parser.add_argument(
        "--timeout",
        type=_at_least(1),
        help="seconds: for a file, 20 for a launch and 300 for a proof; 60 to check each --set",
    )

    trying = parser.add_argument_group("experiments on a stage")
    trying.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE[,VALUE]",
        help="compile it with another tile_q, tile_k, slots or the like, beside the default",
    )
    trying.add_argument("--profile", action="store_true", help="read its counters with ncu")
    trying.add_argument("--trace", type=Path, metavar="FILE", help="write a timeline for Perfetto")

    own = parser.add_argument_group("for a file, which defines @cute.jit attention(q, k, v, out)")
    own.add_argument("--arch", type=_arch, help="default: the GPU's, or the first that compiles")

    problem = parser.add_argument_group("the problem; a file's default sizes are smaller")
    for name, gpu in _GPU_SHAPE.items():
        hint = f"default: {gpu} on a GPU, {_CPU_SHAPE[name]} without"
        problem.add_argument(f"--{name}", type=_at_least(1), help=hint)
    problem.add_argument("--seqlen-q", type=_at_least(1), help="default: --seqlen")
    problem.add_argument("--seqlen-k", type=_at_least(1), help="default: --seqlen")
    problem.add_argument("--heads-kv", type=_at_least(1), help="default: --heads")
    problem.add_argument(
        "--head-dim",
        "--dim",
        type=_at_least(1),
        help=f"default: {_HEAD_DIM}, or 512 for a wide stage",
    )
    problem.add_argument("--head-dim-v", "--dim-v", type=_at_least(1), help="default: --head-dim")
    problem.add_argument(
        "--dtype", type=_dtype, default="bf16", help="bf16 or fp16, for a 16-bit Q"
    )
    problem.add_argument("--causal", action="store_true")
    problem.add_argument("--align", type=_plain, choices=("bottom_right", "top_left"))
    problem.add_argument("--window", type=_side, nargs=2, metavar=("LEFT", "RIGHT"), help="or none")
    problem.add_argument("--scale", type=float)
    problem.add_argument("--softcap", type=float)
    problem.add_argument("--page-size", type=_at_least(1), help="put K and V in pages this long")
    problem.add_argument("--latent", action="store_true", help="V is K's first --dim-v columns")
    problem.add_argument("--top-k", type=_at_least(1), help="each query lists this many keys")
    problem.add_argument("--num-splits", type=_at_least(1))
    problem.add_argument("--quantize-q", action="store_true")
    problem.add_argument("--seed", type=int, default=0)


def _plain(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.strip().isdigit() or int(word) < least:
            raise argparse.ArgumentTypeError(f"{word!r} is not a whole number from {least} up")
        return int(word)

    return parse


def _side(word: str) -> int | None:
    return None if _plain(word) == "none" else _at_least(0)(word)


def _arch(word: str) -> str:
    return cards.arch_of(cards.capability_of(word))


def _dtype(word: str) -> torch.dtype:
    for dtype, spellings in _DTYPES.items():
        if _plain(word).removeprefix("torch.") in spellings:
            return dtype
    raise argparse.ArgumentTypeError(f"the kernels take bf16 or fp16, not {word!r}")


def main(args: argparse.Namespace) -> int:
    if args.list:
        run_display.show_ladder(args.json)
        return 0
    if args.stage is None:
        raise ValueError("name a stage, such as sm90_fwd, or a file; --list shows the stages")
    if args.stage.lower().endswith(".py") or "/" in args.stage:
        return _main_of_file(args)
    stage = ladder.find(args.stage)
    if args.arch or (args.timeout and not _is_experiment(args)):
        raise ValueError("--arch and --timeout are for a file, and not for a stage as it is")
    obstacle, stand_in = machine.why_not(stage, stand_in=True), machine.stands_in(stage)
    if obstacle and args.require_gpu:
        raise UnsupportedError(f"--require-gpu was given, but {obstacle}")
    if _is_experiment(args) and (args.prove or args.dump):
        raise ValueError("--prove and --dump do not go with --set, --profile or --trace")
    if args.prove:
        prove.choose([stage.name])  # refuse a stage that has no proofs before any work
    is_slow = stand_in or (obstacle and not _is_experiment(args))
    workload = replace(
        _workload(args, (_CPU_SHAPE if is_slow else _GPU_SHAPE) | usual_for(stage)),
        dtype=torch.float8_e4m3fn if ladder.E4M3 in stage.accepts.dtypes else args.dtype,
        e4m3=stage.accepts.e4m3_cache,
    )
    own_spec = workload.specs(stage, cards.capability_of(stage.arch))[-1]

    report: dict[str, Any] = {
        "version": VERSION,
        "stage": stage.name,
        "problem": _describe(workload),
    }
    if _is_experiment(args):
        return _main_of_experiment(Trial(stage, workload, seed=args.seed), args, report)
    report |= {"kernel_ran": obstacle is None, "stand_in": stand_in, "why_not": obstacle}
    if obstacle or args.dump:
        with _step(f"compiling {own_spec}"):
            entry = cache.get(own_spec)
            compiled = inspection.Compiled.of(entry)
        report["compiled"] = _resources(stage, entry, compiled)
        if args.dump:
            report["dumped"] = _dump(args.dump, stage, entry, compiled)
    if obstacle:
        with _step("running the tiled torch model"):
            report["comparison"] = _check_model(stage, workload, entry, args.seed).to_dict()
    else:
        report |= _run_kernel(stage, workload, args.seed)
    report |= evidence.gather(stage, workload, kernel_ran=obstacle is None, everything=args.prove)

    if args.json:
        print(json.dumps(report, indent=1))
    else:
        run_display.show_report(stage, report)
    proved = all(proof["holds"] for proof in report.get("proofs", []))
    return 0 if report["comparison"]["passed"] and proved else 1


def _is_experiment(args: argparse.Namespace) -> bool:
    return bool(args.set or args.profile or args.trace)


def _main_of_experiment(default: Trial, args: argparse.Namespace, report: dict[str, Any]) -> int:
    if not cache.toolchain():
        raise KernelUnavailableError("an experiment needs the DSL: install the `kernels` extra")
    from flash_ladder.tools.experiments import display, experiment  # they import the DSL

    with run_display.progress() as say:
        report |= experiment.conduct(default, args, say)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        display.show(report)
    return int(any(row["state"] == "failed" for row in report["kernels"]))


def _main_of_file(args: argparse.Namespace) -> int:
    if _is_experiment(args):
        raise ValueError("--set, --profile and --trace are for a stage, not a file")
    if args.page_size or args.num_splits or args.quantize_q:
        raise ValueError("--page-size, --num-splits and --quantize-q are for a stage, not a file")
    if args.latent or args.top_k:
        raise ValueError("--latent and --top-k are for a stage, not a file")
    if not cache.toolchain():
        raise KernelUnavailableError("a file needs the DSL: pip install 'flash-ladder[prove]'")
    from flash_ladder.tools import run_file  # it imports the DSL

    with run_display.progress() as say:
        found = run_file.grade(args, functools.partial(_workload, args), say)
    problem = _describe(found.pop("workload"))
    report = {"version": VERSION, "file": args.stage, "problem": problem, **found}
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        run_display.show_file_report(report)
    return 0 if report["verdict"] == "passed" else 1


@contextlib.contextmanager
def _step(words: str) -> Iterator[None]:
    with run_display.progress() as say:
        say(words)
        yield


def _workload(args: argparse.Namespace, defaults: dict[str, int]) -> Workload:
    batch, seqlen, heads = (getattr(args, name) or defaults[name] for name in _GPU_SHAPE)
    options = {"causal": args.causal or None, "align": args.align, "scale": args.scale}
    options |= {"window": args.window and tuple(args.window), "softcap": args.softcap}
    options |= {"num_splits": args.num_splits, "quantize_q": args.quantize_q or None}
    if args.page_size and (args.seqlen_k or seqlen) % args.page_size:
        raise ValueError(f"{args.seqlen_k or seqlen} keys do not fill pages of {args.page_size}")
    head_dim = args.head_dim or defaults.get("head_dim", _HEAD_DIM)
    if args.latent and (args.head_dim_v or head_dim) >= head_dim:
        raise ValueError("--latent needs a narrower V, as in --dim 576 --dim-v 512")
    return Workload(
        name="this problem",
        batch=batch,
        seqlen_q=args.seqlen_q or seqlen,
        seqlen_k=args.seqlen_k or seqlen,
        heads=heads,
        heads_kv=args.heads_kv or heads,
        head_dim=head_dim,
        head_dim_v=args.head_dim_v,
        dtype=args.dtype,
        page_size=args.page_size,
        latent=args.latent,
        top_k=args.top_k or defaults.get("top_k", 0),
        options={name: value for name, value in options.items() if value is not None},
    )


def _describe(workload: Workload) -> dict[str, Any]:
    names = ("batch", "seqlen_q", "seqlen_k", "heads", "heads_kv", "head_dim", "dim_v")
    sizes = {name: getattr(workload, name) for name in names}
    cache = {"page_size": workload.page_size, "cache": "e4m3" * workload.e4m3}
    cache = {name: value for name, value in cache.items() if value}
    return sizes | {"dtype": _DTYPES.get(workload.dtype, ["e4m3"])[0], **cache, **workload.options}


def _resources(
    stage: ladder.Stage, entry: cache.Entry, compiled: inspection.Compiled
) -> dict[str, Any]:
    return {
        "arch": stage.arch,
        **entry.facts,
        "shared_limit": cards.shared_limit(stage.arch),
        "registers": compiled.registers,
        "registers_by_role": compiled.registers_by_role,
        "stack_bytes": compiled.stack_bytes,
        "instructions": compiled.mix,
    }


def _dump(
    folder: Path, stage: ladder.Stage, entry: cache.Entry, compiled: inspection.Compiled
) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    ptx, sass = folder / f"{stage.name}.ptx", folder / f"{stage.name}.sass"
    ptx.write_text(entry.file("ptx").read_text().rstrip("\0"))
    sass.write_text(compiled.sass)
    return [str(ptx), str(sass)]


def _check_model(
    stage: ladder.Stage, workload: Workload, entry: cache.Entry, seed: int
) -> flash_oracle.Comparison:
    inputs = workload.inputs("cpu", seed)
    tile_q, tile_k = entry.facts["tile_q"], entry.facts["tile_k"]
    model: Callable[..., Any] = flash_oracle.tiled.attention
    if stage.block_scaled:
        quantize_q = workload.options.get("quantize_q", False)
        model = functools.partial(flash_oracle.fp8.mx_attention, quantize_q=quantize_q)
    elif stage.rounds_P_to_e4m3:
        model = flash_oracle.fp8.e4m3_attention
    out, lse = model(*inputs.qkv, tile_q, tile_k, **inputs.math_options)
    grads = None
    if stage.is_backward:
        grads = flash_oracle.tiled.attention_backward(
            inputs.dout, *inputs.qkv, out, lse, None, tile_q, tile_k, **inputs.math_options
        )
    return parity.judge(stage, (out, lse), grads, inputs)


def _run_kernel(stage: ladder.Stage, workload: Workload, seed: int) -> dict[str, Any]:
    parent = ladder.STAGES.get(stage.parent or "")
    stages = (
        [stage, parent]
        if parent
        and not (machine.why_not(parent) or machine.why_not(stage))
        and workload.accepted_by(parent)
        else [stage]
    )
    for each in stages:
        for spec in workload.specs(each, torch.cuda.get_device_capability()):
            with _step(f"building or loading {spec}"):
                loader.kernel(spec)
    with _step("checking against the oracle"):
        comparison = parity.check(stage, workload.inputs("cuda", seed))
    found = {"machine": machine.describe(), "comparison": comparison.to_dict()}
    if not comparison.passed or machine.stands_in(stage):
        return found  # neither a wrong answer nor a stand-in gets a speed
    with _step("timing"):
        times = bench.measure(workload, stages, seed)
    rates = bench.to_rates(workload, stage.is_backward, times)
    peer = bench.best_peer(rates)
    speed = {
        "ms": times,
        "tflops": rates,
        "best_peer": peer,
        "to_best_peer": times[peer] / times[stage.name] if peer else None,
        "to_parent": times[stage.parent] / times[stage.name] if stage.parent in times else None,
    }
    return found | {"speed": speed}
