"""FlashAttention-3's functions: over the reference on the CPU, and over the kernels on a GPU."""

import functools
import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
from flash_ladder import BadTableError, UnsupportedError, api, compat, raise_bad_tables
from flash_ladder.compat import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

ADAPTED = flash_oracle.adapters.flash_attention_3(
    flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
)


@pytest.fixture
def calls(monkeypatch):
    """Puts the tiled model in `attention`'s place, and records the options that reach it."""
    seen = []

    def attention(q, k, v, **options):
        seen.append(options)
        math_only = options.keys() - {"num_splits", "deterministic"}
        return flash_oracle.tiled.attention(q, k, v, **{name: options[name] for name in math_only})

    monkeypatch.setattr(api, "attention", attention)
    torch.manual_seed(0)
    return seen


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rows(values):
    """One head of dim 64 for each value, filled with it."""
    return torch.tensor(values, dtype=torch.float16)[..., None, None].repeat_interleave(64, -1)


def zeros(*shape):
    """With Q = 0, out is the mean of the visible V and LSE is the log of their count."""
    return torch.zeros(*shape, 1, 64, dtype=torch.float16)


def values_of(tensor):
    return tensor[..., 0, 0].tolist()


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (flash_attn_func, "q k v {shared}"),
        (
            flash_attn_varlen_func,
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
            "seqused_k=None {shared}",
        ),
        (
            flash_attn_with_kvcache,
            "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
            "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
            "cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None "
            "q_descale=None k_descale=None v_descale=None softmax_scale=None causal=False "
            "window_size=(-1, -1) attention_chunk=0 softcap=0.0 rotary_interleaved=True "
            "scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
            "return_softmax_lse=False",
        ),
    ],
)
def test_parameters_are_those_of_flash_attention_3(function, signature):
    shared = (
        "softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None "
        "window_size=(-1, -1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None "
        "deterministic=False sm_margin=0 return_attn_probs=False"
    )
    ours = inspect.signature(function).parameters.values()
    bare = (str(parameter.replace(annotation=parameter.empty)) for parameter in ours)
    assert " ".join(bare) == signature.format(shared=shared)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_the_conformance_suite_through_the_adapter(where, request):
    request.getfixturevalue("calls" if where == "cpu" else "gpu")
    report = flash_oracle.check(ADAPTED, device=where, level="quick")
    assert report.passed, report


@pytest.mark.parametrize(
    ("arguments", "means", "counts"),
    [
        ({}, [3, 3], [5, 5]),
        ({"causal": True}, [2.5, 3], [4, 5]),
        ({"window_size": (-1, 0)}, [2.5, 3], [4, 5]),
        ({"window_size": [1, -1]}, [4, 4.5], [3, 2]),
        ({"window_size": (0, 3), "causal": True}, [4, 5], [1, 1]),
        ({"window_size": torch.tensor([1, -1])}, [4, 4.5], [3, 2]),
        ({"attention_chunk": 2, "num_splits": 3}, [3.5, 5], [2, 1]),
        ({"window_size": (-7, -7), "softcap": -1.0, "pack_gqa": True}, [3, 3], [5, 5]),
    ],
)
def test_masks_on_a_ramp(device, arguments, means, counts):
    inputs = zeros(1, 2), zeros(1, 5), rows([[1, 2, 3, 4, 5]])
    out, lse = flash_attn_func(*inputs, **arguments, return_attn_probs=True)
    assert values_of(out) == [means]
    assert_close(lse, torch.tensor([[counts]]).log())
    assert torch.equal(flash_attn_func(*inputs, **arguments), out)


def test_packed_sequences_on_a_ramp(device):
    inputs = zeros(3), zeros(6), rows([1, 2, 3, 4, 5, 6]), ints([0, 1, 3]), ints([0, 2, 6]), 2, 4
    assert values_of(flash_attn_varlen_func(*inputs)) == [1.5, 4.5, 4.5]
    out, lse = flash_attn_varlen_func(
        *inputs, seqused_k=ints([1, 3]), causal=True, return_attn_probs=True
    )
    assert values_of(out) == [1, 3.5, 4]
    assert_close(lse, torch.tensor([[1, 2, 3]]).log())


