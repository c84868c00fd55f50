"""What the compiler makes of a stage, for its own architecture and in bf16 if it takes that."""

import re

import torch

from course.text import Text, table
from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.compiling import cache, compiler
from flash_ladder.tools.inspection import Compiled
from flash_ladder.tools.workload import Workload


def spec(stage: str, dim: int = 128) -> Spec:
    found = ladder.find(stage)
    dtype = torch.float8_e4m3fn if ladder.E4M3 in found.accepts.dtypes else torch.bfloat16
    workload = Workload(stage, head_dim=dim, dtype=dtype, e4m3=found.accepts.e4m3_cache)
    return workload.specs(found, cards.capability_of(found.arch))[-1]


def config(stage: str, dim: int = 128) -> Config:
    return compiler.configure(spec(stage, dim))


def kernel(stage: str, dim: int = 128) -> Compiled:
    return Compiled.of(cache.get(spec(stage, dim)))


def resources(*stages: str, dim: int = 128) -> Text:
    configs, kernels = [config(s, dim) for s in stages], [kernel(s, dim) for s in stages]
    rows: dict[str, list[object]] = {
        "Compiled for": [f"`{cfg.spec.arch}`" for cfg in configs],
        "Tile, queries by keys": [f"{cfg.tile_q} by {cfg.tile_k}" for cfg in configs],
        "Registers a thread": [
            " or ".join(map(str, k.registers_by_role or [k.registers])) for k in kernels
        ],
        "Bytes spilled": [k.stack_bytes for k in kernels],
        "Shared memory, KB": [round(k.shared_bytes / 1024) for k in kernels],
    }
    header = [f"At dim {dim}", *(f"`{stage}`" for stage in stages)]
    return table(header, ([name, *cells] for name, cells in rows.items()))


def opcodes(*stages: str, meanings: dict[str, str]) -> Text:
    """How often some SASS instructions stand in the code, which is not how often they run."""
    kernels = [kernel(stage) for stage in stages]
    rows = (
        [f"`{name}`", does, *(_count(name, each) for each in kernels)]
        for name, does in meanings.items()
    )
    return table(["In the SASS", "What it does", *(f"`{stage}`" for stage in stages)], rows)


def _count(name: str, compiled: Compiled) -> int:
    """An opcode counts whatever its suffixes are, unless `name` gives some."""
    if "." not in name:
        return compiled.opcodes[name]
    return len(re.findall(rf"\s{re.escape(name)}\b", compiled.sass))
