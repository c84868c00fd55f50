"""Compile one launch of a kernel with its arguments baked in, and describe it to the verifier.

The verifier wants a value for every parameter of the PTX, and the DSL does not say which of those
is which. So the stage's own `launch` is traced three times, with its kernel swapped out:

1. on the host, where it runs, and we note the grid and what each tensor map is made from;
2. on the host again, to make the tensor maps;
3. inside a kernel of ours, with the stage's kernel inlined where it would have been launched.

Our kernel's parameters are a pointer for each buffer and then the tensor maps. Nothing about the
launch is written down twice, so the description cannot drift from the kernel.
"""

import contextlib
import math
import re
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import from_dlpack, make_fake_stream, nullptr

from flash_ladder.compiling import compiler
from flash_ladder.features.varlen import RaggedTensorMap
from flash_ladder.hardware import smem
from flash_ladder.hardware.scalars import TileCoord
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.tools.proofs import naming

APART = 1 << 40  # between the made-up addresses of two buffers
_SLIDES = 1 << 30  # the extent of a ragged map's last two modes. The first steps by 16 bytes.
_MARGIN = 1 << 20
"""A view may start before its tensor, by an offset that wraps round (`features.varlen`). The
verifier's addresses never wrap. So there a ragged map starts this many bytes before its buffer,
and each offset is that much larger."""

TYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.int32: cutlass.Int32,
}
PTX_TYPES = {cutlass.BFloat16: "bf16", cutlass.Float16: "f16", cutlass.Float32: "f32"}


class CannotBakeError(RuntimeError):
    """The kernel may be right, but its launch cannot be described to the verifier."""


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor in global memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Sequence[int] | None = None
    """For a table that the kernel's control flow depends on. Other contents are unknowns."""

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))

    def place(self, number: int) -> tuple[int, ...]:
        """The indices of the element that has this many before it."""
        return tuple(number // step % n for step, n in zip(self.strides, self.shape, strict=True))

    def element(self, name: str, number: int) -> str:
        """How to write that element, if the buffer has this name."""
        return f"{name}{list(self.place(number))}"


@dataclass(frozen=True)
class Launch:
    arch: str
    buffers: dict[str, Buffer]
    call: Callable[[dict[str, cute.Tensor], Any], None]
    """Traces the host code, given the buffers as tensors, and a stream."""
    module: ModuleType
    """Its `kernel` is the one to bake."""
    others: Sequence[ModuleType] = ()
    """Those of any other kernels that `call` launches. They are left out."""


@dataclass(frozen=True)
class Baked:
    ptx: str
    description: dict[str, Any]
    """The verifier's `input.json`."""
    buffers: dict[str, Buffer]
    offsets: dict[str, int]
    """How far into the verifier's object each buffer starts, in bytes."""
    shared: naming.SharedMemory = field(default_factory=naming.SharedMemory)


@dataclass
class _Survey:
    grid: int = 0
    block: int = 0
    cluster: int = 1
    tensors: list[tuple[int, list[int], list[int]]] = field(default_factory=list)
    """For each tensor map: an address, extents and strides."""


def bake(launch: Launch, lines_of: Collection[str] = ()) -> Baked:
    """If `lines_of` names files, the PTX says which of their lines each instruction came from."""
    survey = _survey(launch)
    names = list(launch.buffers)
    # Each tensor map's buffer, and how far into that it starts.
    places = [divmod(address + _MARGIN, APART) for address, *_ in survey.tensors]
    starts = [(names[number - 1], rest - _MARGIN) for number, rest in places]
    offsets = dict.fromkeys(names, 0) | {name: _MARGIN for name, start in starts if start < 0}
    with naming.shared_memory() as shared, naming.lines_of(lines_of):
        ptx, shared_bytes, forms = _compile(launch, survey, offsets, line_info=bool(lines_of))

    check_parameters(ptx, len(names), len(forms))
    dims = {"grid_dim": [survey.grid, 1, 1], "block_dim": [survey.block, 1, 1]}
    if survey.cluster > 1:
        dims["cluster_dim"] = [survey.cluster, 1, 1]
    description = describe(launch.buffers, dims | {"dynamic_shared_bytes": shared_bytes})
    maps = zip(starts, survey.tensors, forms, strict=True)
    for i, ((name, start), (_, extents, strides), form) in enumerate(maps, len(names)):
        order, size = form.pop("order"), form.pop("element_bytes")
        description["tma_descriptors"].append(
            {"parameter": i, "object": name, "base_byte_offset": offsets[name] + start, **form}
            | {"global_shape": [extents[mode] for mode in order]}
            | {"coordinate_strides_bytes": [strides[mode] * size for mode in order]}
        )
    return Baked(ptx, description, launch.buffers, offsets, shared)


def check_parameters(ptx: str, pointers: int, tensor_maps: int) -> None:
    sizes = re.findall(r"^\s*\.param .*?(\[\d+\])?,?$", ptx, re.MULTILINE)
    if sizes != [""] * pointers + ["[128]"] * tensor_maps:
        raise CannotBakeError(f"expected pointers and then tensor maps, but the PTX takes {sizes}")


def describe(buffers: dict[str, Buffer], launch: dict[str, Any]) -> dict[str, Any]:
    """The verifier's input for a kernel that takes a pointer to each buffer. It has no maps yet."""
    pointers = [
        {"parameter": i, "type": "pointer", "space": "global", "object": name}
        for i, name in enumerate(buffers)
    ]
    tables = [
        {"parameter": i, "shapes": [list(buffer.values)]}
        for i, buffer in enumerate(buffers.values())
        if buffer.values is not None
    ]
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": launch,
        "declarations": pointers,
        "shape_arrays": tables,
        "tma_descriptors": [],
    }