@pytest.mark.parametrize(("lengths", "means"), [(None, [2, 5]), (2, [1.5, 4.5]), ([1, 3], [1, 5])])
def test_reading_a_cache(device, lengths, means):
    lengths = ints(lengths) if isinstance(lengths, list) else lengths
    inputs = zeros(2, 1), zeros(2, 3), rows([[1, 2, 3], [4, 5, 6]])
    out, lse, *rest = flash_attn_with_kvcache(
        *inputs, cache_seqlens=lengths, return_softmax_lse=True
    )
    assert values_of(out[:, 0]) == means
    assert lse.shape == (2, 1, 1)
    assert [buffer.shape for buffer in rest] == [(0,), (0,)]


def test_appending_to_chosen_rows_of_a_strided_cache(device):
    both = torch.stack([rows([[1, 9, 9, 9], [9, 9, 9, 9], [2, 4, 9, 9]])] * 2, dim=2)
    new, lengths = rows([[6, 8], [3, 5]]), ints([2, 1])
    out = flash_attn_with_kvcache(
        *(zeros(2, 2), *both.unbind(2), -new, new),
        cache_seqlens=lengths,
        cache_batch_idx=ints([2, 0]),
        causal=True,
    )
    assert values_of(out) == [[4, 5], [2, 3]]
    assert values_of(both[:, :, 0]) == [[1, -3, -5, 9], [9, 9, 9, 9], [2, 4, -6, -8]]
    assert values_of(both[:, :, 1]) == [[1, 3, 5, 9], [9, 9, 9, 9], [2, 4, 6, 8]]
    assert lengths.tolist() == [2, 1]


