"""Chapter 15's server gives each request the tokens that transformers gives it alone."""

import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

# The `course` package needs Jupyter, which a GPU host may lack.
BATCHING = runpy.run_path(str(Path(__file__).parents[2] / "walkthroughs/course/batching.py"))
Cache, Request, serve = (BATCHING[name] for name in ("Cache", "Request", "serve"))

END = 23


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The server calls the oracle on one, and the kernels on the other."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def model():
    """Its weights are large, so that each token depends on those before it."""
    sizes = {"vocab_size": 32, "n_positions": 512, "n_embd": 128, "n_head": 2, "n_layer": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=END, eos_token_id=END)
    made = transformers.GPT2LMHeadModel(config).eval()
    torch.manual_seed(0)
    for _, weights in sorted(made.named_parameters()):
        if weights.dim() == 2:
            torch.nn.init.normal_(weights, std=0.15)
    return made


def generated(model, request):
    prompt = torch.tensor([request.prompt])
    found = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=request.longest_reply,
        pad_token_id=END,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(found.logits).topk(2).values.T
    assert (best - second).min() > 0.03, "a near tie, which an fp16 cache could fairly turn"
    return found.sequences[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("page_size", [16, 5])
def test_each_reply_is_that_of_generate(device, model, page_size):
    sizes = (3, 12, 0), (300, 6, 1), (1, 8, 1), (40, 8, 2), (70, 4, 40)
    requests = [Request(torch.randint(32, (n,)).tolist(), *rest) for n, *rest in sizes]
    expected = [generated(model, request) for request in requests]

    cache = Cache(model.to(device), 370 // page_size, page_size)
    steps = serve(model, requests, cache, budget=100)

    assert [request.reply for request in requests] == expected
    assert sorted(cache.free) == list(range(cache.pages))
    assert {requests[0]: 1, requests[1]: 99} in [{r: len(s[r]) for r in s} for s in steps]
    assert set(requests[3].pages) & set(requests[1].pages + requests[2].pages)  # it had to wait
    assert any(len(request.reply) < request.longest_reply for request in requests)


@pytest.mark.parametrize(
    ("prompt", "budget", "words"),
    [([], 8, "needs a prompt"), ([1] * 32, 8, "needs 3 pages"), ([1], 0, "at least one token")],
)
def test_what_could_never_finish_is_refused(model, prompt, budget, words):
    with pytest.raises(ValueError, match=words):
        serve(model, [Request(prompt, 1)], Cache(model, 2, 16), budget)
