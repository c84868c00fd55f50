"""Which kernels are short of registers."""

from flash_ladder.abi import Spec


def is_crowded(spec: Spec) -> bool:
    """Whether each score needs registers beyond softmax's own."""
    return spec.runs_mods or "dropout" in spec.traits