def test_appending_packed_tokens(device):
    v_cache, offsets = rows([[1, 9, 9], [7, 9, 9], [9, 9, 9]]), ints([0, 2, 2, 3])
    out = flash_attn_with_kvcache(
        *(zeros(3), zeros(3, 3), v_cache, zeros(3), rows([3, 5, 6])),
        cache_seqlens=ints([1, 1, 0]),
        cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets,
        max_seqlen_q=2,
        causal=True,
    )
    assert values_of(out) == [2, 3, 6]
    assert values_of(v_cache) == [[1, 3, 5], [7, 9, 9], [6, 9, 9]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_filling_a_paged_cache_in_steps_is_causal_attention(device, dtype):
    q = torch.randn(2, 20, 4, 64, dtype=torch.bfloat16)
    k, v = torch.randn(2, 2, 20, 2, 64).to(dtype)
    descales = {f"{x}_descale": torch.rand(2, 2) + 0.5 for x in "kv" if dtype.itemsize == 1}
    caches = torch.full((2, 5, 16, 2, 64), math.nan).to(dtype)
    table = {"page_table": ints([[3, 0, -1], [-1, -1, -1], [1, 4, -1]])}
    table["cache_batch_idx"] = ints([2, 0])
    outs = [
        flash_attn_with_kvcache(
            *(q[:, step], *caches, k[:, step], v[:, step]),
            **table | descales | {"cache_seqlens": step.start, "causal": True},
        )
        for step in (slice(0, 14), slice(14, 19), slice(19, 20))
    ]
    report = flash_oracle.compare(torch.cat(outs, 1), q, k, v, causal=True, **descales)
    assert report.passed, report
    assert torch.equal(caches[0, 4, :4].float(), k[0, 16:].float())
    assert caches[:, 2].float().isnan().all()


def test_only_what_was_asked_for_reaches_the_kernels(calls):
    x = zeros(1, 2)
    flash_attn_func(x, x, x, k_descale=torch.ones(1, 1))
    flash_attn_func(x, x, x, num_splits=4, deterministic=True)
    flash_attn_with_kvcache(x, x, x)
    flash_attn_with_kvcache(x, x, x, num_splits=1)
    plain = {"causal": False, "window": (None, None), "softcap": 0}
    asked = [{"num_splits": 1}, {"deterministic": True}, {}, {"num_splits": 1}]
    assert calls == [plain | extra for extra in asked]


@pytest.mark.parametrize("num_heads_q", [None, 4])
def test_q_k_and_v_in_one_tensor(device, num_heads_q):
    shape = (2, 9, 3, 2, 64) if num_heads_q is None else (2, 9, 8, 64)
    qkv = torch.randn(shape, dtype=torch.float16, requires_grad=True)
    split = functools.partial(torch.split, split_size_or_sections=[4, 2, 2], dim=2)
    parts = split if num_heads_q else lambda fused: fused.unbind(2)
    out = compat.flash_attn_qkvpacked_func(qkv, 0.2, True, num_heads_q=num_heads_q)
    out.backward(dout := torch.randn_like(out))
    grads = dict(zip(("dq", "dk", "dv"), parts(qkv.grad), strict=True))
    options = {"scale": 0.2, "causal": True, "dout": dout, "grads": grads}
    report = flash_oracle.compare(out, *parts(qkv.detach()), **options)
    assert report.passed, report


@pytest.mark.parametrize(("shape", "heads"), [((1, 2, 4, 1, 64), None), ((1, 2, 7, 64), 4)])
def test_a_fused_tensor_of_the_wrong_shape_is_refused(shape, heads):
    with pytest.raises(ValueError, match="qkv must have"):
        compat.flash_attn_qkvpacked_func(torch.zeros(shape), num_heads_q=heads)


def test_e4m3_inputs_may_require_a_gradient_that_nobody_asks_for(device):
    v = rows([[1, 2]]).to(torch.float8_e4m3fn).requires_grad_()
    out = flash_attn_func(v, v, v, softmax_scale=0.0)
    assert values_of(out) == [[1.5, 1.5]]
    with pytest.raises(UnsupportedError, match="e4m3"):
        out.sum().backward()


def test_combining_splits(device):
    outs = torch.tensor([[1, 5, math.nan], [3, math.nan, math.nan]]).view(2, 1, 3, 1, 1)
    lses = torch.tensor([[1, 2, 0], [3, 0, 0]]).log().view(2, 1, 3, 1)
    out, lse = compat.flash_attn_combine(outs, lses)
    assert_close(out.flatten(), torch.tensor([2.5, 5, 0]))
    assert_close(lse, torch.tensor([4, 2, 0]).log().view(1, 3, 1))
    mine = torch.empty(1, 3, 1, 1, dtype=torch.bfloat16)
    assert compat.flash_attn_combine(outs, lses, mine, torch.bfloat16)[0] is mine
    assert mine.flatten().tolist() == [2.5, 5, 0]
    with pytest.raises(ValueError, match=r"lse_partial must have shape \(2, 1, 3, 1\)"):
        compat.flash_attn_combine(outs, lses.transpose(2, 3))


@pytest.mark.parametrize(
    ("arguments", "means"),
    [
        ({"cache_leftpad": [1, 4]}, [[4, 4], [5.5, 5.5]]),
        ({"cache_leftpad": [1, 5], "causal": True}, [[3.5, 4], [0, 6]]),
        ({"attention_chunk": 4, "num_splits": 3}, [[5.5, 5.5], [5.5, 5.5]]),
        ({"attention_chunk": 4, "cache_leftpad": [1, 2]}, [[3.5, 6], [4.5, 4.5]]),
    ],
)
def test_left_padding_and_chunks_count_the_new_tokens(device, arguments, means):
    arguments = {n: ints(v) if isinstance(v, list) else v for n, v in arguments.items()}
    caches, new = (zeros(2, 8), rows([[1, 2, 3, 4, 9, 9, 9, 9]] * 2)), rows([[5, 6]] * 2)
    lengths = ints([4, 4])
    metadata = compat.get_scheduler_metadata(2, 2, 8, 1, 1, 64, lengths, causal=True)
    arguments |= {"cache_seqlens": lengths, "scheduler_metadata": metadata}
    out = flash_attn_with_kvcache(zeros(2, 2), *caches, zeros(2, 2), new, **arguments)
    assert values_of(out) == means


def turned(x, positions, angles, interleaved):
    """Rotary embedding as a product of complex numbers."""
    pairs, result = angles.shape[1], x.double()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turn = torch.polar(torch.ones_like(angles), angles)[positions].unsqueeze(-2)
    product = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = product.real, product.imag
    return result.to(x.dtype)


@pytest.mark.parametrize(
    ("interleaved", "causal", "packed", "starts"),
    [(True, True, False, None), (False, False, False, [7, 2]), (False, True, True, None)],
)
def test_rotary_embedding(device, interleaved, causal, packed, starts):
    q, k, v = torch.randn(3, 2, 3, 2, 64, dtype=torch.float16)
    caches = torch.randn(2, 2, 12, 2, 64, dtype=torch.float16)
    angles, lengths, offsets = 6 * torch.rand(12, 16).double(), ints([5, 0]), ints([0, 3, 6])
    positions = ints(starts or [5, 0])[:, None] + torch.arange(3)
    tokens = [each.flatten(0, 1) if packed else each for each in (q, k, v)]
    out = flash_attn_with_kvcache(
        *(tokens[0], *caches, *tokens[1:], None, angles.cos().float(), angles.sin().float()),
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), offsets if packed else None),
        cache_seqlens=lengths,
        rotary_seqlens=starts and ints(starts),
        rotary_interleaved=interleaved,
        causal=causal,
    )
    written = torch.stack([caches[0, 0, 5:8], caches[0, 1, :3]])
    assert_close(written, turned(k, positions, angles, interleaved))
    q = turned(q, positions if causal else positions[:, :1], angles, interleaved)
    report = flash_oracle.compare(out.view_as(q), q, *caches, causal=causal, seqused_k=lengths + 3)
    assert report.passed, report


