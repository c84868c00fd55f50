"""Which keys each query sees. For the usual masks this takes a few numbers for each key."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

Window = tuple[int | None, int | None]
UNBOUNDED: Window = None, None


@dataclass(frozen=True, eq=False)
class Pattern:
    """A query sees a key if every field allows it. With the defaults, it sees them all."""

    shape: tuple[int, int, int]
    """`(batch, queries, keys)`."""
    device: torch.device
    diagonal: int | Tensor = 0
    """In self-attention, query `i` is key `i + diagonal`. A static cache keeps it on the device."""
    window: Window = UNBOUNDED
    """As `attention`'s, round the diagonal. Causal is `(None, 0)`."""
    is_token: Tensor | None = None
    """`(batch, keys)`, and False at padding."""
    starts: Tensor | None = None
    """`(batch, keys)`, and True where a packed sequence ends the one before it."""
    chunk: int | None = None
    """A query sees only its own chunk of this many keys."""
    places: Tensor | None = None
    """`(batch, keys)`, with `chunk`: each key's position in its sequence."""
    seen: Tensor | None = None
    """`(batch, queries, keys)`, for a mask that the other fields cannot describe."""

    @property
    def stop(self) -> int | Tensor:
        """How many keys there are up to and including the last query."""
        return self.diagonal + self.shape[1]

    def indices(self, count: int) -> Tensor:
        """Return 0 to `count - 1`, on the pattern's device."""
        return torch.arange(count, device=self.device)

    def borders(self) -> Tensor | None:
        """Mark the keys that start a sequence or a chunk. No query sees across one."""
        if self.chunk is None or self.places is None:
            return self.starts
        starts_chunk = self.places % self.chunk == 0
        return starts_chunk if self.starts is None else starts_chunk | self.starts

    def dense(self) -> Tensor:
        """Return a boolean tensor of `shape`, which is True where a query sees a key."""
        _, queries, keys = self.shape
        own_key, key = self.indices(queries) + self.diagonal, self.indices(keys)
        left, right = self.window
        seen = key.new_ones((), dtype=torch.bool) if self.seen is None else self.seen
        if left is not None:
            seen = seen & (key >= own_key[:, None] - left)
        if right is not None:
            seen = seen & (key <= own_key[:, None] + right)
        if self.is_token is not None:
            seen = seen & self.is_token[:, None]
        if (borders := self.borders()) is not None:
            group = borders.cumsum(1)
            seen = seen & (group[:, own_key.clamp(0, keys - 1), None] == group[:, None])
        return seen.expand(self.shape)

    def rows(self, start: int, stop: int) -> "Pattern":
        """Return the pattern of the queries from `start` to `stop`."""
        return replace(
            self,
            shape=(self.shape[0], stop - start, self.shape[2]),
            diagonal=self.diagonal + start,
            seen=None if self.seen is None else self.seen[:, start:stop],
        )


def is_readable() -> bool:
    """Say whether the host may read a tensor's values: not while a graph is traced or captured."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
