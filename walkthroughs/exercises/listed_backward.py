"""A broken kernel: the backward of top-k sparse attention."""

import torch
from torch import Tensor

from course.grading import Attempt, diagnosis
from flash_oracle import attention, compare
from flash_oracle.conformance import Case

HINT = """Which row of K does torch give you for the index -1? And `dK[keys] += rows` reads, adds
and then writes, as a kernel with no atomics would. What if two of the keys are the same? Look up
`index_add_`."""
RESULTS = ("dQ", "dK", "dV")


def listed_backward(
    Q: Tensor, K: Tensor, V: Tensor, lists: Tensor, O: Tensor, LSE: Tensor, dO: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    scale = Q.shape[-1] ** -0.5
    dQ, dK, dV = torch.zeros_like(Q), torch.zeros_like(K), torch.zeros_like(V)
    for t, listed in enumerate(lists):
        keys = listed[listed >= 0]
        P = torch.exp(Q[t] @ K[keys].T * scale - LSE[t, :, None])
        dS = P * (dO[t] @ V[keys].T - (O[t] * dO[t]).sum(-1, keepdim=True))
        dQ[t] = dS @ K[keys] * scale
        dK.index_add_(0, keys, dS.T @ Q[t] * scale)
        dV.index_add_(0, keys, P.T @ dO[t])
    return dQ, dK, dV


def check(attempt: Attempt) -> str | None:
    for case in _CASES:
        call = case.build()
        assert call.dout is not None
        qkv, lists = (call.q, call.k, call.v), call.options["key_indices"][0, :, 0].long()
        out, lse = attention(*qkv, **call.options)
        Q, O, dO = (each[0].float() for each in (call.q, out, call.dout))
        K, V = (each[0, :, 0].float() for each in (call.k, call.v))
        dQ, dK, dV = attempt(Q, K, V, lists, O, lse[0].T.float(), dO)
        grads = dQ[None], dK[None, :, None], dV[None, :, None]
        if not (report := compare((out, lse), *qkv, dout=call.dout, grads=grads, **call.options)):
            return diagnosis(case, report)
    return None


_CASES = tuple(
    Case(len_q=6, len_k=300, heads=4, group=4, key_indices=lists, loss="out")
    for lists in ("top_37", "holes", "repeats")
)
