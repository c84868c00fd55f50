"""Compile a spec with the CuTe DSL and link it into a shared library. No GPU is needed."""

import importlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutlass import cute

from flash_ladder import cards
from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.compiling import snapshot, sources
from flash_ladder.compiling.entry import Entry
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.sm100.registers import is_crowded

_TRACING = threading.Lock()  # the DSL keeps what it is tracing in globals


def configure(spec: Spec) -> Config:
    source = sources.of(spec.kernel)
    cfg = getattr(importlib.import_module(source.tiles_module), source.tiles)(spec)
    return replace(cfg, **dict(spec.tuning))


def entry_point(cfg: Config) -> Entry:
    source = sources.of(cfg.spec.kernel)
    launch = importlib.import_module(source.module).launch
    return getattr(importlib.import_module(source.entry_module), source.entry)(launch, cfg)


def build(cfg: Config, folder: Path) -> dict[str, int]:
    """Write `kernel.so`, `kernel.ptx` and `kernel.cubin`. Returns what those files do not say."""
    function, arguments = entry_point(cfg)
    keep = ["--keep-ptx", "--keep-cubin", "--dump-dir", str(folder)]
    options = [*flags(cfg.spec.arch), *_ptxas_flags(cfg), *keep]
    with _TRACING:
        snapshot.show_to_inspect()
        compiled = cute.compile(function, *arguments, options=shlex.join(options))
        export(compiled, folder / "kernel.o", "run")
    link([folder / "kernel.o"], folder / "kernel.so")
    for suffix in ("ptx", "cubin"):
        next(folder.glob(f"*.{suffix}")).rename(folder / f"kernel.{suffix}")
    return {"tile_q": cfg.tile_q, "tile_k": cfg.tile_k, "shared_bytes": shared_bytes(compiled)}


def flags(arch: str) -> list[str]:
    return ["--enable-tvm-ffi", "--gpu-arch", arch, "--divmod-semantics=python"]


def _ptxas_flags(cfg: Config) -> list[str]:
    """For SM100, ptxas trades registers for instructions until mods or dropout make it spill."""
    is_sm100 = cards.capability_of(cfg.spec.arch)[0] == 10
    return ["--ptxas-options=--register-usage-level=0"] if is_sm100 and is_crowded(cfg.spec) else []


def export(compiled: Any, path: Path, name: str) -> None:
    """Write an object file whose host code runs on other processors than this one, too."""
    baseline = "x86-64" if platform.machine() == "x86_64" else "generic"
    compiled.export_to_c(str(path), name, export_only_tvm_ffi_symbols=True, host_cpu=baseline)


def link(objects: Sequence[Path], library: Path) -> None:
    """Link the objects, and remove them."""
    linker, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(linker) is None:
        raise KernelUnavailableError(
            f"linking a kernel needs a C compiler, and there is no {linker}: install gcc, or set CC"
        )
    done = subprocess.run(
        [linker, *options, "-shared", "-o", library, *objects], capture_output=True, text=True
    )
    if done.returncode:
        raise KernelUnavailableError(f"{linker} could not link the kernel:\n{done.stderr}")
    for path in objects:
        path.unlink()


def runtime_library() -> Path:
    """The DSL's library that every compiled kernel calls to launch itself."""
    return Path(cute.runtime.find_runtime_libraries(enable_tvm_ffi=False)[0])


def shared_bytes(compiled: Any) -> int:
    """The most dynamic shared memory that any launch asks for.

    The cubin does not hold this. The host code does, as the third field of a `cudaLaunchConfig_t`.
    """
    most = 0
    for function in str(compiled.ir_module).split("llvm.func "):
        constants = dict(re.findall(r"(%\w+) = llvm.mlir.constant\((\d+) : i64\)", function))
        for value in re.findall(r"getelementptr %\w+\[0, 2\].*\n\s*llvm.store (%\w+),", function):
            most = max(most, int(constants.get(value, 0)))
    return most
