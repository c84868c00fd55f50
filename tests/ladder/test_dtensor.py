"""DTensors over gloo, on four ranks, with the tiled model where each kernel launches.

The ranks run this file's `rank_*` tests under pytest, so that they get its fixtures.
"""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import flash_ladder

RANKS = 4
BATCH, ROWS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def test_on_four_ranks(tmp_path):
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-x", "-p", "no:cacheprovider"]
    command += ["-o", "python_functions=rank_*"]
    shared = os.environ | {"STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    logs = [tmp_path / f"{rank}.log" for rank in range(RANKS)]
    ranks = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            ranks.append(subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=file))
    try:
        for rank, log in zip(ranks, logs, strict=True):
            assert rank.wait(600) == 0, log.read_text()
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def mesh():
    store = dist.FileStore(os.environ["STORE"], RANKS)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=RANKS)
    yield init_device_mesh("cpu", (2, 2))
    dist.destroy_process_group()


def attend(mesh, placements, heads=(4, 2), rows=(3, 9), function=flash_ladder.attention, **options):
    """Holds the results and gradients to those of one rank. Returns how many collectives ran."""
    torch.manual_seed(0)
    qkv = [torch.randn(*rows, n, 64, dtype=torch.float16) for n in (*heads, heads[1])]
    sink, dout = torch.randn(heads[0]), torch.randn_like(qkv[0])
    whole = [each.requires_grad_() for each in (*qkv, sink)]
    right = flash_ladder.attention(*qkv, sink=sink, **options)
    right += torch.autograd.grad(right[0], whole, dout)

    *parts, dout = (distribute_tensor(each.detach(), mesh, placements) for each in (*qkv, dout))
    parts.append(distribute_tensor(sink.detach(), mesh, [WHOLE, WHOLE]))
    parts = [each.requires_grad_() for each in parts]
    found = function(*parts[:3], sink=parts[3], **options)
    with CommDebugMode() as collectives:
        flash_ladder.attention(*parts[:3], **options)[0].backward(dout, inputs=parts[:3])
    found += torch.autograd.grad(found[0], parts, dout)
    assert_close([each.full_tensor() for each in found], list(right))
    return collectives.get_total_counts()


@pytest.mark.parametrize(
    ("placements", "heads"),
    [((BATCH, HEADS), (4, 2)), ((HEADS, HEADS), (8, 4)), ((WHOLE, HEADS), (3, 3))],
)
def rank_by_batch_or_head_nothing_is_sent(mesh, model_for_kernels, placements, heads):
    lengths = torch.tensor([9, 4, 7])
    assert attend(mesh, placements, heads, causal=True, seqused_k=lengths) == 0


def rank_packed_sequences_by_head(mesh, model_for_kernels):
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 2, 9]))
    assert attend(mesh, (WHOLE, Shard(1)), rows=(9,), **offsets) == 0


@pytest.mark.parametrize(
    ("placements", "heads"),
    [((WHOLE, ROWS), (4, 2)), ((WHOLE, HEADS), (6, 3)), ((HEADS, HEADS), (12, 6))],
)
def rank_any_other_cut_is_moved_first(mesh, model_for_kernels, placements, heads):
    assert attend(mesh, placements, heads, causal=True) > 0


def rank_a_mod_gets_the_whole_problems_numbers(mesh, model_for_kernels):
    attend(mesh, (BATCH, HEADS))
    attend(mesh, (BATCH, HEADS), score_mod=lambda score, b, h, i, j: score + 0.1 * (b + h) * j)
    attend(mesh, (BATCH, HEADS), chunk=4)


def rank_dropout_drops_what_one_card_would(mesh, model_for_kernels):
    assert attend(mesh, (BATCH, HEADS), dropout=0.3, seed=5) == attend(
        mesh, (WHOLE, WHOLE), dropout=0.3, seed=5
    )


def rank_a_drawn_seed_is_the_first_ranks(mesh, model_for_kernels):
    x = torch.ones(2, 9, 2, 64, dtype=torch.float16)
    torch.manual_seed(0)
    right = flash_ladder.attention(x, x, x, dropout=0.5, return_max_logit=True)
    x = distribute_tensor(x, mesh, (BATCH, HEADS))
    torch.manual_seed(dist.get_rank())
    found = flash_ladder.attention(x, x, x, dropout=0.5, return_max_logit=True)
    assert_close([each.full_tensor() for each in found], list(right))


def rank_a_bias_is_learned(mesh, model_for_kernels):
    torch.manual_seed(0)
    x, bias = torch.randn(2, 9, 2, 64, dtype=torch.float16), torch.randn(9, 9, requires_grad=True)
    parts = distribute_tensor(x, mesh, (BATCH, HEADS))
    whole, cut = (flash_ladder.attention(y, y, y, bias=bias)[0] for y in (x, parts))
    assert_close(torch.autograd.grad(cut, bias, parts), torch.autograd.grad(whole, bias, x))


def rank_under_torch_compile(mesh, model_for_kernels):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(*qkv, **options):
        out, lse = flash_ladder.attention(*qkv, **options)
        return out, lse.detach()  # torch cannot compile a DTensor whose gradient goes unused

    attend(mesh, (BATCH, HEADS), function=compiled, causal=True)


def rank_plain_keys_are_refused(mesh):
    k = torch.zeros(1, 2, 2, 64)
    with pytest.raises(TypeError, match="must all be DTensors"):
        flash_ladder.attention(DTensor.from_local(k, mesh), k, k)
