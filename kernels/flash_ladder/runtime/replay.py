"""Record one call's allocations and launches, as a function that repeats them for other tensors.

The function is straight-line code, like the wrappers that `torch.compile` writes. For a forward:

    def replay(c, t0, t1, t2):              # q, k and v. `c` has the kernels and the numbers
        t3 = c[3](c[0], c[1], c[2])         # out, from its shape, strides and dtype
        t4 = c[7](c[4], c[5], c[6])         # LSE
        c[8](t0, t1, t2, t3, t4, c[9])
        return t3, t4

So it can repeat nothing else. If a kernel is passed any other memory, such as a copy that torch
made of an input, the call has no replay.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Replay = Callable[..., tuple[Tensor, ...]]
"""Takes tensors that are laid out as the recorded inputs were, and that coincide as those did."""

LEAST_ADDRESS = 2**31
"""A kernel's other numbers have 32 bits (`abi.Address`)."""


class _Buffer(NamedTuple):
    tensor: weakref.ref[Tensor]
    """Weak, so that recording holds no memory."""
    addresses: range
    shape: tuple[int, ...]


class Recorder:
    """`lasting` has the addresses that outlive the call, and `allocate` is `empty_strided`."""

    def __init__(
        self, inputs: Sequence[Tensor], lasting: Collection[int], allocate: Callable[..., Tensor]
    ) -> None:
        self._lasting, self._allocate = lasting, allocate
        self._buffers: dict[str, _Buffer] = {}
        self._constants: list[Any] = []
        self._count, self._is_whole = 0, True
        # Inputs may interleave, as slices of a fused QKV do, so each is known by its start alone.
        names = [self._add(tensor, size=1) for tensor in inputs]
        self._lines = [f"def replay(c, {', '.join(names)}):"]

    def allocated(self, tensor: Tensor) -> None:
        """Note a new contiguous tensor, which only kernels will write."""
        for name in [name for name, each in self._buffers.items() if each.tensor() is None]:
            del self._buffers[name]
            self._lines.append(f"del {name}")
        layout, dtype = self._layout(tensor), self._constant(tensor.dtype)
        call = f"{self._constant(self._allocate)}({layout}, {dtype})"
        self._lines.append(f"{self._add(tensor, tensor.nbytes)} = {call}")

    def launched(self, kernel: Callable[..., None], arguments: Sequence[Any]) -> None:
        self._lines.append(f"{self._constant(kernel)}({', '.join(map(self._code, arguments))})")

    def replay(self, results: Sequence[Tensor]) -> Replay | None:
        """The function that returns these, or None if it could not do all that the call did."""
        names = list(map(self._name_of, results))
        if not self._is_whole or None in names:
            return None
        for name, result in zip(filter(None, names), results, strict=True):
            if result.shape != self._buffers[name].shape:  # in place: a result must not be a view
                self._lines.append(f"{name}.as_strided_({self._layout(result)})")
        self._lines.append(f"return {', '.join(filter(None, names))},")
        return functools.partial(_compiled("\n    ".join(self._lines)), tuple(self._constants))

    def _add(self, tensor: Tensor, size: int) -> str:
        name, start = f"t{self._count}", tensor.data_ptr()
        self._buffers[name] = _Buffer(weakref.ref(tensor), range(start, start + size), tensor.shape)
        self._count += 1
        return name

    def _code(self, argument: Any) -> str:
        """An expression for one of a kernel's arguments."""
        if self._is_constant(argument):
            return self._constant(tuple(argument) if isinstance(argument, tuple) else argument)
        if isinstance(argument, tuple):
            return f"({', '.join(map(self._code, argument))},)"
        if isinstance(argument, Tensor):
            return self._name_of(argument) or self._view(argument)
        name, tensor = self._holder_of(argument)
        offset = 0 if tensor is None else argument - tensor.data_ptr()
        return f"{name}.data_ptr() + {self._constant(offset)}"

    def _is_constant(self, argument: Any) -> bool:
        if type(argument) is int:
            return argument < LEAST_ADDRESS or argument in self._lasting
        if isinstance(argument, tuple):
            return all(map(self._is_constant, argument))
        return not isinstance(argument, Tensor)

    def _view(self, view: Tensor) -> str:
        code, base = self._holder_of(view.data_ptr())
        if base is None or base.data_ptr() != view.data_ptr():
            self._is_whole = False
            return code
        if base.dtype != view.dtype:
            code, base = f"{code}.view({self._constant(view.dtype)})", base.view(view.dtype)
        is_alike = base.shape == view.shape and base.stride() == view.stride()
        return code if is_alike else f"{code}.as_strided({self._layout(view)})"

    def _name_of(self, tensor: Tensor) -> str | None:
        return next((name for name, each in self._buffers.items() if each.tensor() is tensor), None)

    def _holder_of(self, address: int) -> tuple[str, Tensor | None]:
        for name, each in self._buffers.items():
            if address in each.addresses and (tensor := each.tensor()) is not None:
                return name, tensor
        self._is_whole = False
        return "", None

    def _layout(self, tensor: Tensor) -> str:
        return f"{self._constant(tuple(tensor.shape))}, {self._constant(tensor.stride())}"

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c[{len(self._constants) - 1}]"


@functools.cache
def _compiled(source: str) -> Callable[..., Any]:
    """Calls that differ only in their sizes have the same source."""
    names: dict[str, Any] = {}
    exec(source, names)
    return names["replay"]
