"""What the host and the kernels must agree on: which kernel is meant, and what it is passed.

Each list of arguments is declared here and nowhere else. `runtime.launch` fills it in by name, and
`compiling.entry` reads it by name. This imports without the DSL.
"""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, NewType

from flash_ladder.mods.program import BLOCK_MASK, Program, Table, parse

E4M3 = "float8_e4m3fn"

TRAITS = {
    "any_scale": "the scale may be zero or negative",
    "softcap": "scores go through tanh",
    "sink": "a logit for each head joins the softmax",
    "dropout": "some weights are dropped",
    "return_max_logit": "each row's largest score is stored",
    "bias_tiles": "`score_mod` only adds a bias, which TMA loads a tile at a time",
    "varlen": "sequences are packed, or partly used",
    "accumulate": "dQ is summed in fp32 in global memory",
    "in_fours": "that sum keeps each lane's four registers together",
    "in_order": "CTAs add to that sum in a fixed order, and the last one writes dQ",
    "rows_256": "a tile has 256 queries, which suits these lengths better than the usual number",
    "rows_128": "likewise 128",
    "rows_64": "likewise 64, and several CTAs share an SM",
    "e4m3": "K and V are e4m3, beside a 16-bit Q",
    "quantize_q": "Q is quantized for the block-scaled MMA",
    "paged": "K and V lie in pages (the serving stages find that out at run time)",
    "gather": "a serving stage loads K and V row by row with cp.async, and not with TMA",
    "batch_invariant": "a row's keys are split, and merged, in the same way in any batch",
    "v_by_key": "V is contiguous along the sequence",
    "latent": "V is K's first columns, and so is not loaded",
    "key_indices": "each query lists its keys",
    "scatter": "dK and dV are summed in fp32 in global memory",
}
"""What a kernel can be compiled for. One that is named after an option holds if that is in use."""

_IN_FILES = {"varlen": "ragged", "check_seqlens": "clear_unused_rows"}  # format 1's spellings
_IN_CODE = {stored: name for name, stored in _IN_FILES.items()}


@dataclass(frozen=True)
class Spec:
    """Names one compiled kernel. Lengths, strides, head counts and masks are not part of it."""

    kernel: str
    """A stage, or one of the small kernels that stages share."""
    arch: str
    dtype: str
    head_dim: int
    head_dim_v: int
    traits: tuple[str, ...] = ()
    """Names from `TRAITS`, in that order."""
    mods: str = field(default="", repr=False)  # the DSL names a kernel after its arguments' reprs
    """The text of a `mods.program`, if there is one."""
    tuning: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """Fields of the kernel's `Config` to override, for an experiment with `run --set`."""

    def __str__(self) -> str:
        dims = f"d{self.head_dim}" + (f"v{self.head_dim_v}" * (self.head_dim_v != self.head_dim))
        mods = ["mods_" + hashlib.sha256(self.mods.encode()).hexdigest()[:16]] * bool(self.mods)
        tuning = (f"{name}={value}" for name, value in self.tuning)
        return "-".join([self.kernel, self.arch, self.dtype, dims, *self.traits, *mods, *tuning])

    def fields(self) -> dict[str, Any]:
        """The spec as files hold it."""
        stored = asdict(self._respelled(_IN_FILES))
        return {n: value for n, value in stored.items() if value or n not in ("mods", "tuning")}

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "Spec":
        spec = Spec(**fields)._respelled(_IN_CODE)
        tuning = tuple((name, value) for name, value in spec.tuning)
        return replace(spec, traits=ordered(spec.traits), tuning=tuning)

    def _respelled(self, words: dict[str, str]) -> "Spec":
        kernel, *traits = (words.get(word, word) for word in (self.kernel, *self.traits))
        return replace(self, kernel=kernel, traits=tuple(traits))

    @property
    def program(self) -> Program:
        return parse(self.mods)

    @property
    def runs_mods(self) -> bool:
        """Whether the kernel runs any of its program on each score. A bias in tiles needs none."""
        return bool(
            self.program.results.keys() - ({"score"} if "bias_tiles" in self.traits else set())
        )

    @property
    def tiled_extra(self) -> str | None:
        """Which of the `extras` is the bias that TMA loads, if any is."""
        read = self.program.bias if "bias_tiles" in self.traits else None
        return None if read is None else f"table {self.program.table_of(read)}"

    @property
    def writes_dq(self) -> bool:
        """Whether this backward writes dQ itself. Else it leaves a sum for `convert_dq`."""
        return "in_order" in self.traits or "accumulate" not in self.traits

    @property
    def extras(self) -> dict[str, Table]:
        """What only some kernels take, in the order in which it is passed. Rank 0 is a number."""
        extras: dict[str, Table] = {}
        if self.dtype == E4M3:
            extras |= dict.fromkeys(DESCALES, Table("float32", 2))
        if "paged" in self.traits:
            extras["page_table"] = Table("int32", 2)
        if "dropout" in self.traits:
            extras |= DROPOUT
        if "return_max_logit" in self.traits:
            extras["row_max"] = Table("float32", 3)
        if "key_indices" in self.traits:
            extras["key_indices"] = Table("int32", 4)
        if "scatter" in self.traits:
            kinds = self.dtype, "float32", "float32"
            extras |= {name: Table(kind, 4) for name, kind in zip(SCATTER, kinds, strict=True)}
        return extras | self.captured

    @property
    def captured(self) -> dict[str, Table]:
        """The extras that come with the mods: the tensors that they read, and a block mask's."""
        captured = {f"table {i}": table for i, table in enumerate(self.program.tables)}
        return captured | (BLOCK_MASK if self.program.blocks else {})


