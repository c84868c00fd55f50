"""A broken kernel: dQ is put off by a step."""

from collections.abc import Callable

import torch
from torch import Tensor

from course.grading import Attempt, ask_oracle_backward
from flash_oracle.conformance import Case

HINT = """Count the calls of `add_dQ`. When the loop ends, one step's dQ is still to do.
In `sm90_bwd` that is `last_dQ`."""


def delayed_dQ(
    steps: int, dS_of: Callable[[int], Tensor], add_dQ: Callable[[Tensor, int], None]
) -> None:
    earlier_dS = dS_of(0)
    for step in range(1, steps):
        dS = dS_of(step)
        add_dQ(earlier_dS, step - 1)
        earlier_dS = dS
    add_dQ(earlier_dS, steps - 1)  # the mend


def check(attempt: Attempt) -> str | None:
    issued: list[str] = []

    def backward(*heads: Tensor) -> list[Tensor]:
        Q, K, V, O, LSE, dO = (tensor[0] for tensor in heads)
        dQ, dK, dV = map(torch.zeros_like, (Q, K, V))
        tiles, scale = torch.arange(len(Q)).split(32), Q.shape[1] ** -0.5

        def dS_of(step: int) -> Tensor:
            issued.append(f"dS {step}")
            rows = tiles[step]
            P = torch.exp(Q[rows] @ K.T * scale - LSE[rows, None])
            dS = P * (dO[rows] @ V.T - (O * dO)[rows].sum(-1, keepdim=True))
            dV.add_(P.T @ dO[rows])
            dK.add_(dS.T @ Q[rows] * scale)
            return dS

        def add_dQ(dS: Tensor, step: int) -> None:
            issued.append(f"dQ {step}")
            dQ[tiles[step]] += dS @ K * scale

        attempt(len(tiles), dS_of, add_dQ)
        return [dQ[None], dK[None], dV[None]]

    cases = (Case(len_q=rows, len_k=64, loss="out") for rows in (128, 32))
    wrong = ask_oracle_backward(backward, *cases)
    if wrong is None and issued.index("dQ 0") < issued.index("dS 1"):
        return "the values are right, but dQ is no longer a step late"
    return wrong
