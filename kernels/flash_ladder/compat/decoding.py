"""One call of `flash_attn_with_kvcache`: all that depends on where its tokens lie in the cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flash_ladder.compat import kv_cache, translation
from flash_ladder.mods import built_in
from flash_ladder.runtime import as_mods, tensors
from flash_ladder.runtime.arguments import FLOATS, check_integers, check_tensor
from flash_ladder.runtime.as_mods import Given
from flash_ladder.runtime.kv_cache import Cache, NewTokens, Rotary


@dataclass(frozen=True)
class Step:
    """Each `with_` method gives the step with one more of FlashAttention's arguments seen to."""

    q: Tensor
    cache: Cache
    new: NewTokens | None
    options: Given
    """`attention`'s, with the lengths before this step as `seqused_k`."""

    def attend(self, rotary: Rotary | None, qv: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Q and the new K are rotated. With no mask, all queries take the first new position."""
        if rotary is not None:
            if self.new is None:
                raise ValueError("rotary_cos and rotary_sin need new k and v to append")
            if not self.options["causal"] and self.options["window"] == (None, None):
                rotary = Rotary(rotary.cos, rotary.sin, rotary.first, rotary.interleaved, 0)
        return kv_cache.attend(self.q, self.cache, self.new, rotary, self.options, qv)

    def with_masks(self, leftpad: Tensor | None, chunk: int = 0) -> "Step":
        """Hide the first `leftpad` keys. Chunks count from the first key after those."""
        if leftpad is None and chunk <= 0:
            return self
        options, k = self.options, self.cache.k
        if leftpad is not None:
            check_integers("cache_leftpad", leftpad, (self.cache.batch,), k.device, "q")
            leftpad = tensors.indices(leftpad)
            options = as_mods.with_mod("cache_leftpad", built_in.from_key(leftpad), k, options)
        if chunk > 0:
            options = as_mods.with_chunk(chunk, self._diagonals(), k, options, leftpad)
        return replace(self, options=options)

    def with_alibi(self, slopes: Tensor | None) -> "Step":
        if slopes is None:
            return self
        given = self._diagonals(), self.q, self.cache.k, self.options
        return replace(self, options=translation.with_alibi(slopes, *given))

    def _diagonals(self) -> Tensor:
        """The key that lines up with each sequence's first query, once the new keys are in."""
        cache, new, offsets = self.cache, self.new, self._checked_offsets()
        old = as_mods.lengths(cache.capacity, None, self.options.get("seqused_k"))
        added = 0 if new is None else as_mods.lengths(new.k.shape[1], new.offsets)
        zeros = cache.k.new_zeros(cache.batch, dtype=torch.int32)
        return zeros + (old + added - as_mods.lengths(self.q.shape[1], offsets))

    def _checked_offsets(self) -> Tensor | None:
        """The queries' offsets if they are packed. Raises unless Q suits the cache."""
        offsets, batch, k = self.options.get("cu_seqlens_q"), self.cache.batch, self.cache.k
        rows = (batch, "seqlen") if offsets is None else ("tokens",)
        check_tensor("q", self.q, (*rows, "heads", k.shape[-1]), FLOATS, k.device, "the cache")
        if offsets is not None:
            check_integers("cu_seqlens_q", offsets, (batch + 1,), k.device)
        return offsets
