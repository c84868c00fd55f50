"""What a model's mask says, in the form from which a layer works out its call."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import dense_mask
from flash_ladder.huggingface.dense_mask import Route


@dataclass
class Pattern:
    """Which keys each query sees, and where the queries lie among the keys."""

    shape: tuple[int, int, int]
    """`(batch, queries, keys)`."""
    device: torch.device
    seen: Tensor | None
    """True where a query sees a key. None is the causal mask."""
    diagonal: int | None = None
    """In self-attention, query `i` is the same token as key `i + diagonal`. None if unknown."""
    is_token: Tensor | None = None
    """`(batch, keys)`, and False at padding. None if there is none."""
    is_chunked: bool = False
    """Whether the keys are cut into chunks that count from the start of the row."""
    packing_arguments: dict[str, Any] = field(default_factory=dict)
    """The model's `position_ids` and `cu_seq_lens_*`, for layers that are not given them."""
    routes: dict[Any, Any] = field(default_factory=dict, init=False)
    """What earlier layers have worked out from this pattern."""

    @staticmethod
    def everything(shape: tuple[int, int, int], device: torch.device) -> "Pattern":
        """Return the pattern in which every query sees every key."""
        seen = torch.ones((), dtype=torch.bool, device=device).expand(shape)
        return Pattern(shape, device, seen, diagonal=0 if shape[1] == shape[2] else None)

    def dense(self) -> Tensor:
        """Return a boolean tensor of `shape`, which is True where a query sees a key."""
        if self.seen is not None:
            return self.seen
        ones = torch.ones(self.shape[1:], dtype=torch.bool, device=self.device)
        return ones.tril_(self.diagonal or 0).expand(self.shape)

    def rows(self, start: int, stop: int) -> "Pattern":
        """Return the pattern of the queries from `start` to `stop`."""
        return replace(
            self,
            shape=(self.shape[0], stop - start, self.shape[2]),
            seen=None if self.seen is None else self.seen[:, start:stop],
            diagonal=None if self.diagonal is None else self.diagonal + start,
        )

    def route(self) -> Route:
        """Work out the call to `attention` that follows this pattern, or refuse it."""
        _, queries, keys = self.shape
        if self.seen is None and self.diagonal in (keys - queries, 0):
            align = "bottom_right" if self.diagonal == keys - queries else "top_left"
            return Route({"causal": queries > 1 or self.diagonal != keys - 1, "align": align})
        try:
            return dense_mask.route(self.dense())
        except UnsupportedError:
            # Padding between two turns of a chat sees the first, off the diagonal. Hide it all.
            if self.is_token is None or self.diagonal is None or self.diagonal + queries > keys:
                raise
            is_token = self.is_token[:, self.diagonal : self.diagonal + queries]
            return dense_mask.route(self.dense() & is_token[..., None])
