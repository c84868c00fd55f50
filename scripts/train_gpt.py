"""Train one small GPT twice from the same start, with our kernels and with SDPA, and compare.

It reads bytes. The default text is the Python language reference, which ships with Python.
"""

import argparse
import pydoc_data.topics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import flash_ladder
from flash_ladder import ladder
from flash_ladder.tools import machine, results

LAYERS, HEADS, HEADS_KV, HEAD_DIM, CONTEXT, BATCH = 4, 4, 2, 64, 512, 16
WIDTH = HEADS * HEAD_DIM
STRETCH = 25  # steps that are averaged into one point of the curve
MOST_GAP = 0.02  # between the curves, relative to the loss

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return flash_ladder.attention(q, k, v, causal=True)[0]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def without_dq_and_dk(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A broken backward, to show that the comparison can tell."""
    return sdpa(q.detach(), k.detach(), v)


class Block(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * HEADS_KV) * HEAD_DIM)
        )
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, HEADS_KV, HEADS_KV], -2)
        x = x + self.project(self.attend(rotary(q), rotary(k), v).flatten(-2))
        return x + self.mlp(x)


def rotary(x: Tensor) -> Tensor:
    rates = 1e4 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def train(attend: Attend, text: Tensor, steps: int) -> list[float]:
    """The mean loss over each stretch of steps."""
    torch.manual_seed(0)
    blocks = [Block(attend) for _ in range(LAYERS)]
    model = nn.Sequential(
        nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses = []
    for starts in torch.randint(len(text) - CONTEXT, (steps, BATCH, 1)).cuda():
        batch = text[starts + torch.arange(CONTEXT + 1, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [round(part.mean().item(), 4) for part in torch.stack(losses).split(STRETCH)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write DIR/training.json")
    args = parser.parse_args()
    machine.stages([])
    raw = (
        args.text.read_bytes() if args.text else "".join(pydoc_data.topics.topics.values()).encode()
    )
    if len(raw) <= CONTEXT or args.steps < 1:
        parser.error(f"it takes over {CONTEXT} bytes of text, and at least one step")
    text = torch.tensor(list(raw), device="cuda")

    curves = {
        attend.__name__: train(attend, text, args.steps)
        for attend in (sdpa, ours, without_dq_and_dk)
    }
    gaps = {
        name: max(abs(a / b - 1) for a, b in zip(curve, curves["sdpa"], strict=True))
        for name, curve in curves.items()
    }
    for name, curve in curves.items():
        print(f"{name:18}", *(f"{loss:.3f}" for loss in curve), f" largest gap {gaps[name]:.2%}")
    if args.record:
        example = torch.empty(1, 1, 1, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
        stage = ladder.find(str(flash_ladder.explain(example, example, example).backward))
        record = {"steps": args.steps, "losses": curves, "gaps": gaps}
        results.write(args.record / "training.json", results.stamped({stage: record}))
    return 0 if gaps["ours"] < MOST_GAP else 1


if __name__ == "__main__":
    sys.exit(main())
