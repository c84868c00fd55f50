"""A seeded sample of FlashAttention's own tests, with `compat` imported in its place.

They are read from a checkout of its repository, which need not be built:

    FLASH_ATTENTION_SOURCE=~/flash-attention pytest tests/ladder/test_flash_attention_suites.py
"""

import os
import random
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from flash_ladder import compat
from flash_ladder.compat import fa2

SOURCE = os.environ.get("FLASH_ATTENTION_SOURCE")
LONGEST_ON_A_CPU = 384

# How many cases of each test to draw. The others test its C++ entry points, or only repeat a call.
FA3 = {"output": 40, "varlen_output": 32, "kvcache": 40, "combine": 4}
FA2 = {"qkvpacked": 6, "varlen_qkvpacked": 6, "output": 16, "varlen_output": 16, "kvcache": 16}
FA2 |= {"causal": 4, "varlen_causal": 4, "splitkv": 4, "bwd_overflow": 2, "bwd_transpose": 2}

pytestmark = pytest.mark.skipif(not SOURCE, reason="FLASH_ATTENTION_SOURCE is not set")


def draws(counts):
    return [(name, draw) for name, count in counts.items() for draw in range(count)]


@pytest.mark.parametrize(("name", "draw"), draws(FA3))
def test_flash_attention_3(checkout, name, draw):
    checkout.provide("flash_attn_interface", compat)
    checkout.provide("padding", checkout.read("hopper/padding.py"))
    checkout.provide("test_util", checkout.read("hopper/test_util.py"))
    checkout.run_one_case("hopper/test_flash_attn.py", name, draw)


@pytest.mark.parametrize(("name", "draw"), draws(FA2))
def test_flash_attention_2(checkout, name, draw):
    # Our S_dmask is measured from the largest score of the row, as if the row were one tile.
    private = SimpleNamespace(_get_block_size_n=lambda *_: 2**30, USE_TRITON_ROCM=False)
    checkout.provide("flash_attn", fa2)
    checkout.provide("flash_attn.flash_attn_interface", private)
    checkout.provide("flash_attn.bert_padding", checkout.read("flash_attn/bert_padding.py"))
    checkout.run_one_case("tests/test_flash_attn.py", name, draw)


@pytest.fixture(params=["cpu", "cuda"])
def checkout(request, monkeypatch):
    pytest.importorskip("einops")
    request.getfixturevalue("model_for_kernels" if request.param == "cpu" else "gpu")
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    checkout = Checkout(Path(SOURCE).expanduser(), request.param, monkeypatch)
    checkout.provide_rotary_without_triton()
    return checkout


class Checkout:
    def __init__(self, root, device, monkeypatch):
        self.root, self.device, self.monkeypatch = root, device, monkeypatch

    def provide(self, name, module):
        self.monkeypatch.setitem(sys.modules, name, module)

    def read(self, file):
        """One of its files as a module, unchanged but for the device's name."""
        path, module = self.root / file, ModuleType(file)
        source = path.read_text(encoding="utf-8").replace('"cuda"', f'"{self.device}"')
        exec(compile(source, path, "exec"), vars(module))
        return module

    def provide_rotary_without_triton(self):
        self.provide("flash_attn.ops.triton.rotary", SimpleNamespace(apply_rotary=None))
        rotate = self.read("flash_attn/layers/rotary.py").apply_rotary_emb_torch

        def rotated(x, cos, sin, seqlen_offsets, interleaved):
            at = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
            return rotate(x.float(), cos[at].float(), sin[at].float(), interleaved).to(x.dtype)

        self.provide("flash_attn.layers.rotary", SimpleNamespace(apply_rotary_emb=rotated))

    def run_one_case(self, file, name, draw):
        """Draw from the test's own parameters, until it does not skip them."""
        test = getattr(self.read(file), f"test_flash_attn_{name}")
        chance = random.Random(f"{name} {draw}")
        for _ in range(1000):
            case = any_case(test, chance)
            longest = max(case.get(each, 0) for each in ("seqlen", "seqlen_q", "seqlen_k"))
            if self.device == "cpu" and longest > LONGEST_ON_A_CPU:
                continue
            print(case)
            try:
                return test(**case)
            except pytest.skip.Exception:
                continue
            except AssertionError as error:
                if case.get("seqlen_k") == 1 and is_rounding_of_zero(error):
                    pytest.xfail("with one key, its bound on dQ is exactly 0")
                raise
        pytest.fail(f"{test.__name__} skipped every case that was drawn")


def is_rounding_of_zero(error):
    """With one key, dS is `dP - sum_OdO`: two fp32 sums of the same products, in two orders."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    line, found = traceback.extract_tb(error.__traceback__)[-1].line, frame.f_locals
    if "dq_atol" not in line or found["dq_ref"].any():
        return False
    return max(found[name].abs().max() for name in ("dq", "dk")) < 1e-4


def any_case(test, chance):
    case = {}
    for names, choices in (mark.args for mark in test.pytestmark if mark.name == "parametrize"):
        names, chosen = names.replace(",", " ").split(), chance.choice(choices)
        case |= zip(names, chosen if len(names) > 1 else [chosen], strict=True)
    return case
