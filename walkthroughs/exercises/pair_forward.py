"""A broken kernel: one step of a CTA pair's forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from course import attempts, pairs
from course.grading import Attempt, ask_oracle
from flash_oracle.conformance import Case

HINT = """The MMA computes `A @ B.T`, and each CTA brings half of B's rows. What is B, if the
result is to be `P @ V`? Then the mask: which query is the follower's first row?"""


def pair_forward(
    Q: Tensor, K: Tensor, V: Tensor, pair_mma: Callable[..., list[Tensor]]
) -> tuple[Tensor, Tensor]:
    P, LSE = [], []
    for rank, S in enumerate(pair_mma(Q.chunk(2), K.chunk(2))):
        queries, keys = 128 * rank + torch.arange(128), torch.arange(128)  # one mend
        S = S.masked_fill(keys > queries[:, None], -torch.inf) * Q.shape[1] ** -0.5
        P.append(S.softmax(-1))
        LSE.append(S.logsumexp(-1))
    O = pair_mma(P, V.T.chunk(2))  # the other
    return torch.cat(O), torch.cat(LSE)


def check(attempt: Attempt) -> str | None:
    issued = 0

    def pair_mma(A: list[Tensor], B: list[Tensor]) -> list[Tensor]:
        nonlocal issued
        issued += 1
        return pairs.mma(A, B)

    def attend(Q: Tensor, K: Tensor, V: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        right = pair_forward(Q, K, V, pairs.mma)
        return attempts.held_to(lambda *_: right, attempt, ("O", "LSE"))(Q, K, V, pair_mma)

    case = Case(len_q=256, len_k=128, heads=1, dim=128, causal=True, align="top_left")
    wrong = ask_oracle(attend, case)
    if wrong is None and issued < 2:
        return "the values are right, but both GEMMs must go through `pair_mma`"
    return wrong
