"""Tensors on disk, for kernels that are not written in Python."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Metadata = dict[str, str]


class FileError(ValueError):
    """A file cannot be used. The message says why, and what would work."""


def read(path: Path) -> tuple[dict[str, Any], Metadata]:
    """The named values in a .safetensors, .npz or .pt file. No code in the file is ever run."""
    readers = {".safetensors": _safetensors, ".npz": _npz, ".pt": _pt, ".pth": _pt}
    if path.suffix.lower() not in readers:
        raise FileError(f"{path} is not a .safetensors, .npz or .pt file")
    if not path.is_file():
        raise FileError(f"there is no file {path}")
    if path.stat().st_size == 0:
        raise FileError(f"{path} is empty")
    try:
        values, metadata = readers[path.suffix.lower()](path)
    except FileError:
        raise
    except Exception as error:  # given damaged bytes, these libraries raise errors of every kind
        kind = path.suffix.lower()
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise FileError(f"{path} is damaged, cut short, or not a {kind} file ({cause})") from error
    for name, value in values.items():
        if isinstance(value, Tensor) and not _is_plain(value):
            raise FileError(f"{name!r} in {path} is not a dense tensor of real numbers")
    return values, metadata


def header(path: Path) -> tuple[list[str], Metadata]:
    """The names and the metadata of a .safetensors file, without reading its tensors."""
    safetensors = _import("safetensors")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return list(file.keys()), file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise FileError(f"{path} is not a .safetensors file: {error}") from error


def require_writer() -> None:
    """Raise `FileError` unless the packages that `write` needs are installed."""
    _import("safetensors")
    _import("numpy")


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Metadata) -> None:
    from safetensors.torch import save_file

    own_memory = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    save_file(own_memory, path, metadata)


def _import(name: str) -> ModuleType:
    try:
        return __import__(name)
    except ImportError as error:
        raise FileError(f"this format needs {name}: pip install 'flash-ladder[files]'") from error


def _is_plain(tensor: Tensor) -> bool:
    exotic = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex()
    return tensor.layout == torch.strided and not exotic


def _safetensors(path: Path) -> tuple[dict[str, Any], Metadata]:
    with _import("safetensors").safe_open(path, framework="pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def _npz(path: Path) -> tuple[dict[str, Any], Metadata]:
    numpy = _import("numpy")
    _check_archive(path)
    with numpy.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}

    values: dict[str, Any] = {}
    for name, array in arrays.items():
        if isinstance(array, bytes):  # a member of the archive that is not an array
            values[name] = array
            continue
        if array.dtype.kind in "US":
            values[name] = array.tolist()
            continue
        if array.dtype.kind == "V":  # NumPy has no bf16 or e4m3, so ml_dtypes saves bare bytes
            array = array.view(f"u{array.dtype.itemsize}")
        values[name] = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return values, {}


def _pt(path: Path) -> tuple[dict[str, Any], Metadata]:
    if zipfile.is_zipfile(path):  # torch's older format is a bare pickle
        _check_archive(path)
    try:
        found = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FileError(
            f"{path} is damaged, cut short, or holds objects that only running its code could "
            "load: save a dict of tensors and plain values"
        ) from error
    if not isinstance(found, Mapping):
        raise FileError(f"{path} holds a {type(found).__name__}: save a dict such as {{'q': q}}")
    return {str(name): value for name, value in found.items()}, {}


def _check_archive(path: Path) -> None:
    """Verify a zip file's checksums, or a flipped bit in a tensor would be blamed on the kernel."""
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # torch can leave them out
        if has_checksums and (name := archive.testzip()) is not None:
            raise FileError(f"{path} is damaged: {name!r} does not match its checksum")
