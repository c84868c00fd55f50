"""Fake arguments, which give a kernel's arguments their types while it is compiled.

A size or stride that is left symbolic is read at run time, so it needs no kernel of its own.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from flash_ladder.abi import SCATTER, Address, Scalars, Spec, WithExtras
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.mods.program import Table

_TYPES = {float: Float32, int: Int32, Address: Int64}


def tensor(dtype: type[cutlass.Numeric], sizes: list[Any], aligned: int = 16) -> cute.Tensor:
    """A fake tensor whose last mode is contiguous, and starts on a multiple of `aligned` bytes."""
    shape = tuple(cute.sym_int() if size is None else size for size in sizes)
    strides = (cute.sym_int64(divisibility=aligned * 8 // dtype.width) for _ in sizes[1:])
    return make_fake_tensor(dtype, shape, (*strides, 1), assumed_align=aligned)


def rows(dtype: type[cutlass.Numeric], dim: Any) -> cute.Tensor:
    return tensor(dtype, [None, None, None, dim])  # (batch, seqlen, heads, dim)


def lse() -> cute.Tensor:
    return tensor(Float32, [None, None, None], aligned=4)  # (batch, heads, seqlen)


def statistics() -> cute.Tensor:
    return tensor(Float32, [None, None, 2, None])  # (batch, heads, 2, padded seqlen)


def accumulator(dim: int) -> cute.Tensor:
    return tensor(Float32, [None, None, None, WARP_ROWS * dim])  # (batch, heads, blocks, block)


def table(described: Table, in_tiles: bool = False) -> Any:
    """A fake for one of `Spec.extras`. Booleans come as bytes."""
    name = described.dtype.replace("bool", "uint8").capitalize().replace("Bf", "BF")
    dtype = getattr(cutlass, name)
    if described.rank == 0:
        return dtype(0)
    return tensor(dtype, [None] * described.rank, aligned=16 if in_tiles else dtype.width // 8)


def numbers(kind: Any, values: Sequence[Any] | None = None) -> Any:
    """One of `abi`'s tuples, with each number as the DSL's type. They are zeros if not given."""
    types = [_TYPES[each] for each in kind.__annotations__.values()]
    return kind(*(dsl(value) for dsl, value in zip(types, values or [0] * len(types), strict=True)))


def last_arguments(spec: Spec) -> list[Any]:
    """The scalars, with the spec's extra tensors if it has any, and the stream."""
    scalars = numbers(Scalars)
    in_tiles = spec.tiled_extra, *SCATTER
    extras = tuple(table(each, name in in_tiles) for name, each in spec.extras.items())
    return [WithExtras(scalars, extras) if extras else scalars, stream()]


def stream() -> Any:
    return make_fake_stream(use_tvm_ffi_env_stream=True)
