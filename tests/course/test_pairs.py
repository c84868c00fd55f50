"""Chapters 20 and 21 count what the kernels' GEMMs read, and each planted fault fails alone."""

import ast
from pathlib import Path
from typing import Any
from unittest import mock

import cutlass
import pytest
from cutlass import cute

from course import chapters, compiled, grading, races, source
from flash_ladder import ladder
from flash_ladder.hardware.tcgen05 import Tcgen05
from flash_ladder.tools.grading import files
from flash_ladder.tools.proofs import baking, launches


def count_of(chapter: str) -> Any:
    """The function `step`, as the reader has it."""
    cells = chapters.read(chapters.BY_LABEL[chapter]).cells
    code = next(cell.source for cell in cells if cell.source.startswith("def step("))
    names = {"compiled": compiled, "ladder": ladder}
    exec(ast.unparse(ast.parse(code).body[0]), names)
    return names["step"]


@pytest.mark.course
@pytest.mark.parametrize(
    ("chapter", "stage", "before_the_loop"),
    [
        ("20", "sm100_fwd", 2),
        ("20", "sm100_fwd_2cta", 2),
        ("21", "sm100_bwd", 1),
        ("21", "sm100_bwd_2cta", 1),
    ],
)
def test_the_count_has_the_shapes_of_the_kernel_s_gemms(
    chapter: str, stage: str, before_the_loop: int
) -> None:
    traced = []

    def note(cores: Tcgen05, D: Any, A: Any, B: Any, accumulate: Any = False) -> None:
        read = (each for each in (A, B) if each.memspace == cutlass.AddressSpace.smem)
        flops = 2 * cute.size(A, mode=[0]) * cores.ctas * cute.size(B)
        traced.append((2 * sum(map(cute.size, read)), flops))

    with mock.patch.object(Tcgen05, "gemm", note):
        baking.bake(launches.of_stage(ladder.find(stage), races.one_head(512, 512, dim=128)))
    moved, flops = count_of(chapter)(stage)
    read = sum(size for what, size in moved.items() if what.startswith("The GEMM"))
    assert [sum(column) for column in zip(*traced[before_the_loop:], strict=True)] == [read, flops]


@pytest.mark.parametrize(
    ("name", "mended", "broken"),
    [
        ("pair_forward", "128 * rank + ", ""),
        ("pair_forward", "V.T.chunk(2)", "V.chunk(2)"),
        ("pair_forward", "pair_mma(P, V.T.chunk(2))", "[half @ V for half in P]"),
        ("pair_dQ", "dS[cta]", "dS[rank]"),
        ("pair_dQ", "torch.cat([lanes[:64], lanes[64:]], dim=1)", "lanes.reshape(64, -1)"),
    ],
)
def test_each_fault_of_an_exercise_fails_alone(
    tmp_path: Path, name: str, mended: str, broken: str
) -> None:
    code = source.with_imports(getattr(grading.exercise(name), name))
    assert mended in code
    (tmp_path / "half_mended.py").write_text(code.replace(mended, broken), encoding="utf-8")
    with files.imported(tmp_path / "half_mended.py") as module:
        verdict = grading.grade(getattr(module, name)).markdown.partition("<details>")[0]
    assert "is wrong" in verdict or "must go through" in verdict
