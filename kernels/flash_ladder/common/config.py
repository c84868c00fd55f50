"""The numbers that a kernel is compiled for. Everything else is a run-time argument."""

from dataclasses import dataclass, field, replace

import cutlass

from flash_ladder.abi import E4M3, Spec
from flash_ladder.hardware.fragments import WARP_ROWS

_DTYPES = {"float16": cutlass.Float16, "bfloat16": cutlass.BFloat16, E4M3: cutlass.Float8E4M3FN}


@dataclass(frozen=True)
class Config:
    """A kernel's tile shapes and tuning.

    A CTA keeps one tile *resident* and *streams* others past it. The forward keeps queries and
    streams keys. The backward keeps keys and streams queries.
    """

    spec: Spec
    """What the caller asked for. The other fields are our choices."""
    tile_q: int
    tile_k: int
    slots: int = 2
    """How many tiles of each streamed tensor shared memory holds."""
    resident_slots: int = 1
    """With two, the next resident tile loads while this one is in use."""
    resident_in_registers: bool = False
    """Read the resident tile from shared memory once, rather than in every GEMM."""
    warp_rows: int = WARP_ROWS
    """Rows of the resident tile that each warp takes."""
    ctas_per_sm: int = 1
    """For a persistent kernel. With more than one, another CTA works while this one waits."""
    pad_to: int = 64
    """Tiles are as wide as the head dim, rounded up to this. The extra columns hold zeros."""
    rescale_threshold: float = 0.0
    """By how many powers of two a score may pass its row's maximum before softmax rescales."""
    lift: float = 0.0
    """P is multiplied by two to this power, to use more of a narrow format's range."""
    resident_columns: int = field(default=0, repr=False)  # reprs name the kernel
    """For wide heads: up to how many columns of the resident tile stay in registers."""

    def __post_init__(self) -> None:
        assert self.tile_q % 16 == self.tile_k % 16 == 0, "an MMA contracts over 16 at a time"
        assert self.warp_rows % WARP_ROWS == 0, "an MMA gives each warp 16 rows"
        assert 0 <= self.lift + self.rescale_threshold < 16, (
            "P reaches two to this power, and must fit in fp16"
        )

    @property
    def dtype(self) -> type[cutlass.Numeric]:
        return _DTYPES[self.spec.dtype]

    @property
    def width(self) -> int:
        """The columns of a tile of Q or K: the head dim, padded."""
        return -(-self.spec.head_dim // self.pad_to) * self.pad_to

    @property
    def width_v(self) -> int:
        """The columns of a tile of V or O: V's head dim, padded."""
        return -(-self.spec.head_dim_v // self.pad_to) * self.pad_to

    def lazy(self) -> "Config":
        """The same with conditional rescaling, unless the caller wants each row's true maximum."""
        return self if self.has("return_max_logit") else replace(self, rescale_threshold=8)

    def has(self, trait: str) -> bool:
        """Whether the kernel is compiled for that trait, which is a name from `abi.TRAITS`."""
        return trait in self.spec.traits