def ordered(names: Collection[str]) -> tuple[str, ...]:
    if unknown := set(names) - TRAITS.keys():
        raise ValueError(f"unknown traits {sorted(unknown)}")
    return tuple(trait for trait in TRAITS if trait in names)


def held(**traits: bool) -> tuple[str, ...]:
    """The names of those traits that are true, in the order of `TRAITS`."""
    return ordered([name for name, holds in traits.items() if holds])


DESCALES = ("q_descale", "k_descale", "v_descale")

DROPOUT = {
    "seed": Table("int64", 1),
    "least_kept": Table("int32", 0),
    "kept_scale": Table("float32", 0),
}
"""Dropout's extras. `features.dropout` says what each one is."""

SCATTER = ("weights", "dK_sum", "dV_sum")
"""The scratch of a backward with `key_indices`. `features.key_lists` says what each one is."""

Address = NewType("Address", int)
"""The address of a contiguous tensor on the GPU, or 0 for none. Other numbers have 32 bits."""
NULL = Address(0)


class Scalars(NamedTuple):
    """The numbers that go with every launch. One that is named after an option gets its value."""

    scale: float
    softcap: float
    left: int
    right: int
    bottom_right: int
    batch: int
    sm_count: int = 0
    counter: Address = NULL
    error_log: Address = NULL
    sink: Address = NULL
    cu_seqlens_q: Address = NULL
    cu_seqlens_k: Address = NULL
    seqused_q: Address = NULL
    seqused_k: Address = NULL


class WithExtras(NamedTuple):
    """Takes the place of `Scalars` if the kernel has `Spec.extras`."""

    scalars: Scalars
    extras: tuple


class CacheScalars(NamedTuple):
    """What a serving stage takes besides: how its cache is stored, its grid, and its scratch.

    `features.serving` says what each one is.
    """

    pages: int
    """How many pages the page table lists for each sequence."""
    page_size: int
    capacity: int
    """The most keys that a sequence can have, or that all have together if they are packed."""
    ctas: int
    gang: int
    least_share: int
    may_queue: int
    longest_line: int
    kept_rows: int
    slot_rows: int
    page_table: Address = NULL
    k_descale: Address = NULL
    v_descale: Address = NULL
    cuts: Address = NULL
    partials: Address = NULL