def _survey(launch: Launch) -> _Survey:
    ranks: list[int] = []

    @cute.jit
    def run(notes: cute.Tensor) -> None:
        noted: list[Any] = []

        def note_map(op: Any, tensor: cute.Tensor, shape: Any, swizzled: bool) -> TensorMap:
            extents, strides = map(cute.flatten_to_tuple, (tensor.shape, tensor.stride))
            ranks.append(len(extents))
            noted.extend([tensor.iterator.toint(), *extents, *strides])
            return TensorMap(op, tensor, shape, swizzled)  # only to be passed along

        def note_launch(_: Any, grid: Any, block: int, cluster: int) -> None:
            noted.extend([grid, block, cluster])

        addresses = [Int64((i + 1) * APART) for i in range(len(launch.buffers))]
        with _swapped(launch, note_map, note_launch):
            launch.call(_tensors(launch, addresses), None)
        _write(notes, noted)

    notes = torch.zeros(128, dtype=torch.int64)
    argument = from_dlpack(notes)
    cute.compile(run, argument, options=f"--gpu-arch {launch.arch} --divmod-semantics=python")(
        argument
    )
    numbers = iter(notes.tolist())
    tensors = [(next(numbers), list(islice(numbers, r)), list(islice(numbers, r))) for r in ranks]
    grid, block, cluster = islice(numbers, 3)
    return _Survey(grid, block, cluster, [_without_wrapping(*each) for each in tensors])


def _without_wrapping(
    address: int, extents: list[int], strides: list[int]
) -> tuple[int, list[int], list[int]]:
    if extents[-1] != _SLIDES:
        return address, extents, strides
    return address - _MARGIN, [*extents[:-1], 1], strides


