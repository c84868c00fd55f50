"""Every notebook runs, says what the source says, and sets exercises that can be solved."""

import re
import subprocess
import sys

import pytest

import track
from course import ROOT, WALKTHROUGHS, chapters, grading, source
from flash_ladder import ladder
from flash_ladder.tools.grading import files

pytestmark = pytest.mark.course

EXERCISES = sorted(path.stem for path in WALKTHROUGHS.glob("exercises/[a-z]*.py"))
each_chapter = pytest.mark.parametrize("path", chapters.BY_LABEL.values(), ids=lambda p: p.stem)


def cells(kind):
    notebooks = map(chapters.read, chapters.BY_LABEL.values())
    return [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == kind]


def exercise_in(cell):
    found = re.search(r"^grade\((\w+)\)$", cell.source, re.MULTILINE)
    return found and found[1]


def verdicts(notebook):
    return [cell.outputs[-1].data["text/markdown"] for cell in notebook.cells if exercise_in(cell)]


def solutions(notebook):
    return [verdict.partition("<summary>Solution")[2] for verdict in verdicts(notebook)]


@each_chapter
def test_it_runs_and_its_starters_fail(path):
    fresh = chapters.execute(path)

    assert {verdict.splitlines()[0] for verdict in verdicts(fresh)} == {"**Not yet.**"}
    saved, advice = chapters.read(path), f"run `make chapters CHAPTERS={path.name.split('_')[0]}`"
    assert chapters.quoted(saved) == chapters.quoted(fresh), advice
    assert solutions(saved) == solutions(fresh), advice


@each_chapter
def test_it_is_saved_whole_and_clean(path):
    code = [cell for cell in chapters.read(path).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not [o for cell in code for o in cell.outputs if o.get("name") == "stderr"]
    text = path.read_text(encoding="utf-8")
    assert not re.search(r"[ \"'(]/(home|root|tmp|usr|work)/|site-packages", text)
    assert len(text) < 300_000


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_as_the_reader_sees_it(name, tmp_path):
    """It is pasted into a file that holds nothing else."""
    shown = source.with_imports(getattr(grading.exercise(name), name))
    (tmp_path / "pasted.py").write_text(shown, encoding="utf-8")
    with files.imported(tmp_path / "pasted.py") as pasted:
        verdict = grading.grade(getattr(pasted, name)).markdown
    assert verdict.startswith("**Passed.**"), verdict.partition("<details>")[0]
    assert f"```python\n{shown}```" in verdict


def test_every_exercise_is_set_once_and_listed():
    listed = re.findall(r"\) \| `(\w+)` \|", (WALKTHROUGHS / "exercises/index.md").read_text())
    assert list(filter(None, map(exercise_in, cells("code")))) == listed
    assert sorted(listed) == sorted(EXERCISES + track.NAMES)


def test_every_stage_has_a_heading_in_its_chapter():
    found = {
        name: label
        for label, path in chapters.BY_LABEL.items()
        for cell in chapters.read(path).cells
        for name in re.findall(r"^## (sm\w+):", cell.source, re.MULTILINE)
    }
    assert found == {name: str(stage.chapter) for name, stage in ladder.STAGES.items()}


def test_the_site_draws_its_formulas_and_needs_no_network(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    for page in tmp_path.rglob("*.html"):
        html = page.read_text(encoding="utf-8")
        assert not re.search(r"<(script|link|img)[^>]*\b(src|href)=\"(https?:)?//", html), page
    for path in chapters.BY_LABEL.values():
        html = (tmp_path / f"{path.stem}.html").read_text(encoding="utf-8")
        assert "$" not in re.sub(r"<(code|script).*?</\1>", "", html, flags=re.DOTALL), path
    assert "<math" in (tmp_path / "03_backward.html").read_text(encoding="utf-8")