def test_a_position_outside_the_rotary_table_gives_nan(device):
    x, table = zeros(2, 1), torch.ones(4, 8)
    tables = {"rotary_cos": table, "rotary_sin": table, "rotary_seqlens": ints([3, 4])}
    out = flash_attn_with_kvcache(x, zeros(2, 4), zeros(2, 4), x, x, cache_seqlens=0, **tables)
    assert out.isnan().flatten(1).all(1).tolist() == [False, True]
    if device == "cuda":
        with pytest.raises(BadTableError, match="rotary_cos has no row for position 4"):
            raise_bad_tables()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "both or neither"),
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"cache_seqlens": 3}, "holds 0 to 4"),
        ({"cache_seqlens": ints([0])}, r"cache_seqlens must have shape \(2\)"),
        ({"cache_seqlens": torch.zeros(2)}, "cache_seqlens must be a tensor of torch.int32"),
        ({"v": zeros(2, 2).float()}, "v must be a tensor of torch.float16"),
        ({"k": zeros(1, 2)}, r"k must have shape \(2, seqlen_new, 1, 64\)"),
        ({"v": zeros(2, 1)}, "equal lengths"),
        ({"window_size": (None, 0)}, "window_size must be two ints"),
        ({"q": zeros(3, 2)}, "q has batch 3"),
        ({"rotary_cos": torch.ones(4, 8)}, "rotary_sin must be a tensor"),
        (dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(4, 40)), "at most 32 columns"),
        ({"cache_leftpad": ints([0])}, r"cache_leftpad must have shape \(2\)"),
        ({"attention_chunk": 2, "q": zeros(3, 2)}, r"q must have shape \(2, seqlen"),
        ({"softmax_scale": math.nan}, "scale must be finite"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(model_for_kernels, changes, message):
    caches = {"k_cache": zeros(2, 4) + 1, "v_cache": zeros(2, 4) + 1}
    arguments = {"q": zeros(2, 2), "k": zeros(2, 2), "v": zeros(2, 2), "cache_seqlens": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(**caches, **arguments | changes)
    assert all((cache == 1).all() for cache in caches.values())


def test_the_kernels_own_refusal_comes_before_the_write():
    x, cache = zeros(1, 1), zeros(1, 4) + 1
    with pytest.raises(ValueError, match="need CUDA tensors"):
        flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=0)
    assert (cache == 1).all()


def test_new_tokens_that_lie_in_the_cache_are_refused(model_for_kernels):
    k_cache, v_cache = zeros(2, 1, 4)
    with pytest.raises(ValueError, match="v_cache shares its memory with v"):
        flash_attn_with_kvcache(
            zeros(1, 2), k_cache, v_cache, zeros(1, 2), v_cache[:, 1:3], cache_seqlens=2
        )


def test_the_padding_of_a_buffer_of_new_tokens_goes_nowhere(device):
    caches, new = zeros(2, 2, 8), rows(range(1, 9))
    tables = {"cache_seqlens": ints([0, 1]), "cu_seqlens_k_new": ints([0, 2, 5])}
    attend = functools.partial(flash_attn_with_kvcache, zeros(2, 1), *caches, new, new, **tables)
    out = attend()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attend()
        caches.zero_()
        graph.replay()
    assert values_of(caches) == [[[1, 2, 0, 0, 0, 0, 0, 0], [0, 3, 4, 5, 0, 0, 0, 0]]] * 2
    assert values_of(out) == [[1.5], [3]]


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("lengths", [2, [2, 1]])
def test_the_cache_under_torch_compile(device, appends, lengths):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=backend)
    q, *new = torch.randn(3, 2, 1, 1, 64, dtype=torch.float16)
    before = torch.randn(2, 2, 4, 1, 64, dtype=torch.float16)
    lengths = ints(lengths) if isinstance(lengths, list) else lengths
    arguments = {"cache_seqlens": lengths}
    if appends and not isinstance(lengths, int):
        arguments |= {"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}
        arguments |= {"cache_leftpad": ints([1, 0]), "attention_chunk": 2}

    def call(function):
        caches = [each.clone() for each in before]
        return function(q, *caches, *new * appends, **arguments), torch.stack(caches)

    found, right = call(compiled), call(flash_attn_with_kvcache)
    assert_close(found, right, rtol=0, atol=0)
    assert torch.equal(found[1], before) != appends


def test_the_other_functions_under_torch_compile(device):
    x = torch.randn(1, 9, 1, 64, dtype=torch.float16)
    compiled = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, x, x, 0.5, True), flash_attn_func(x, x, x, 0.5, True))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: flash_attn_func(x, x, x, 0.0),
        lambda x: flash_attn_func(x, x, x, 0, causal=True),
        lambda x: flash_attn_func(x, x, x, 0.1, 0.125),
        lambda x: flash_attn_func(x, x, x, 0.1, None, True),
        lambda x: flash_attn_func(x, x, x, 0.1, softmax_scale=None),
        lambda x: flash_attn_func(x, x, x, dropout_p=0.0),
        lambda x: flash_attn_varlen_func(x[0], x[0], x[0], ints([0, 2]), ints([0, 2]), 2, 2, 0.1),
    ],
)
def test_flash_attention_2s_dropout_is_not_taken_for_something_else(call):
    with pytest.raises(TypeError, match="FlashAttention-3's parameters, with no dropout_p"):
        call(zeros(1, 2))