def _slide_past_margin(
    self: RaggedTensorMap, coord: Any, slide: Any = RaggedTensorMap.slide
) -> TileCoord:
    row, low, high = slide(self, coord)
    low += _MARGIN // 16
    return row, low % _SLIDES, (high + low // _SLIDES) % _SLIDES


def _write(notes: cute.Tensor, numbers: list[Any]) -> None:
    for i, number in enumerate(numbers):
        notes[i] = Int64(number)


def _compile(
    launch: Launch, survey: _Survey, offsets: dict[str, int], line_info: bool
) -> tuple[str, int, list[dict[str, Any]]]:
    made: list[TensorMap] = []
    forms: list[dict[str, Any]] = []
    axes: list[Any] = []
    make_map, body = TensorMap._make, cute.jit(launch.module.kernel.__wrapped__)

    def keep_map(*arguments: Any) -> TensorMap:
        made.append(make_map(*arguments))
        forms.append(_form(made[-1]))
        axes.append(made[-1].coordinates.stride)
        return made[-1]

    def tensors(pointers: tuple[cute.Pointer, ...]) -> dict[str, cute.Tensor]:
        starts = zip(pointers, offsets.values(), strict=True)
        return _tensors(launch, [pointer.toint() + offset for pointer, offset in starts])

    def inline(pointers: tuple[cute.Pointer, ...], atoms: tuple[cute.CopyAtom, ...]) -> None:
        for pointer in pointers:  # an unused parameter would be dropped, and shift the others
            cute.arch.inline_ptx("// {$r0}", read_only_args=[pointer.toint()])
        pending = zip(made, atoms, axes, strict=True)

        def reuse_map(op: Any, tensor: cute.Tensor, *_: Any) -> TensorMap:
            old, atom, stride = next(pending)
            layout = cute.make_layout(tensor.shape, stride=stride)
            origin = (0,) * len(cute.flatten_to_tuple(tensor.shape))
            return replace(old, atom=atom, coordinates=cute.make_tensor(origin, layout))

        with _swapped(launch, reuse_map, lambda arguments, *_: body(*arguments)):
            launch.call(tensors(pointers), None)

    @cute.kernel
    def baked(pointers: tuple[cute.Pointer, ...], atoms: tuple[cute.CopyAtom, ...]) -> None:
        inline(pointers, atoms)

    clustered = {"cluster": (survey.cluster, 1, 1)} if survey.cluster > 1 else {}

    @cute.jit
    def run(pointers: tuple, stream: CUstream) -> None:
        with _swapped(launch, keep_map, lambda *_: None):
            launch.call(tensors(pointers), None)
        baked(pointers, tuple(each.atom for each in made)).launch(
            grid=survey.grid, block=survey.block, min_blocks_per_mp=1, stream=stream, **clustered
        )

    pointers = tuple(nullptr(cutlass.Uint8, cutlass.AddressSpace.gmem) for _ in launch.buffers)
    with tempfile.TemporaryDirectory() as folder:
        flags = [*compiler.flags(launch.arch), "--keep-ptx", "--dump-dir", folder]
        flags += ["--generate-line-info"] * line_info
        compiled = cute.compile(run, pointers, make_fake_stream(), options=shlex.join(flags))
        ptx = next(Path(folder).glob("*.ptx")).read_text().rstrip("\0")
    return ptx, compiler.shared_bytes(compiled), forms


def _form(tensor_map: TensorMap) -> dict[str, Any]:
    """What a tensor map's type says. `order` lists the tensor's modes as TMA numbers them."""
    places = [stride.mode[0] for stride in cute.flatten_to_tuple(tensor_map.coordinates.stride)]
    order = sorted(range(len(places)), key=places.__getitem__)
    at_once = cute.size(tensor_map.atom.layout_src_tv)
    dtype = tensor_map.atom.value_type
    strip = smem.widest_strip(dtype, tensor_map.tile_shape[1]) if tensor_map.swizzled else 0
    inner = 8 * strip // dtype.width or tensor_map.tile_shape[order[0]]
    return {
        "order": order,
        "element_bytes": dtype.width // 8,
        "element_type": PTX_TYPES[dtype],
        "rank": len(order),
        "box_shape": [inner, at_once // inner, *[1] * (len(order) - 2)],
        "element_strides": [1] * len(order),
        "swizzle": f"{strip}B" if strip else "none",
        "interleave": "none",
        "oob_fill": "zero",
    }


@contextlib.contextmanager
def _swapped(
    launch: Launch, make_map: Callable[..., Any], on_launch: Callable[..., None]
) -> Iterator[None]:
    def kernel(action: Callable[..., None]) -> Callable[..., Any]:
        return lambda *arguments: SimpleNamespace(
            launch=lambda grid, block, cluster=(1,), **_: action(arguments, grid, block, cluster[0])
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(TensorMap, "_make", make_map))
        stack.enter_context(mock.patch.object(RaggedTensorMap, "slide", _slide_past_margin))
        stack.enter_context(mock.patch.object(launch.module, "kernel", kernel(on_launch)))
        for module in launch.others:
            stack.enter_context(mock.patch.object(module, "kernel", kernel(lambda *_: None)))
        yield


def _tensors(launch: Launch, addresses: list[Int64]) -> dict[str, cute.Tensor]:
    """With the types that a real call has: only the last mode is known at compile time."""
    tensors = {}
    for (name, buffer), address in zip(launch.buffers.items(), addresses, strict=True):
        dtype = TYPES[buffer.dtype]
        pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
        shape = (*map(Int32, buffer.shape[:-1]), buffer.shape[-1])
        aligned = math.gcd(128 // dtype.width, buffer.shape[-1])
        strides = (*(cute.assume(Int64(s), divby=aligned) for s in buffer.strides[:-1]), 1)
        tensors[name] = cute.make_tensor(pointer, cute.make_layout(shape, stride=strides))
    return tensors
