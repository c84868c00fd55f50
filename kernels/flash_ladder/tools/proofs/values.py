"""What can be proved of a stage's values, for the options of one call.

A proof is about a small problem. It stands for a larger one only if it has the same options, so
each option that it lacks is named, and then the kernel's values do not count as proved.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from flash_ladder import ladder
from flash_ladder.tools.proofs import claims, sm100_claims
from flash_ladder.tools.proofs.claim import Claim
from flash_ladder.tools.workload import Workload

_MASK = {"causal", "window"}


class ValueProofs(NamedTuple):
    claims: list[Claim]
    """If there are any, they cover every result of the kernel between them."""
    left_out: list[str]
    """The call's options that the claims do not have."""
    slow: bool = False
    """Whether they take minutes."""


def of(stage: ladder.Stage, call: Workload) -> ValueProofs:
    if not stage.hardware.uses_tma and not stage.is_backward:
        taken = {*_MASK, "scale"} if call.options.get("scale", 0) > 0 else _MASK
        options = {name: value for name, value in call.options.items() if name in taken}
        found = claims.sm80_forward_values(stage, call.dtype, **options)
        left_out = list(_left_out(call, {*options, "align"}))
        if _MASK & options.keys() and call.seqlen_q != call.seqlen_k and not call.mask.bottom_right:
            left_out.append("this alignment")
        return ValueProofs(found, left_out)
    found = [c for c in sm100_claims.VALUES if c.stage == stage.name and not c.caught_as]
    left_out = [*_left_out(call, {"align"}), *["fp16"] * (call.dtype == torch.float16)]
    return ValueProofs(found, left_out, slow=True)


def _left_out(call: Workload, covered: set[str]) -> Iterator[str]:
    yield from (name for name in call.options if name not in covered)
    if call.heads != call.heads_kv:
        yield "grouped heads"
    if call.head_dim not in (64, 128) or call.dim_v != call.head_dim:
        yield "these head dims"
    if call.page_size:
        yield "pages"
