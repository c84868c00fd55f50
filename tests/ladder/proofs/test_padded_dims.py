"""A tile is wider than a head dim such as 96. No warp may touch memory for the extra columns."""

import pytest
import torch

from flash_ladder import ladder
from flash_ladder.tools import machine, parity
from flash_ladder.tools.workload import Workload

pytest.importorskip("sentryward")

from cutlass import cute

from flash_ladder.common import gradients
from flash_ladder.tools.proofs import baking, bounds, changes, launches, verifier

STAGE = ladder.find("sm80_bwd")


def store(target, value, **_):
    """In place of an atomic add, which one CTA's one step does only once to each element."""
    cute.make_tensor(target, 1)[0] = value


def touch_the_first_column(problem, which, tile, part, key, column):
    """In place of the epilogue, whose sums over splits take it on trust that this column exists."""
    matrix = tile.k.matrix((problem.dK, problem.dV)[which], tile.head_kv)
    matrix[key + cute.arch.lane_idx(), column] = matrix.element_type(0)


@pytest.mark.parametrize(("dim", "dim_v"), [(96, 96), (32, 104)])
def test_every_access_is_in_bounds(dim, dim_v):
    workload = Workload("", 1, 16, 32, 1, 1, dim, dim_v)
    with (
        changes.with_tiles(32, 32)(),
        changes.instead(cute.arch, "red", store)(),
        changes.instead(gradients, "_store", touch_the_first_column)(),
    ):
        baked = baking.bake(launches.of_stage(STAGE, workload))
    verdict = verifier.verify(bounds.guarded(baked, ["Q", "K", "V", "dO"]), None, 120)
    assert verdict.result == "race_free", verdict.diagnostics


@pytest.mark.skipif(bool(machine.why_not(STAGE)), reason="needs a GPU")
@pytest.mark.parametrize(("dim", "dim_v"), [(96, 96), (160, 160), (32, 200), (200, 32)])
def test_on_a_gpu_with_splits(dim, dim_v):
    torch.manual_seed(0)
    workload = Workload("", 1, 2000, 150, 4, 2, dim, dim_v)
    report = parity.check(STAGE, workload.inputs("cuda"))
    assert report.passed, report
