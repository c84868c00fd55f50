"""What a call needs of a stage, and what a stage accepts. `ladder` lists the stages."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from flash_ladder.abi import E4M3

DTYPES = ("float16", "bfloat16")
VARLEN = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
ODD_PAGES = "pages whose size is not a multiple of 16"
MODS = ("score_mod", "mask_mod", "block_mask")
DROPOUT = ("dropout", "seed")
LEARNED_AND_WIDE = "a gradient for a bias, or for a mod's tensor, at head dims over 256"


@dataclass(frozen=True)
class Needs:
    """What a call asks of a stage. `options` names those beyond `causal`, `align` and `scale`."""

    dtype: str
    head_dim: int
    head_dim_v: int
    options: frozenset[str] = frozenset()
    e4m3_cache: bool = False
    """Whether K and V are e4m3. Else they have Q's dtype."""
    sloped: bool = False
    """Whether dS needs the derivative of a softcap or a `score_mod`."""
    decodes: bool = False
    """Whether a few queries meet a long cache, so that reading it is most of the work."""
    few_turns: bool = False
    """Whether few key tiles add to each tile of dQ. It is False if the caller names a backward."""
    bias_tiles: bool = False
    """Whether `score_mod` only adds a bias that a stage could load in tiles (`features.bias`)."""
    reads_by_pair: bool = False
    """Whether a mod reads a tensor at an index that depends on both the query and the key."""

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.head_dim_v) > 256

    @property
    def runs_mods(self) -> bool:
        """Whether a stage that loads such a bias in tiles still has a mod to run on each score."""
        return bool(self.options.intersection(MODS) - ({"score_mod"} if self.bias_tiles else set()))

    def for_direction(self, backward: bool) -> "Needs":
        """The needs of one direction. Every forward is deterministic, and no backward splits KV."""
        of_forward = {"num_splits", "quantize_q", "batch_invariant", "return_max_logit"}
        dropped = of_forward if backward else {"deterministic", LEARNED_AND_WIDE}
        return replace(self, options=self.options - dropped)


Cause = Callable[[Needs], str | None]
"""Says what it is about a call that keeps a stage from running it, or returns None."""


@dataclass(frozen=True)
class Accepts:
    """The calls that a stage takes."""

    head_dims: Collection[int]
    options: frozenset[str] = frozenset()
    own_v_dim: bool = False
    e4m3_cache: bool = False
    dtypes: tuple[str, ...] = DTYPES
    """The dtypes that Q may have."""
    widest_v: int = 512
    leaves: Cause | None = None
    """A stage that is made for one kind of call leaves the others to the rest."""

    def is_meant_for(self, needs: Needs) -> bool:
        return not (self.leaves and self.leaves(needs))

    def lacks(self, needs: Needs) -> str | None:
        """The first thing that is needed and not accepted, in words."""
        if needs.dtype not in self.dtypes:
            return f"q of dtype {needs.dtype} (it takes {either(self.dtypes)})"
        if needs.e4m3_cache != self.e4m3_cache:
            given, wanted = (E4M3, needs.dtype) if needs.e4m3_cache else (needs.dtype, E4M3)
            return f"k and v of dtype {given} (it takes {wanted})"
        if self.leaves and (cause := self.leaves(needs)):
            return cause
        for name, dim in (("q", needs.head_dim), ("v", needs.head_dim_v)):
            if dim not in self.head_dims:
                return f"{name} with head dim {dim} (it takes {self.dims_in_words})"
        if needs.head_dim_v > self.widest_v:
            return f"v with head dim {needs.head_dim_v} (it takes up to {self.widest_v})"
        if needs.head_dim_v != needs.head_dim and not self.own_v_dim:
            return f"v with head dim {needs.head_dim_v} beside q's {needs.head_dim}"
        return min(needs.options - self.options, default=None)

    @property
    def dims_in_words(self) -> str:
        dims = self.head_dims
        if not isinstance(dims, range):
            return either(dims)
        return ("any" if dims.step == 1 else f"multiples of {dims.step}") + f" up to {dims[-1]}"

    def plus(self, *options: str) -> "Accepts":
        return replace(self, options=self.options.union(options))


def either(choices: Iterable[object]) -> str:
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last
