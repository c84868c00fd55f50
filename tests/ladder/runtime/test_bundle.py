import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from flash_ladder import KernelUnavailableError, mods
from flash_ladder.abi import Spec
from flash_ladder.compiling import bundle, cache, fingerprint, loader
from flash_ladder.runtime import plan
from flash_ladder.runtime.options import parse
from flash_ladder.tools import bundling, cli


@pytest.fixture(scope="module")
def empty_bundle(tmp_path_factory):
    if cache.toolchain() is None:
        pytest.skip("the CuTe DSL is not installed")
    return bundle.Bundle.create(tmp_path_factory.mktemp("empty")).folder


@pytest.fixture
def made(dsl, empty_bundle, tmp_path, monkeypatch):
    folder = shutil.copytree(empty_bundle, tmp_path / "a bundle")
    monkeypatch.setenv("FLASH_LADDER_BUNDLE", str(folder))
    monkeypatch.setattr(bundle.Bundle, "add_wheel", lambda self, python: True)  # no network
    return bundle.Bundle.open(folder)


def test_a_missing_kernel_is_recorded_and_then_built(made, spec):
    for _ in range(2):
        with pytest.raises(KernelUnavailableError, match=r"--specs missing\.jsonl"):
            loader.entry(spec)
    missing = made.folder / "missing.jsonl"
    assert list(bundle.read_specs(missing)) == [spec]
    assert cli.main(["bundle", str(made.folder), "--arch", "sm_90a", "--specs", str(missing)]) == 0
    assert loader.entry(spec).folder.is_relative_to(made.folder)


def test_a_missing_mod_travels_in_its_spec(made):
    program = mods.trace("cpu", mask_mod=lambda b, h, i, j: i > j).program
    spec = Spec("sm90_fwd", "sm_90a", "bfloat16", 64, 64, mods=program)
    with pytest.raises(KernelUnavailableError, match="mods_"):
        loader.entry(spec)
    assert list(bundle.read_specs(made.folder / "missing.jsonl")) == [spec]


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize("packed", [False, True])
def test_the_kernels_of_one_call_bring_those_of_all_its_lengths(dim, packed):
    def specs(length):
        q = torch.empty(*[64 * length] if packed else (64, length), 8, dim, device="meta").half()
        offsets = torch.empty(65, dtype=torch.int32, device="meta")
        tables = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets} if packed else {}
        return plan.make(q, q, q, *parse(None, tables), True, (9, 0)).specs

    needed = {spec for length in (40, 120, 250, 380, 5000) for spec in specs(length)}
    for length in (40, 5000):
        assert needed <= {each for spec in specs(length) for each in bundling.with_siblings(spec)}


def test_a_spec_without_mods_opens(tmp_path):
    fields = {"kernel": "sm90_fwd", "arch": "sm_90a", "dtype": "float16", "traits": []}
    (tmp_path / "specs").write_text(
        json.dumps(fields | {"version": 1, "head_dim": 64, "head_dim_v": 64})
    )
    assert list(bundle.read_specs(tmp_path / "specs")) == [
        Spec("sm90_fwd", "sm_90a", "float16", 64, 64)
    ]


def test_the_conformance_suites_kernels_can_be_listed():
    specs = bundling.for_conformance((9, 0))
    assert {"sm90_fwd", "sm90_bwd", "sm90_fwd_serving"} <= {spec.kernel for spec in specs}
    assert any(spec.mods for spec in specs)


def test_loads_without_the_dsl(made, spec):
    made.add(spec)
    script = f"""
import sys
sys.modules["cutlass"] = None
from flash_ladder.compiling import loader
from flash_ladder.abi import Spec
print(callable(loader.kernel({spec!r})))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"True\n"


def test_a_bundle_that_holds_flashattention_4s_launches_still_opens(made, spec):
    """Format 1 allows these two files, which nothing reads now."""
    made.add(spec)
    tape = json.dumps({"version": 1, "flash-attn-4": "4.0.0", "calls": {}})
    (made.folder / "fa4.json").write_text(tape)
    (made.folder / "fa4.so").write_bytes(b"")
    assert bundle.Bundle.create(made.folder) == bundle.Bundle.open(made.folder) == made
    assert loader.entry(spec).folder.is_relative_to(made.folder)


def test_a_damaged_kernel_is_not_loaded(made, spec):
    made.add(spec)
    loader.entry(spec).file("so").write_bytes(b"cut short")
    with pytest.raises(KernelUnavailableError, match="no intact"):
        loader.entry(spec)


def test_kernels_from_other_source_are_refused_and_pruned(made, spec, monkeypatch):
    made.add(spec)
    made.prune()
    folder = loader.entry(spec).folder
    monkeypatch.setattr(fingerprint, "of_kernel", lambda name: "changed")
    with pytest.raises(KernelUnavailableError, match="built from this source"):
        loader.entry(spec)
    made.prune()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (None, "not a bundle"),
        ("{", "not a bundle"),
        ('{"version": 9, "toolchain": {}}', "format 9"),
    ],
)
def test_a_folder_that_is_no_bundle(tmp_path, manifest, words):
    if manifest:
        (tmp_path / "bundle.json").write_text(manifest)
    with pytest.raises(KernelUnavailableError, match=words):
        bundle.Bundle.open(tmp_path)


def test_a_folder_with_other_files_is_left_alone(dsl, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    with pytest.raises(ValueError, match="not empty"):
        bundle.Bundle.create(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


LINE = {
    "version": 1,
    "kernel": "sm90_fwd_wgmma",
    "arch": "sm_90a",
    "dtype": "bfloat16",
    "head_dim": 64,
    "head_dim_v": 64,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_specs_as_an_editor_saves_them(tmp_path, spec, encoding):
    lines = [json.dumps(LINE), "", json.dumps(LINE | {"dtype": "float16"})]
    (tmp_path / "specs").write_bytes("\r\n".join(lines).encode(encoding))
    assert list(bundle.read_specs(tmp_path / "specs")) == [spec, replace(spec, dtype="float16")]


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "x"},
        {"head_dim": 256},
        {"arch": "sm_70"},
        {"version": 2},
        {"y": 1},
        {"traits": ["z"]},
    ],
)
def test_a_bad_spec_names_its_line(tmp_path, change):
    (tmp_path / "specs").write_text(f"{json.dumps(LINE)}\n{json.dumps(LINE | change)}\n")
    with pytest.raises(ValueError, match="line 2"):
        list(bundle.read_specs(tmp_path / "specs"))
