"""How `attention` behaves as a call on the GPU, beyond its values."""

from dataclasses import replace

import pytest
import torch

import flash_ladder
from flash_ladder import ladder
from flash_ladder.compiling import loader
from flash_ladder.runtime import shortcuts
from flash_ladder.tools import bundling, machine, parity
from flash_ladder.tools.workload import Workload

pytestmark = pytest.mark.usefixtures("gpu")

PACKED = {"cu_seqlens_q": [0, 500, 1990], "cu_seqlens_k": [0, 900, 2000]}
KINDS = pytest.mark.parametrize("options", [{}, PACKED], ids=["dense", "packed"])


def make(seqlen=2000, head_dim=64, device="cuda", **options):
    return Workload(
        "", 2, seqlen, seqlen, 16, 4, head_dim, options={"causal": True} | options
    ).inputs(device)


def step(x, **more):
    """A forward and a backward."""
    qkv = [tensor.detach().requires_grad_() for tensor in x.qkv]
    out, lse = flash_ladder.attention(*qkv, **x.options, **more)
    return out.detach(), lse.detach(), *torch.autograd.grad(out, qkv, x.dout)


def all_equal(some, others):
    return all(torch.equal(a, b) for a, b in zip(some, others, strict=True))


def test_a_warm_call_equals_the_first_and_follows_each_change():
    """Warm calls take a shortcut. Torch's deterministic mode never does."""
    x = make(333, deterministic=True)
    unaligned = x.q.new_empty(x.q.numel() + 1)[1:].view_as(x.q).copy_(x.q)
    changes = [
        x,
        replace(x, q=unaligned),
        replace(x, k=x.k.transpose(1, 2).contiguous().transpose(1, 2)),
        replace(x, v=x.v.transpose(1, 3).contiguous().transpose(1, 3)),
        replace(x, k=x.k[:, :100], v=x.v[:, :100]),
        replace(x, options=x.options | {"scale": 0.5}),
        replace(x, options=x.options | {"window": [5, 0]}),
        replace(x, **{name: getattr(x, name).half() for name in ("q", "k", "v", "dout")}),
    ]
    with parity.poisoned():
        expected = [step(change) for change in changes]
    for _ in range(3):
        assert all(all_equal(step(c), e) for c, e in zip(changes, expected, strict=True))
    assert shortcuts.find_forward(*x.qkv, None, x.options, backward=True)[2] is not None
    with pytest.raises(ValueError, match="k is on cpu"):
        step(replace(x, k=x.k.cpu()))


def test_a_warm_packed_step_follows_its_offsets():
    offsets = [0, 500, 2000], [0, 1999, 2000], [0, 0, 2000]
    batches = [make(cu_seqlens_q=c, cu_seqlens_k=c, deterministic=True) for c in offsets]
    with parity.poisoned():
        expected = list(map(step, batches))
    for _ in range(2):
        assert all(all_equal(step(x), e) for x, e in zip(batches, expected, strict=True))
    x = batches[0]
    assert shortcuts.find_forward(*x.qkv, None, x.options, backward=True)[2] is not None


def test_a_warm_e4m3_call_equals_the_first():
    if why_not := machine.why_not(ladder.STAGES["sm90_fwd_fp8"]):
        pytest.skip(why_not)
    qkv = [each.to(torch.float8_e4m3fn) for each in make(333).qkv]
    assert all_equal(flash_ladder.attention(*qkv), flash_ladder.attention(*qkv))


def test_new_lengths_load_only_the_siblings_of_the_first_kernels(monkeypatch):
    def both(n):
        step(make(n))
        step(make(n, cu_seqlens_q=[0, 1, n], cu_seqlens_k=[0, 1, n]), max_seqlen_q=torch.tensor(n))

    specs, load = set(), loader.kernel
    monkeypatch.setattr(loader, "kernel", lambda spec: specs.add(spec) or load(spec))
    both(300)
    siblings = {each for spec in specs for each in bundling.with_siblings(spec)}
    for length in (1, 77, 5000):
        both(length)
    assert specs <= siblings


def test_the_forward_allocates_only_its_results():
    x = make(1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out, lse = flash_ladder.attention(*x.qkv)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before <= out.nbytes + lse.nbytes + 4  # the scheduler's counter


@KINDS
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_graph_replays_on_new_data(options, on_side_stream):
    x = make(**options, deterministic=True)
    step(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(x)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        for _ in range(2):
            x.q.normal_()
            for tensor in captured:
                tensor.fill_(torch.nan)
            graph.replay()
            assert all_equal(captured, step(x))


def test_a_graph_of_the_fused_backward_clears_its_accumulator():
    x = make()
    expected = step(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(x)
    for _ in range(3):
        graph.replay()
    # dQ's adds land in any order, so it may differ by one rounding.
    torch.testing.assert_close(captured, expected, rtol=2**-7, atol=1e-5)


def test_a_side_stream_is_followed():
    x = make(deterministic=True)
    expected, q = step(x), x.q.clone()
    x.q.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would overtake the copy
        x.q.copy_(q)
        assert all_equal(step(x), expected)


@KINDS
def test_no_call_synchronizes(options):
    x = make(**options)
    step(x)
    torch.cuda._sleep(1_000_000_000)
    step(x)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("stage", ["sm80_fwd", "sm90_fwd"])
def test_deterministic_gives_the_same_bits(stage, head_dim):
    if reason := machine.why_not(ladder.STAGES[stage]):
        pytest.skip(reason)
    x = make(head_dim=head_dim, deterministic=True, stage=stage)
    first = step(x)
    assert all(all_equal(step(x), first) for _ in range(20))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_own_device():
    results = step(make(device="cuda:1", deterministic=True))
    assert torch.cuda.current_device() == 0
    assert all_equal([t.to("cuda:0") for t in results], step(make(deterministic=True)))
