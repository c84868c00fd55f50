"""Dropout, learned biases and tables, and the max logit, as training code meets them."""

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import flash_oracle
from flash_ladder import UnsupportedError, attention, compat, explain, huggingface, mods
from flash_ladder.compat import direct, fa2
from flash_ladder.ladder import STAGES
from flash_ladder.runtime import plan
from flash_ladder.tools.workload import Inputs


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def qkv(batch=2):
    return randn(batch, 40, 2, 64), randn(batch, 72, 2, 64), randn(batch, 72, 2, 64)


def gradients(out, *leaves):
    return torch.autograd.grad(out.float().square().sum(), leaves)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b.double()).norm() <= 5e-3 * b.double().norm() > 0


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1, 2**63, torch.tensor(12345, device="cpu")])
def test_a_seed_drops_the_oracles_pairs(device, seed):
    x, options = qkv(), {"dropout": 0.3, "seed": seed}
    ours, exact = (attend(*x, **options)[0] for attend in (attention, flash_oracle.attention))
    assert_close([ours, *gradients(ours, *x)], [exact, *gradients(exact, *x)])


def test_with_no_seed_torchs_generator_decides(device):
    x, outs = qkv(), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        outs.append(attention(*x, dropout=0.3)[0])
    assert torch.equal(outs[0], outs[2])
    assert not torch.equal(outs[0], outs[1])


