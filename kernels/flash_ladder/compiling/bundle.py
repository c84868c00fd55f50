"""A bundle: precompiled kernels and what they need, for a host with no DSL and no network.

    bundle.json       format version, and the toolchain that built it
    kernels/          cache entries, without their PTX and cubins
    runtime.so.xz     the DSL's runtime library, from the builder's own install
    wheels/           apache-tvm-ffi, for hosts that lack it
    missing.jsonl     specs that were asked for and not found, one a line

The runtime library is NVIDIA's and may not be passed on, so a bundle is for your own hosts only.
"""

import contextlib
import json
import lzma
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flash_ladder import cards, dispatch, ladder
from flash_ladder.abi import E4M3, Spec
from flash_ladder.compiling import cache, sources
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.mods import program

VERSION = 1


@dataclass(frozen=True)
class Bundle:
    folder: Path
    toolchain: dict[str, str]

    @staticmethod
    def open(folder: Path) -> "Bundle":
        try:
            record = json.loads((folder / "bundle.json").read_text())
            version, toolchain = record["version"], record["toolchain"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KernelUnavailableError(
                f"{folder} is not a bundle ({error}): make one with `flash-ladder bundle`"
            ) from error
        if version != VERSION:
            raise KernelUnavailableError(
                f"the bundle {folder} has format {version}, and this version reads {VERSION}"
            )
        return Bundle(folder, toolchain)

    @staticmethod
    def create(folder: Path) -> "Bundle":
        """Start a bundle, or go on with the one that is there."""
        from flash_ladder.compiling import compiler

        toolchain, manifest = cache.toolchain(), folder / "bundle.json"
        assert toolchain is not None
        folder.mkdir(parents=True, exist_ok=True)
        if not manifest.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty and is not a bundle: choose a new folder")
        bundle = Bundle(folder, toolchain)
        if not (manifest.exists() and Bundle.open(folder) == bundle and bundle._has_runtime()):
            packed = lzma.compress(compiler.runtime_library().read_bytes(), preset=1)
            manifest.write_text(json.dumps({"version": VERSION, "toolchain": toolchain}, indent=1))
            bundle.runtime.write_bytes(packed)
            (folder / ".gitignore").write_text("*\n")
        return bundle

    @property
    def runtime(self) -> Path:
        return self.folder / "runtime.so.xz"

    def _has_runtime(self) -> bool:
        try:
            return bool(lzma.decompress(self.runtime.read_bytes()))
        except (OSError, lzma.LZMAError):
            return False

    def add(self, spec: Spec) -> None:
        cache.put(spec, cache.get(spec), self.folder / "kernels", suffixes=("so",))

    def prune(self) -> None:
        """Remove the kernels that were built from other source than today's."""
        for record in self.folder.glob("kernels/*/entry.json"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if cache.key(_spec(json.loads(record.read_text())["spec"])) != record.parent.name:
                    shutil.rmtree(record.parent)

    def wheel(self, python: str) -> Path | None:
        """Its apache-tvm-ffi for that version of Python, such as "3.12"."""
        version, tag = self.toolchain["apache-tvm-ffi"], python.replace(".", "")
        return next(self.folder.glob(f"wheels/*-{version}-cp{tag}-*.whl"), None)

    def add_wheel(self, python: str) -> bool:
        """Fetch that wheel, and say whether it is there now."""
        if self.wheel(python):
            return True
        wanted = f"apache-tvm-ffi=={self.toolchain['apache-tvm-ffi']}"
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        pip += ["--python-version", python, "--dest", str(self.folder / "wheels"), wanted]
        return subprocess.run(pip, capture_output=True).returncode == 0

    def get(self, spec: Spec) -> cache.Entry:
        if entry := cache.find(spec, self.folder / "kernels", self.toolchain):
            return entry
        raise KernelUnavailableError(
            f"the bundle {self.folder} has no intact {spec} built from this source. "
            + self._record_missing(spec)
        )

    def _record_missing(self, spec: Spec) -> str:
        line = json.dumps({"version": VERSION, **spec.fields()})
        for path in (self.folder / "missing.jsonl", cache.directory() / "missing.jsonl"):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a+") as file:
                    file.seek(0)
                    if line not in file.read().splitlines():
                        file.write(line + "\n")
                return (
                    f"Its spec is now in {path}. Where the DSL is installed, run "
                    f"`flash-ladder bundle DIR --arch {spec.arch} --specs {path.name}`."
                )
        return f"Put this line in a file, and pass it to `flash-ladder bundle --specs`: {line}"


def in_use() -> Bundle | None:
    folder = os.environ.get("FLASH_LADDER_BUNDLE")
    return Bundle.open(Path(folder).expanduser().resolve()) if folder else None


def read_specs(path: Path) -> Iterable[Spec]:
    """The specs in a `missing.jsonl`."""
    raw = path.read_bytes()
    for number, line in enumerate(raw.decode(json.detect_encoding(raw)).splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = dict(json.loads(line))
            if fields.pop("version", VERSION) != VERSION:
                raise ValueError(f"this version reads format {VERSION} only")
            spec = _spec(fields)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}, line {number}, is not a kernel spec: {error}") from error
        yield spec


def _spec(fields: dict[str, Any]) -> Spec:
    """A spec from JSON, checked as far as the registry can."""
    spec = Spec.from_fields(fields)
    program.parse(spec.mods)
    capability = cards.capability_of(spec.arch)
    if not sources.is_helper(spec.kernel):
        stage = ladder.find(spec.kernel)
        e4m3 = "e4m3" in spec.traits or spec.dtype == E4M3
        needs = ladder.Needs(spec.dtype, spec.head_dim, spec.head_dim_v, e4m3_cache=e4m3)
        dispatch.choose(needs, capability, stage.name, stage.is_backward, stand_in=True)
        spec = replace(spec, kernel=stage.name)
    return replace(spec, arch=cards.arch_of(capability))
