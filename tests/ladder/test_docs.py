"""The docs' tables say what the registry and the recorded results say."""

import re

import pytest

import stage_tables
from flash_ladder import cards, ladder
from flash_ladder.compiling import fingerprint
from flash_ladder.tools import speeds
from markdown_tables import refreshed


@pytest.mark.parametrize("page", stage_tables.PAGES, ids=lambda page: page.name)
def test_tables_are_generated(page):
    """After an edit to a kernel, record its results again, or let `make tables` mark them stale."""
    assert page.read_text(encoding="utf-8") == refreshed(page, stage_tables.MAKERS)


def test_a_changed_kernel_is_marked_stale(monkeypatch):
    records = stage_tables.own_speeds()
    changed = lambda s: "changed" if s.name == "sm80_fwd" else records[s]["fingerprint"]  # noqa: E731
    monkeypatch.setattr(fingerprint, "of_stage", changed)
    stale = [row for row in stage_tables.means().splitlines() if speeds.STALE in row]
    assert len(stale) == 1
    assert "`sm80_fwd`" in stale[0]


def test_links_lead_somewhere():
    for page in [stage_tables.ROOT / "README.md", *stage_tables.ROOT.glob("walkthroughs/**/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_registry_knows_which_stages_have_run_on_their_own_instructions():
    records = stage_tables.recorded("parity.json")
    native = {
        stage.hardware
        for stage, record in records.items()
        if stage.runs_on(cards.capability_of(record["machine"]["arch"]))
    }
    assert {s.hardware for s in ladder.STAGES.values() if s.hardware.has_run} <= native