def test_no_dropout_draws_nothing(device):
    x = qkv()
    torch.manual_seed(1)
    explain(*x, dropout=0.5)
    assert torch.equal(attention(*x, dropout=0.0, seed=3)[0], attention(*x)[0])
    after = torch.rand(3)
    torch.manual_seed(1)
    assert torch.equal(after, torch.rand(3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(device, reentrant):
    def layer(*x):
        return attention(*x, dropout=0.3, deterministic=True)[0]

    x, found = qkv(), []
    for run in (layer, lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(*x).float().square().sum().backward()
        found.append([each.grad for each in x])
        for each in x:
            each.grad = None
    assert all(map(torch.equal, *found))


def test_each_replay_of_a_graph_draws_afresh(gpu):
    with torch.device("cuda"):
        q, k, v = qkv()

    def step():
        out = attention(q, k, v, dropout=0.3)[0]
        return out, torch.autograd.grad(out, v, out.detach())[0]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        out, dv = step()
    outs = []
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
        # out is linear in V, so this holds only if the backward dropped what the forward did.
        assert_close([(dv.float() * v).sum()], [out.float().square().sum()])
    assert not torch.equal(*outs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_all_of_them_under_torch_compile(device, dynamic):
    x, bias, gain = qkv(), randn(2, 40, 72), randn(2, dtype=torch.float32)
    traced = mods.trace(device, lambda score, b, h, i, j: score * gain[h])

    def layer(q, k, v, bias):
        return attention(q, k, v, bias=bias, mods=traced, dropout=0.2, return_max_logit=True)

    found = []
    for run in (layer, torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")):
        torch.manual_seed(1)
        out, _, largest = run(*x, bias)
        assert not largest.requires_grad
        found.append([out, largest, *gradients(out, *x, bias, gain)])
    assert_close(*found)


def test_per_sample_gradients_of_a_bias(device):
    (q, k, v), bias = (each.detach()[:, None] for each in qkv(batch=3)), randn(40, 72)

    def loss(bias, *x):
        return attention(*x, bias=bias)[0].float().square().sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))(bias.detach(), q, k, v)
    assert_close(
        each, [torch.autograd.grad(loss(bias, *x), bias)[0] for x in zip(q, k, v, strict=True)]
    )


def test_a_table_is_learned_though_nothing_else_is(device):
    x, scale = [each.detach() for each in qkv()], torch.tensor(0.5)

    def score_mod(score, b, h, i, j):
        return score * scale + scale.detach() * (i - j) / 64

    with torch.no_grad():
        table = torch.randn(111)
        traced = mods.trace(device, lambda score, b, h, i, j: score + table[j - i + 39])
    scale.requires_grad_(), table.requires_grad_()  # the second was frozen when it was traced
    ours = attention(*x, score_mod=score_mod)[0], attention(*x, mods=traced)[0]
    exact = (
        flash_oracle.attention(*x, score_mod=mod)[0]
        for mod in (
            lambda s, b, h, i, j: s * scale + 0.5 * (i - j) / 64,
            lambda s, b, h, i, j: s + table[j - i + 39],
        )
    )
    for a, b, leaf in zip(ours, exact, (scale, table), strict=True):
        assert_close(gradients(a, leaf), gradients(b, leaf))


def test_an_expanded_bias_gets_each_copys_own_gradient(device):
    x, bias = qkv(), randn(40, 72).expand(2, 2, 40, 72)
    outs = (attend(*x, bias=bias)[0] for attend in (attention, flash_oracle.attention))
    assert_close(*(gradients(out, bias) for out in outs))


def test_a_shared_bias_needs_no_room_for_each_sequence(gpu):
    with torch.device("cuda"):
        q, bias = randn(64, 1024, 1, 64), randn(1024, 1024)
    out = attention(q, q, q, bias=bias)[0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, bias, out.detach())
    assert torch.cuda.max_memory_allocated() - before < 64 * bias.nbytes / 2


def test_a_deterministic_gradient_is_so_or_is_refused(device):
    x, bias = qkv(batch=32), randn(40, 72, dtype=torch.float32)
    twice = [gradients(attention(*x, bias=bias, deterministic=True)[0], bias)[0] for _ in "ab"]
    assert torch.equal(*twice)
    with pytest.raises(UnsupportedError, match="an entry for each query and key"):
        attention(*x, bias=randn(72), deterministic=True)


@pytest.mark.parametrize(
    ("changes", "in_tiles"),
    [
        ({}, True),
        ({"seqused_k": torch.tensor([5, 9])}, True),
        ({"bias": None, "score_mod": lambda s, b, h, i, j: TABLE[0, h, i, j] + s}, True),
        ({"bias": None, "score_mod": lambda s, b, h, i, j: s + TABLE[b, h, i, j]}, False),
        ({"bias": None, "score_mod": lambda s, b, h, i, j: s + TABLE[0, h, j, i]}, False),
        ({"bias": torch.ones(40, 72)}, False),
        ({"softcap": 5.0}, False),
    ],
)
def test_a_bias_comes_in_tiles_only_if_it_surely_covers_every_pair(changes, in_tiles):
    x = qkv()
    tables, options = Inputs(*x, None, None, {"bias": TABLE} | changes).parsed(STAGES["sm90_bwd"])
    planned = plan.make(*x, tables, options, True, (9, 0))
    assert {"bias_tiles" in each.traits for each in (planned.forward, planned.backward)} == {
        in_tiles
    }


TABLE = torch.ones(1, 2, 40, 72, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dropout": 1.0}, ValueError, "less than 1"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a float"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "64 bits"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed must be an int"),
        ({"dropout": 0.1, "seed": torch.ones(2).long()}, TypeError, "one int64"),
        ({"dropout": 0.1, "stage": "sm90_fwd_wgmma"}, UnsupportedError, "does not take dropout"),
        ({"return_max_logit": 2}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        attention(*qkv(), **options)


def test_direct_calls_must_share_a_seed(device):
    x = qkv()
    with pytest.raises(ValueError, match="dropout needs a seed"):
        direct.forward(*x, dropout=0.1)
    out, lse = direct.forward(*x, dropout=0.1, seed=7)
    wanted = torch.autograd.grad(attention(*x, dropout=0.1, seed=7)[0], x, out)
    assert_close(direct.backward(out, *x, out, lse, dropout=0.1, seed=7)[:3], wanted)


@pytest.mark.parametrize("packed", [False, True])
def test_flash_attention_2_shows_what_it_dropped(device, packed):
    q, k, v = qkv()
    options = {
        "dropout_p": 0.3,
        "causal": True,
        "alibi_slopes": torch.rand(2) / 8,
        "return_attn_probs": True,
    }
    if packed:
        offsets = (torch.tensor([0, n, 2 * n], dtype=torch.int32) for n in (40, 72))
        rows = (each.flatten(0, 1) for each in (q, k, v))
        out, _, signed = fa2.flash_attn_varlen_func(*rows, *offsets, 40, 72, **options)
    else:
        out, _, signed = fa2.flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 2, 128, 128)
    weights = signed[..., :40, :72].float()
    kept = weights.clamp(min=0) / weights.abs().sum(-1, keepdim=True) / 0.7
    assert_close([out.view_as(q)], [torch.einsum("bhij,bjhd->bihd", kept, v.float())])


def test_sdpa_learns_its_mask_and_drops(device):
    x, mask = [each.transpose(1, 2) for each in qkv()], randn(2, 1, 40, 72)
    outs = compat.scaled_dot_product_attention(*x, mask), sdpa(*(t.float() for t in (*x, mask)))
    assert_close(*(gradients(out, mask) for out in outs))
    ones = torch.ones_like(x[2])
    dropped = compat.scaled_dot_product_attention(*x[:2], ones, dropout_p=0.5)
    assert dropped.std() > 0.1 > abs(dropped.mean() - 1)
    assert not compat.scaled_dot_product_attention(*x, dropout_p=1.0).any()


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_models_train_with_their_default_dropout(device, kind):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 64} if kind == "bert" else {"d_ff": 64, "num_decoder_layers": 1}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=32, decoder_start_token_id=0, **sizes
    )
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForSeq2SeqLM
    )
    model = auto.from_config(
        config, attn_implementation=huggingface.register(), dtype=torch.bfloat16
    )
    tokens, mask = torch.randint(1, 32, (2, 24)), torch.arange(24) < torch.tensor([[24], [17]])
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 3e-3), []
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(tokens, attention_mask=mask, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    learned_biases = [
        p for name, p in model.named_parameters() if "relative_attention_bias" in name
    ]
    assert len(learned_biases) == 2 * (kind == "t5")
    assert all(each.grad.any() for each in learned_biases)