CUT_WORDS = 16
"""The room for each CTA's `split_kv.Cut`."""
PARTIAL_STATE = 8
"""The floats that follow O in a row of partial results: a maximum and a sum for each of a quad."""
TOO_LONG = 2**28
"""A batch with this many units of keys is not split, since the scheduler counts in int32."""
INVARIANT_KEYS = 1024
"""With `batch_invariant`, each run of this many keys gets a softmax of its own."""


class BackwardScalars(NamedTuple):
    """What a backward takes besides: how its key tiles are split, and the scratch for that.

    `features.split_q` and `features.ordered_dq` say what each one is.
    """

    splits: int = 1
    least_steps: int = 1
    key_blocks: int = 0
    """How many blocks of 16 keys each head has in the scratch tensors."""
    dK_sum: Address = NULL
    dV_sum: Address = NULL
    tickets: Address = NULL
    key_semaphores: Address = NULL
    query_semaphores: Address = NULL
    section_lines: int = 1


class GradientScalars(NamedTuple):
    """What `table_gradient` takes besides: where its sum goes, and how many CTAs share a loop."""

    gradient: Address
    groups: int
    members: int
    """Of each group. `features.table_gradient` says what those are."""
    query_parts: int
    key_parts: int
    member_parts: int


class SideScalars(NamedTuple):
    """What `check_seqlens` takes for the queries, and again for the keys."""

    extent: int
    offsets: Address
    used: Address
    checked_offsets: Address
    checked_used: Address


STRIDED_DTYPES = ("float16", "bfloat16", "float32", E4M3)


class StridedTensor(NamedTuple):
    """A tensor of any strides and any of `STRIDED_DTYPES`, as numbers of 64 bits."""

    address: int
    dtype: int
    """Its place in `STRIDED_DTYPES`."""
    entry_stride: int
    row_stride: int
    head_stride: int
    column_stride: int


class AppendTensors(NamedTuple):
    """The tensors that `append_kv` takes, each with the fields of a `StridedTensor`."""

    q: tuple
    rotated_q: tuple
    k: tuple
    k_cache: tuple
    k_descale: tuple
    v: tuple
    v_cache: tuple
    v_descale: tuple
    rotary_cos: tuple
    rotary_sin: tuple


class AppendScalars(NamedTuple):
    """The numbers that `append_kv` takes. Its `Problem` says what each one is."""

    batch: int
    heads_q: int
    heads_kv: int
    dim: int
    dim_v: int
    queries: int
    cu_seqlens_q: Address
    tokens: int
    cu_seqlens_k_new: Address
    seqused_k_new: Address
    """It holds for the queries too."""
    positions: int
    pairs: int
    interleaved: int
    rotary_seqlens: Address
    query_step: int
    cache_seqlens: Address
    cache_batch_idx: Address
    cache_rows: int
    page_table: Address
    pages: int
    page_size: int
    cache_pages: int
    checked_rows: Address
    error_log: Address


REPORTED_TABLES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q",
    "seqused_k",
    "page_table",
    "cache_seqlens",
    "cache_batch_idx",
    "cu_seqlens_k_new",
    "block_mask",
    "score_mod",
    "mask_mod",
    "seqused_k_new",
    "rotary_cos",
    "key_indices",
)
"""The tables in which a kernel can find a bad entry.

The error log has a slot of 64 bits for each, in this order. A slot holds 0, or the entry in its low
half and one more than its place in the high half.
"""

NAN_ROW_OFFSET, NAN_ROW_BYTES = 512, 1152
"""This far after the error log's start lies a row of NaN, in every float format."""

REJECTED = -0x7BAD_7BAD
"""In place of a sequence's length: an earlier kernel found a bad entry for it, and has said so."""
