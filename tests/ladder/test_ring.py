import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from flash_ladder import UnsupportedError, ring


def torchrun(root, ranks, device):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command += [root / "scripts/ring_attention.py", f"--device={device}", "--seqlen=72"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" dv ") == 3


@pytest.mark.parametrize("ranks", [2, 4])
def test_equals_attention_on_the_whole_sequence(request, ranks):
    torchrun(request.config.rootpath, ranks, "cpu")


def test_with_the_kernels(gpu, request):
    torchrun(request.config.rootpath, 2, "cuda")


def test_autocast_lowers_mixed_inputs(monkeypatch):
    """Rotary embeddings leave Q and K in fp32."""
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 1)
    q, k, v = torch.randn(3, 1, 8, 2, 64)
    expected = ring.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), oracle=True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device: torch.bfloat16)
    found = ring.attention(q, k, v.bfloat16(), oracle=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_a_causal_mask_gives_every_rank_the_same_work(ranks):
    def pairs(block):
        rows, keys = (part.stop - part.start for part in block[:2])
        return rows * (rows + 1) // 2 if block.causal else rows * keys

    work = [sum(pairs(ring._block(r, s, 6, True)) for s in range(ranks)) for r in range(ranks)]
    assert len(set(work)) == 1
    assert sum(work) == 6 * ranks * (6 * ranks + 1) // 2


@pytest.mark.parametrize(
    ("rows", "options", "error", "words"),
    [
        ((8, 8), {"window": (3, 0)}, UnsupportedError, "does not take window"),
        ((8, 6), {}, ValueError, "shard"),
        ((7, 7), {}, ValueError, "even"),
        ((8, 8), {}, ValueError, "need CUDA tensors"),
        ((8, 8), {"oracle": True, "scale": torch.nan}, ValueError, "scale"),
    ],
)
def test_bad_input_is_refused_before_any_send(rows, options, error, words):
    assert not dist.is_initialized()
    q, k = (torch.zeros(1, n, 2, 64, dtype=torch.bfloat16) for n in rows)
    with pytest.raises(error, match=words):
        ring.attention(q, k, k, **options)


def test_a_length_that_does_not_divide_is_refused(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    assert ring.shard(torch.arange(8), dim=0).tolist() == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="multiple of 4 rows, not 6"):
        ring.shard(torch.arange(6), dim=0)
