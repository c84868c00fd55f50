"""A hint that keeps a kernel with mods within its registers."""

from cutlass import Int32, cute

from flash_ladder.common.config import Config


def afresh(cfg: Config, index: Int32) -> Int32:
    """The same index, which all lanes share, but behind a shuffle.

    The compiler keeps whatever it would have to compute twice, such as the address of each row of
    a bias, or dropout's random numbers. With mods there is no room for those, and they spill. It
    cannot see through a shuffle, so it computes them again.
    """
    return cute.arch.make_warp_uniform(index) if cfg.spec.runs_mods else index