def test_a_scale_of_zero_can_still_be_asked_for_by_name(device):
    v = rows([[1, 2]])
    assert values_of(flash_attn_func(v, v, v, softmax_scale=0.0)) == [[1.5, 1.5]]


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_with_one_split_a_sequence_has_the_same_bits_in_any_batch(gpu, dtype, paged):
    with torch.device("cuda"):
        q = torch.randn(400, 8, 128, dtype=torch.bfloat16)
        k, v = torch.randn(2, 3, 4096, 2, 128).to(dtype)
        lengths, table = ints([200, 4096, 3000]), torch.arange(768).view(3, -1)

        def first_row(batch, offsets, keys):
            caches = [t.view(-1, 16, 2, 128) if paged else t[:batch, :keys] for t in (k, v)]
            tables = {"cache_seqlens": lengths[:batch], "cu_seqlens_q": ints(offsets)}
            tables["page_table"] = table[:batch, : keys // 16] if paged else None
            return flash_attn_with_kvcache(q[: offsets[-1]], *caches, **tables, num_splits=1)[0]

        for lengths[0], keys in ((200, 208), (4000, 4000)):
            alone = first_row(1, [0, 1], keys)
            assert torch.equal(first_row(3, [0, 1, 2, 3], 4096), alone)
            assert torch.equal(first_row(3, [0, 1, 2, 400], 4096), alone)


def test_one_cuda_graph_decodes_a_growing_cache(gpu):
    with torch.device("cuda"):
        q, new, length = zeros(1, 1), rows([[1]]), ints([0])
        k_cache, v_cache = zeros(2, 1, 8)
    flash_attn_with_kvcache(q, k_cache, v_cache, q, new, cache_seqlens=length)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(q, k_cache, v_cache, q, new, cache_seqlens=length)
    for mean in (1, 1.5, 2, 2.5):
        graph.replay()
        assert values_of(out) == [[mean]]
        length += 1
        new += 1
