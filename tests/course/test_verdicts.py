"""A slip in an exercise gets one line that says what is wrong, and keeps the hint and solution."""

import re

import pytest

from course import WALKTHROUGHS, grading, source
from flash_ladder.tools.grading import files

EXERCISES = sorted(path.stem for path in WALKTHROUGHS.glob("exercises/[a-z]*.py"))
COMPILED = ["finish", "issue_S", "mma_warp", "running_sums"]
IN_PYTHON = [name for name in EXERCISES if name not in COMPILED]
SEVERAL_RESULTS = [n for n in IN_PYTHON if len(getattr(grading.exercise(n), "RESULTS", ())) > 1]


def solution(name):
    return getattr(grading.exercise(name), name)


def fault(attempt):
    verdict = grading.grade(attempt).markdown
    assert "<summary>Hint</summary>" in verdict
    assert "<summary>Solution</summary>" in verdict
    return re.match(r"\*\*Not yet\.\*\*\n\n```text\n(.*?)\n```", verdict, re.DOTALL)[1]


def spoilt(name, spoil):
    """The solution, with its result passed through `spoil`."""

    def attempt(*arguments):
        return spoil(solution(name)(*arguments))

    attempt.__name__ = name
    return attempt


@pytest.fixture
def fault_of_edit(tmp_path):
    def edit(name, old, new):
        code = source.with_imports(solution(name))
        assert code.count(old) == 1
        (tmp_path / "edited.py").write_text(code.replace(old, new), encoding="utf-8")
        with files.imported(tmp_path / "edited.py") as module:
            return fault(getattr(module, name))

    return edit


@pytest.mark.parametrize("name", [name for name in IN_PYTHON if name != "delayed_dQ"])
def test_a_missing_return_is_named(name):
    assert re.fullmatch(".*Is `return` missing\\?", fault(spoilt(name, lambda _: None)))


@pytest.mark.parametrize("name", SEVERAL_RESULTS)
def test_swapped_results_are_named(name):
    first, second, *_ = grading.exercise(name).RESULTS
    words = fault(spoilt(name, lambda results: (results[1], results[0], *results[2:])))
    assert words.startswith(f"the results are right, but it returns ({second}, {first}")


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("visible", lambda mask: mask.T, r"the mask has the shape \(50, 20\).*it is transposed"),
        ("visible", lambda mask: mask.float(), "the mask holds torch.float32, and must.*bool"),
        ("visible", lambda mask: mask.numpy(), "the mask must be a tensor, but .* a ndarray"),
        ("merge_two", lambda both: (both[0], both[1][:, 0]), r"LSE has the shape \(16,\).*"),
        ("merge_two", lambda both: both[0], r"it must return \(O, LSE\), but .* a tensor"),
        ("online_step", lambda state: state[:2], "it must return .* 2 results"),
        ("key_at", lambda key: key / 1, "the key must be an integer, but it returned a float"),
        ("needed_tiles", len, "the tiles must be a range, but it returned an integer"),
        ("overlapped", lambda O: O.T, "O has the shape .*it is transposed"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(name, spoil, words):
    assert re.fullmatch(words, fault(spoilt(name, spoil)))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("needed_tiles", list),
        ("holder", list),
        ("merge_two", lambda both: [x.double() for x in both]),
    ],
)
def test_a_right_answer_in_another_form_passes(name, spoil):
    assert grading.grade(spoilt(name, spoil)).markdown.startswith("**Passed.**")


@pytest.mark.parametrize(
    ("name", "old", "new", "error"),
    [
        ("visible", "i + len_k", "i + length", "NameError"),
        ("backward_tile", "dO @ V.T", "dO @ V", "RuntimeError"),
        ("delayed_dQ", "(earlier_dS, step - 1)", "(step - 1, earlier_dS)", "TypeError"),
        ("running_sums", "sums[7 - i]", "total[7 - i]", "total"),
        ("finish", "cp_async_wait_group", "cp_async_wait", "cp_async_wait"),
        ("issue_S", "S_read[last - i]", "S_free[last - i]", "S_free"),
    ],
)
def test_a_crash_is_one_line_that_quotes_the_learner_s(fault_of_edit, name, old, new, error):
    words = fault_of_edit(name, old, new)
    assert re.fullmatch(rf"line \d+, `.*{re.escape(new)}.*`: .*{error}.*", words)


def test_a_mean_over_the_tile_alone_is_named(fault_of_edit):
    words = fault_of_edit("backward_tile", "- sum_OdO", "- (P * dP).sum(-1, keepdim=True)")
    assert "over this tile" in words


@pytest.mark.parametrize("edge", ["diagonal + right + 1", "i + right"])
def test_finite_values_are_not_shaded_as_nan(fault_of_edit, edge):
    heat = fault_of_edit("visible", "diagonal + right", edge).splitlines()[-1]
    assert "▓" in heat
    assert "█" not in heat


def test_nan_is_shaded_as_nan():
    attempt = spoilt("merge_two", lambda both: (both[0] * float("nan"), both[1]))
    assert "█" in fault(attempt).splitlines()[-1]
