"""The promises of the package's layout that `lint-imports` cannot state."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import grimp
import pytest
import torch

import flash_ladder
from flash_ladder import abi, cards, ladder, torch_internals
from flash_ladder.compiling import sources
from flash_ladder.tools.workload import Workload, usual_for

PACKAGE = Path(flash_ladder.__file__).parent
TOP_STAGES = [stage for stage in ladder.STAGES.values() if stage.top]


def test_teaching_stages_import_nothing_from_features():
    graph = grimp.build_graph("flash_ladder", cache_dir=None)

    def uses_features(stage):
        return any(".features." in each for each in graph.find_upstream_modules(stage.module))

    stages = ladder.STAGES.values()
    assert [s.name for s in stages if uses_features(s) and not s.accepts.options] == []
    assert uses_features(ladder.STAGES["sm90_fwd"])


def test_the_host_side_imports_without_the_dsl():
    code = "import sys, flash_ladder.compat, flash_ladder.tools.cli\n"
    code += "sys.exit('cutlass' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("stage", TOP_STAGES, ids=lambda stage: stage.name)
def test_a_copy_of_a_stage_under_another_name_gets_the_same_plan(stage, monkeypatch):
    copy, card = replace(stage, name="mine"), cards.capability_of(stage.arch)
    monkeypatch.setitem(ladder.STAGES, "mine", copy)
    dtype = torch.float8_e4m3fn if abi.E4M3 in stage.accepts.dtypes else torch.bfloat16
    plain = Workload("", **usual_for(stage), dtype=dtype, e4m3=stage.accepts.e4m3_cache)
    others = {"seqlen_q": 5}, {"head_dim": 256}, {"options": {"seqused_k": [9, 70]}}
    for workload in (plain, *(replace(plain, **change) for change in others)):
        assert workload.accepted_by(copy) == workload.accepted_by(stage)
        if workload.accepted_by(stage):
            theirs, mine = (workload.plan(each, card) for each in (stage, copy))
            for found in (repr, lambda plan: repr(plan.specs)):
                assert found(mine).replace("'mine'", repr(stage.name)) == found(theirs)
    assert sources.of("mine") == sources.of(stage.name)


def test_a_spec_is_stored_in_format_1s_words():
    stored = {"kernel": "sm90_fwd", "arch": "sm_90a", "dtype": "float16", "head_dim": 8}
    stored |= {"head_dim_v": 8, "traits": ("ragged", "paged")}
    spec = abi.Spec.from_fields(stored)
    assert spec.traits == ("varlen", "paged")
    assert spec.fields() == stored
    helper = abi.Spec.from_fields(stored | {"kernel": "clear_unused_rows", "traits": []})
    assert sources.is_helper(helper.kernel)


def test_only_one_file_uses_torchs_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[A-Za-z]|from torch\S* import _")
    users = [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text())]
    assert users == [Path(torch_internals.__file__)]
