"""The manual's examples run, its tables are current, and its closed form is sound."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from flash_oracle import tiled
from flash_oracle.conformance import FAMILIES, cases
from flash_oracle.conformance.mutants import MUTANTS

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "walkthroughs" / "manual"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("reference", "passed"),
        ("conformance", "Likeliest cause: matches top-left alignment"),
        ("conventions", " 0 failed"),
        ("fp8", "passed"),
    ],
)
def test_examples(page, printed, capsys):
    text = (MANUAL / f"{page}.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert printed in capsys.readouterr().out


def test_every_family_is_in_the_manual():
    text = (MANUAL / "conformance.md").read_text(encoding="utf-8")
    assert [name for name in FAMILIES if f"`{name}`" not in text] == []


def test_the_recorded_proof_covers_every_mutant():
    tables = runpy.run_path(str(ROOT / "scripts" / "conformance_tables.py"))
    rows = tables["load"]("mutants")["mutants"]
    assert [row["fault"] for row in rows] == [mutant.fault for mutant in MUTANTS]
    assert tables["totals"]() in (MANUAL / "conformance.md").read_text(encoding="utf-8")


def test_the_closed_form_confirms_only_what_is_wrong():
    closed_form = runpy.run_path(str(ROOT / "scripts" / "check_pytorch.py"))["closed_form"]
    families = ["causal", "window", "heads", "mods", "extremes", "views", "empty"]
    for case in cases(families=families):
        assert closed_form(tiled.attention, case, torch.bfloat16, "cpu") is None, case

    def top_left(q, k, v, causal):
        return tiled.attention(q, k, v, causal=causal, align="top_left")

    two_by_five = cases(families="causal")[0]
    assert closed_form(top_left, two_by_five, torch.bfloat16, "cpu").endswith("is 1, not 2.5")

    def doubled_dv(q, k, v, causal):
        return tiled.attention(q, k, 2 * v - v.detach(), causal=causal)

    assert closed_form(doubled_dv, two_by_five, torch.bfloat16, "cpu").startswith("dv")
