"""What stands for a kernel's arguments while it is compiled. What is left open stays open."""

from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.runtime.program import Table


def tensor(dtype: type[cutlass.Numeric], sizes: list[Any], aligned: int = 16) -> cute.Tensor:
    """The last mode is contiguous, and each run of it starts on `aligned` bytes."""
    shape = tuple(cute.sym_int() if size is None else size for size in sizes)
    strides = (cute.sym_int64(divisibility=aligned * 8 // dtype.width) for _ in sizes[1:])
    return make_fake_tensor(dtype, shape, (*strides, 1), assumed_align=aligned)


def strided(dtype: type[cutlass.Numeric], rank: int) -> cute.Tensor:
    """Any shape and any strides."""
    shape, strides = (tuple(kind() for _ in range(rank)) for kind in (cute.sym_int, cute.sym_int64))
    return make_fake_tensor(dtype, shape, strides, assumed_align=dtype.width // 8)


def rows(dtype: type[cutlass.Numeric], dim: Any) -> cute.Tensor:
    return tensor(dtype, [None, None, None, dim])  # (batch, seqlen, heads, dim)


def lse() -> cute.Tensor:
    return tensor(Float32, [None, None, None], aligned=4)  # (batch, heads, seqlen)


def statistics() -> cute.Tensor:
    return tensor(Float32, [None, None, 2, None])  # (batch, heads, 2, padded seqlen)


def accumulator(dim: int) -> cute.Tensor:
    return tensor(Float32, [None, None, None, WARP_ROWS * dim])  # (batch, heads, blocks, block)


def table(described: Table) -> cute.Tensor:
    """Booleans come as bytes."""
    name = described.dtype.replace("bool", "uint8").capitalize().replace("Bf", "BF")
    dtype = getattr(cutlass, name)
    return tensor(dtype, [None] * described.rank, aligned=dtype.width // 8)


def stream() -> Any:
    return make_fake_stream(use_tvm_ffi_env_stream=True)
