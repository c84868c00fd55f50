"""A small server for a GPT-2 model: continuous batching over one paged KV cache."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

import flash_ladder
import flash_oracle


@dataclass(eq=False)
class Request:
    prompt: list[int]
    longest_reply: int
    arrives: int = 0
    """The step at which the server first sees it."""
    reply: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    """How many of its tokens have their keys and values in the cache."""

    def __post_init__(self) -> None:
        if not self.prompt or self.longest_reply < 1:
            raise ValueError("a request needs a prompt, and room for a reply of at least one token")

    @property
    def uncached(self) -> list[int]:
        """The rest of its prompt, or later the last token of its reply."""
        return (self.prompt + self.reply)[self.cached :]


Chunks = dict[Request, list[int]]
"""The tokens that each request puts into one step."""


class Cache:
    """The pages of every layer. They start as NaN, so that reading an unused key would show."""

    def __init__(self, model: Any, pages: int, page_size: int) -> None:
        layers, heads, width = model.config.n_layer, model.config.n_head, model.config.n_embd
        shape = layers, 2, pages, page_size, heads, width // heads
        self.kv = torch.full(shape, torch.nan, dtype=torch.float16, device=model.device)
        self.pages, self.page_size, self.free = pages, page_size, list(range(pages))

    def reserve(self, request: Request) -> bool:
        """Give the request all the pages that it may need, if that many are free."""
        needed = -(-(len(request.prompt) + request.longest_reply) // self.page_size)
        if needed > self.pages:
            raise ValueError(f"a request needs {needed} pages, and the cache has {self.pages}")
        if needed <= len(self.free):
            request.pages = [self.free.pop() for _ in range(needed)]
        return bool(request.pages)


@dataclass(frozen=True)
class Step:
    """What every layer needs to know about one step's batch."""

    kv: Tensor
    page_table: Tensor
    cached: Tensor
    offsets: Tensor
    """Where each request's chunk starts among the step's tokens, and where the last one ends."""

    @staticmethod
    def of(cache: Cache, chunks: Chunks) -> "Step":
        width = max(len(request.pages) for request in chunks)
        tables = (
            [request.pages + [0] * (width - len(request.pages)) for request in chunks],
            [request.cached for request in chunks],
            [0, *itertools.accumulate(map(len, chunks.values()))],
        )
        return Step(cache.kv, *(cache.kv.new_tensor(t, dtype=torch.int32) for t in tables))


def serve(model: Any, requests: Iterable[Request], cache: Cache, budget: int) -> list[Chunks]:
    """Write every request's reply, in steps of at most `budget` tokens. Return those steps."""
    if budget < 1:
        raise ValueError(f"a step needs a budget of at least one token, not {budget}")
    waiting = deque(sorted(requests, key=lambda request: request.arrives))
    running: list[Request] = []
    steps: list[Chunks] = []
    while waiting or running:
        while waiting and waiting[0].arrives <= len(steps) and cache.reserve(waiting[0]):
            running.append(waiting.popleft())

        chunks, room = {}, budget
        for request in running:  # the oldest first, so no prompt holds up a reply that has begun
            if chunk := request.uncached[:room]:
                chunks[request], room = chunk, room - len(chunk)
        steps.append(chunks)

        for request, token in next_tokens(model, cache, chunks).items():
            request.cached += len(chunks[request])
            if request.uncached:  # some of its prompt is still to come
                continue
            request.reply.append(token)
            if len(request.reply) == request.longest_reply or token == model.config.eos_token_id:
                running.remove(request)
                cache.free += request.pages
    return steps


@torch.no_grad()
def next_tokens(model: Any, cache: Cache, chunks: Chunks) -> dict[Request, int]:
    """Run the model once on all the chunks, end to end, and pick the likeliest token after each."""
    if not chunks:
        return {}
    step = Step.of(cache, chunks)
    tokens = [token for chunk in chunks.values() for token in chunk]
    positions = [request.cached + i for request in chunks for i in range(len(chunks[request]))]
    with attention_replaced(model):
        logits = model(
            torch.tensor([tokens], device=model.device),
            position_ids=torch.tensor([positions], device=model.device),
            logits_to_keep=step.offsets[1:] - 1,
            use_cache=False,
            step=step,  # transformers hands this on to `attend`
        ).logits
    return dict(zip(chunks, logits[0].argmax(-1).tolist(), strict=True))


def attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, step: Step, **options: Any
) -> tuple[Tensor, None]:
    """One layer's attention. transformers gives it tensors of `(1, heads, tokens, dim)`."""
    q, k, v = (x[0].transpose(0, 1).half() for x in (query, key, value))
    k_cache, v_cache = step.kv[layer.layer_idx]
    append: Any = flash_ladder.append_kv if q.is_cuda else append_in_torch
    attention: Any = flash_ladder.attention if q.is_cuda else flash_oracle.attention

    table, offsets = step.page_table, step.offsets
    _, lengths = append(
        k_cache, v_cache, k, v, step.cached, page_table=table, cu_seqlens_k_new=offsets
    )
    where = {"page_table": table, "cu_seqlens_q": offsets, "seqused_k": lengths}
    out, _ = attention(q, k_cache, v_cache, causal=True, scale=options["scaling"], **where)
    return out[None].to(query.dtype), None


def append_in_torch(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cached: Tensor,
    page_table: Tensor,
    cu_seqlens_k_new: Tensor,
) -> tuple[None, Tensor]:
    """What `flash_ladder.append_kv` does with these arguments."""
    counts, page_size = cu_seqlens_k_new.diff(), k_cache.shape[1]
    sequence = torch.repeat_interleave(counts)
    position = cached[sequence] + torch.arange(len(k)) - cu_seqlens_k_new[sequence]
    place = page_table[sequence, position // page_size], position % page_size
    k_cache[place], v_cache[place] = k, v
    return None, cached + counts


@contextmanager
def attention_replaced(model: Any) -> Iterator[None]:
    """Within this, each of the model's attention layers calls `attend`."""
    transformers.AttentionInterface.register("course_batching", attend)
    before = model.config._attn_implementation
    model.set_attn_implementation("course_batching")
    try:
        yield
    finally:
        model.set_attn_implementation(before)
