"""A broken kernel: a CTA pair's dQ, from the halves that each CTA holds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from course import attempts, pairs
from course.grading import Attempt, ask_oracle_backward
from flash_oracle.conformance import Case

HINT = """Each turn of the loop sums over one CTA's keys. Whose dS goes with those keys, in both
halves of A? Then look at the picture of TMEM: which lane holds the right half of query 0?"""


def pair_dQ(dS: Sequence[Tensor], K: Tensor, pair_mma: Callable[..., list[Tensor]]) -> Tensor:
    tmem = torch.zeros(2, 128, K.shape[1] // 2)
    for cta, keys in enumerate(K.chunk(2)):
        A = [dS[cta].T.chunk(2)[rank] for rank in range(2)]  # one mend: this is the swap
        tmem += torch.stack(pair_mma(A, keys.T.chunk(2)))
    return torch.cat([torch.cat([lanes[:64], lanes[64:]], dim=1) for lanes in tmem])  # the other


def check(attempt: Attempt) -> str | None:
    issued = 0

    def pair_mma(A: list[Tensor], B: list[Tensor]) -> list[Tensor]:
        nonlocal issued
        issued += 1
        return pairs.mma(A, B)

    def backward(*heads: Tensor) -> list[Tensor]:
        Q, K, V, O, LSE, dO = (tensor[0] for tensor in heads)
        scale = Q.shape[1] ** -0.5
        P = torch.exp(K @ Q.T * scale - LSE)
        dS = P * (V @ dO.T - (O * dO).sum(-1))
        dQ = attempts.like(Q, attempt(dS.chunk(2), K, pair_mma), "dQ")
        return [dQ[None] * scale, (dS @ Q)[None] * scale, (P @ dO)[None]]

    wrong = ask_oracle_backward(backward, Case(len_q=128, len_k=256, heads=1, dim=128, loss="out"))
    if wrong is None and not issued:
        return "the values are right, but the GEMM must go through `pair_mma`"
    return wrong
