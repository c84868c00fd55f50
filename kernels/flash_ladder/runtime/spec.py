"""A spec names one compiled kernel. Lengths, strides, head counts and masks are not part of it."""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from flash_ladder.runtime import program
from flash_ladder.runtime.program import Program, Table

TRAITS = {
    "any_scale": "the scale may be zero or negative",
    "softcap": "scores go through tanh",
    "sink": "a logit for each head joins the softmax",
    "ragged": "sequences are packed, or partly used",
    "accumulate": "dQ is summed in fp32 in global memory",
    "in_fours": "that sum keeps each lane's four registers together",
    "e4m3": "K and V are e4m3, beside a 16-bit Q",
    "quantize_q": "Q is quantized for the block-scaled MMA",
    "paged": "K and V lie in pages (the serving stages find that out at run time)",
    "v_by_key": "V is contiguous along the sequence",
}

E4M3 = "float8_e4m3fn"


@dataclass(frozen=True)
class Spec:
    kernel: str
    """A stage, or one of the helpers that stages share."""
    arch: str
    dtype: str
    head_dim: int
    head_dim_v: int
    traits: tuple[str, ...] = ()
    """Names from `TRAITS`, in that order."""
    mods: str = field(default="", repr=False)  # the DSL names a kernel after its arguments' reprs
    """The text of a `program`, if there is one."""

    def __str__(self) -> str:
        dims = f"d{self.head_dim}" + (f"v{self.head_dim_v}" * (self.head_dim_v != self.head_dim))
        mods = ["mods_" + hashlib.sha256(self.mods.encode()).hexdigest()[:16]] * bool(self.mods)
        return "-".join([self.kernel, self.arch, self.dtype, dims, *self.traits, *mods])

    def fields(self) -> dict[str, Any]:
        """For JSON."""
        return {name: value for name, value in asdict(self).items() if name != "mods" or value}

    @property
    def program(self) -> Program:
        return program.parse(self.mods)

    @property
    def extras(self) -> list[Table]:
        """The tensors that only some kernels take, in the order in which they are passed."""
        e4m3 = [*[Table("float32", 2)] * 3, Table("uint8", 3)] * (self.dtype == E4M3)
        page_table = [Table("int32", 2)] * ("paged" in self.traits)
        block_mask = [*[Table("int32", 3), Table("int32", 4)] * 4, Table("int32", 3)]
        return e4m3 + page_table + self.program.tables + block_mask * bool(self.program.blocks)


def ordered(names: Collection[str]) -> tuple[str, ...]:
    if unknown := set(names) - TRAITS.keys():
        raise ValueError(f"unknown traits {sorted(unknown)}")
    return tuple(trait for trait in TRAITS if trait in names)


def held(**traits: bool) -> tuple[str, ...]:
    return ordered([name for name, holds in traits.items() if holds])
