"""`flash-ladder bundle`: precompile kernels for a host that has no DSL and no network."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import track
from torch import Tensor

import flash_oracle
from flash_ladder import cards, ladder
from flash_ladder.abi import Spec, held, ordered
from flash_ladder.api import prepared
from flash_ladder.compiling import bundle, cache, sources
from flash_ladder.errors import KernelUnavailableError, UnsupportedError
from flash_ladder.runtime import append_launch, plan, query_tiles
from flash_ladder.runtime.options import parse
from flash_ladder.tools import cases, grid

_HOST_PYTHON = "3.12"  # what most CUDA images ship
_TWINS = {
    ladder.DQ.SUMMED_IN_FOURS: ladder.DQ.SUMMED_IN_ORDER,
    ladder.DQ.SUMMED_IN_ORDER: ladder.DQ.SUMMED_IN_FOURS,
}
"""Hopper's two fused backwards. The lengths decide which of them takes a call."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="made, or brought up to date")
    parser.add_argument("--arch", required=True, help="the host's card, such as sm_90a")
    parser.add_argument(
        "--specs", type=Path, metavar="FILE", help="add just these: a missing.jsonl"
    )
    parser.add_argument("--stage", action="append", default=[], help="just this stage; may repeat")
    parser.add_argument(
        "--conformance", action="store_true", help="also those that `flash_oracle.check` takes"
    )
    parser.add_argument(
        "--python",
        action="append",
        metavar="X.Y",
        help=f"the host's; default: ours and {_HOST_PYTHON}",
    )
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1))


def needed(stages: list[ladder.Stage], capability: cards.Capability) -> list[Spec]:
    """Every kernel that the parity suite and the benchmark launch for these stages."""
    specs: list[Spec] = []
    workloads = (*(case.workload for case in cases.CASES), *grid.GRID)
    for stage, workload in itertools.product(stages, workloads):
        with contextlib.suppress(UnsupportedError):
            specs += workload.specs(stage, capability)
    return list(dict.fromkeys(specs))


def for_conformance(capability: cards.Capability) -> list[Spec]:
    """Every kernel that `flash_oracle.check(flash_ladder.attention)` launches, in bf16."""
    specs: list[Spec] = []

    def note(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> NoReturn:
        parsed = parse(None, prepared(q, k, v, options), q.device)
        wants_gradient = q.requires_grad or k.requires_grad or v.requires_grad
        specs.extend(plan.make(q, k, v, *parsed, wants_gradient, capability).specs)
        raise NotImplementedError

    flash_oracle.check(note)
    return list(dict.fromkeys(specs))


def with_siblings(spec: Spec) -> list[Spec]:
    """The kernel, and those that the same call would take at other lengths."""
    stage = ladder.STAGES.get(spec.kernel)
    if stage and stage.has_many_tiles and not (spec.runs_mods or "paged" in spec.traits):
        others = [trait for trait in spec.traits if not trait.startswith("rows_")]
        heights = [tile.trait for tile in query_tiles.tiles_for(spec.head_dim, spec.head_dim_v)]
        packings = [[], ["varlen"]]  # dense queries may go to the kernel that has PackGQA
        traits = (
            ordered([*others, *packing, *filter(None, [height])])
            for packing, height in itertools.product(packings, heights or [None])
        )
        return [spec, *(replace(spec, traits=each) for each in traits)]
    if stage and stage.serves and spec.dtype == ladder.E4M3:  # prompts and decodes
        return [spec, replace(spec, traits=ordered({*spec.traits} ^ {"rows_128"}))]
    if not stage or stage.is_teaching or stage.dq not in _TWINS or spec.program.blocks:
        return [spec]
    takers = (each for each in ladder.STAGES.values() if not each.is_teaching)
    twin = next(each for each in takers if each.dq is _TWINS[stage.dq])
    traits_of_twin = ordered({*spec.traits} ^ {"in_order"})
    helper = replace(spec, kernel=sources.PREPROCESS, mods="")
    varlen = "varlen" in spec.traits
    return [
        spec,
        replace(spec, kernel=twin.name, traits=traits_of_twin),
        *(replace(helper, traits=held(varlen=varlen, accumulate=each)) for each in (False, True)),
        replace(
            helper,
            kernel=sources.CONVERT_DQ,
            head_dim_v=spec.head_dim,
            traits=held(varlen=varlen, in_fours=True),
        ),
    ]


def main(args: argparse.Namespace) -> int:
    capability = cards.capability_of(args.arch)
    specs = _wanted(args, capability)
    if args.conformance:
        specs += for_conformance(capability)
    specs = list(dict.fromkeys(itertools.chain(*map(with_siblings, specs))))
    if cache.toolchain() is None:
        raise KernelUnavailableError("bundling needs the CuTe DSL: install the `kernels` extra")
    console = Console(stderr=True)
    made = bundle.Bundle.create(args.folder)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for _ in track(pool.map(made.add, specs), "compiling", len(specs), console=console):
            pass
    made.prune()

    for python in args.python or sorted({"{}.{}".format(*sys.version_info), _HOST_PYTHON}):
        if not made.add_wheel(python):
            console.print(f"Could not fetch apache-tvm-ffi for Python {python}: install it there.")
    print(
        f"{len(specs)} kernels. On the host, set FLASH_LADDER_BUNDLE to its copy of {made.folder}."
    )
    return 0


def _wanted(args: argparse.Namespace, capability: cards.Capability) -> list[Spec]:
    arch = cards.arch_of(capability)
    if args.specs:
        specs = list(dict.fromkeys(bundle.read_specs(args.specs)))
        if stray := [spec for spec in specs if spec.arch != arch]:
            raise ValueError(f"{args.specs} asks for {stray[0]}, but --arch is {arch}")
        return specs
    stages = [ladder.find(name) for name in args.stage]
    for stage in stages:
        if not stage.runs_on(capability, stand_in=True):
            raise ValueError(f"{stage.name} needs {stage.hardware.cards}, but --arch is {arch}")
    stages = stages or [s for s in ladder.STAGES.values() if s.runs_on(capability, stand_in=True)]
    if not stages:
        known = sorted({stage.arch for stage in ladder.STAGES.values()})
        raise ValueError(f"no stage runs on {arch}: there are stages for {', '.join(known)}")
    return [*needed(stages, capability), append_launch.spec(arch)]
