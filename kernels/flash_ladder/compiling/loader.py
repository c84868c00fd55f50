"""Load compiled kernels into this process, from the bundle if one is set and else the cache."""

import atexit
import ctypes
import functools
import importlib.util
import lzma
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flash_ladder.abi import Spec
from flash_ladder.compiling import bundle, cache
from flash_ladder.errors import KernelUnavailableError

Kernel = Callable[..., None]
"""Takes torch tensors and numbers, and launches on torch's current stream."""


def entry(spec: Spec) -> cache.Entry:
    source = bundle.in_use()
    return source.get(spec) if source else cache.get(spec)


@functools.cache
def kernel(spec: Spec) -> Kernel:
    return library(entry(spec).file("so"))["run"]


def library(path: Path) -> Any:
    return _tvm_ffi().load_module(str(path.resolve()))


@functools.cache
def _tvm_ffi() -> Any:
    """Import tvm-ffi, and load the two libraries whose symbols the kernels leave undefined."""
    if source := bundle.in_use():
        runtime = _unpack(source)
    else:
        from flash_ladder.compiling import compiler

        runtime = compiler.runtime_library()

    import tvm_ffi

    for path in (tvm_ffi.libinfo.find_libtvm_ffi(), runtime):
        ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    return tvm_ffi


def _unpack(source: bundle.Bundle) -> Path:
    """Unpack the bundle's runtime library, and its tvm-ffi if this host has none."""
    scratch = Path(tempfile.mkdtemp(prefix="flash-ladder-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    try:
        (scratch / "runtime.so").write_bytes(lzma.decompress(source.runtime.read_bytes()))
        if importlib.util.find_spec("tvm_ffi") is None:
            with zipfile.ZipFile(_wheel(source)) as wheel:
                wheel.extractall(scratch)
            sys.path.append(str(scratch))
    except (OSError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise KernelUnavailableError(
            f"cannot unpack the bundle {source.folder}: {error}"
        ) from error
    return scratch / "runtime.so"


def _wheel(source: bundle.Bundle) -> Path:
    python = "{}.{}".format(*sys.version_info)
    if wheel := source.wheel(python):
        return wheel
    raise KernelUnavailableError(
        f"the bundle {source.folder} has no apache-tvm-ffi for Python {python}: "
        f"install that package here, or bundle again with --python {python}"
    )
