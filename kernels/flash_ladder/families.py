"""The families of stages, one to a folder, and the cards that run each."""

from dataclasses import dataclass, replace

from flash_ladder.cards import Capability


@dataclass(frozen=True)
class Family:
    """The stages of one folder, and the cards that run them."""

    arch: str
    """The architecture that its stages were written for."""
    oldest: Capability
    newest: Capability
    cards: str
    has_run: bool = True
    """Whether its stages have passed the parity suite on any card that has their instructions."""
    stand_in_on: Capability | None = None
    """A card that lacks their instructions, but runs them slowly on request."""
    uses_tma: bool = True
    uses_wgmma: bool = False
    uses_tmem: bool = False


FAMILIES = {
    "sm80": Family(
        "sm_80", (8, 0), (12, 1), "an Ampere GPU or newer (sm_80 to sm_121)", uses_tma=False
    ),
    "sm90": Family("sm_90a", (9, 0), (9, 0), "a Hopper GPU (sm_90: H100, H200)", uses_wgmma=True),
    "sm100": Family(
        "sm_100a",
        (10, 0),
        (10, 3),
        "a data-centre Blackwell GPU (sm_100 or sm_103: B200, B300)",
        has_run=False,
        stand_in_on=(9, 0),
        uses_tmem=True,
    ),
    "sm120": Family("sm_120a", (8, 0), (12, 1), "an Ampere GPU or newer (sm_80 to sm_121)"),
}
READS_E4M3 = replace(
    FAMILIES["sm120"], oldest=(8, 9), cards="an Ada GPU or newer (sm_89 to sm_121)"
)
BLOCK_SCALED = replace(
    FAMILIES["sm120"],
    oldest=(12, 0),
    cards="an RTX Blackwell GPU or a DGX Spark (sm_120 or sm_121)",
    has_run=False,
    stand_in_on=(9, 0),
)
