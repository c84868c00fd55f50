"""Which kernels are short of registers, and a hint that keeps those with mods within them."""

from cutlass import Int32, cute

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config


def is_crowded(spec: Spec) -> bool:
    """Whether each score needs registers beyond softmax's own."""
    return spec.runs_mods or "dropout" in spec.traits


def afresh(cfg: Config, index: Int32) -> Int32:
    """The same index, which all lanes share, but behind a shuffle.

    The compiler keeps whatever it would have to compute twice, such as the address of each row of
    a bias, or dropout's random numbers. With mods there is no room for those, and they spill. It
    cannot see through a shuffle, so it computes them again.
    """
    return cute.arch.make_warp_uniform(index) if cfg.spec.runs_mods else index
