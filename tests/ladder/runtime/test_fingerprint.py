import pytest

from flash_ladder import ladder
from flash_ladder.compiling import fingerprint, snapshot

FILES = {
    "stage": '"""A lesson."""\nfrom flash_ladder import part\ndef f(x):\n    return f"{x}", 1\n',
    "part": "from flash_ladder.leaf import N\n",
    "leaf": "N = 1\n",
    "other": "M = 1\n",
}


def fingerprint_with(root, **changed):
    (root / "flash_ladder").mkdir(exist_ok=True)
    for name, source in (FILES | changed).items():
        (root / "flash_ladder" / f"{name}.py").write_text(source)
    return fingerprint.of_modules(["flash_ladder.stage"], root, read=snapshot.on_disk)


@pytest.mark.parametrize("leaf", ["N = 2\n", "N = 1.0\n", "N = None\n", "N = True\n", "M = 1\n"])
def test_code_that_is_imported_counts(tmp_path, leaf):
    assert fingerprint_with(tmp_path, leaf=leaf) != fingerprint_with(tmp_path)


@pytest.mark.parametrize(
    "change", [{"leaf": '"""Why."""\nN = (\n 1)  # one\n'}, {"other": "M = 2"}]
)
def test_prose_and_other_modules_do_not(tmp_path, change):
    assert fingerprint_with(tmp_path, **change) == fingerprint_with(tmp_path)


@pytest.mark.parametrize("part", ["from .leaf import N", "from . import leaf"])
def test_a_relative_import_is_followed(tmp_path, part):
    assert fingerprint_with(tmp_path, part=part, leaf="N=2") != fingerprint_with(
        tmp_path, part=part
    )


def test_code_in_a_package_counts(tmp_path):
    package = tmp_path / "flash_ladder/family"
    package.mkdir(parents=True)
    found = set()
    for code in ("N = 1", "N = 2"):
        (package / "__init__.py").write_text(code)
        found.add(fingerprint_with(tmp_path, part="from flash_ladder.family import N"))
    assert len(found) == 2


def test_is_the_same_on_every_python(tmp_path):
    assert fingerprint_with(tmp_path) == "31b75df8eee2"


def test_each_stage_has_its_own():
    assert len(set(map(fingerprint.of_stage, ladder.STAGES.values()))) == len(ladder.STAGES)
