"""`append_kv` against plain torch. With no GPU, the kernel's torch model checks the host's half."""

import math

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
from flash_ladder import BadTableError, append_kv, compat, raise_bad_tables
from flash_ladder.abi import REJECTED
from flash_ladder.compiling import cache
from flash_ladder.runtime import append_launch, launch
from flash_ladder.tools import inspection

E4M3, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def exact(*shape, dtype, most=4):
    """Multiples of 1/8. Their products and sums are exact in fp32, so results have one rounding."""
    return (torch.randint(-8 * most, 8 * most + 1, shape) / 8).to(dtype)


def scattered(x):
    """The same values, with no contiguous mode, at an odd address."""
    room = x.new_zeros(*x.shape, 3)[..., 1]
    return room.copy_(x)


def same(found, right, what):
    found, right = found.float().cpu(), right.float().cpu()
    assert found.shape == right.shape, what
    wrong = ((found != right) & ~(found.isnan() & right.isnan())).nonzero()
    places = [sorted(set(mode.tolist()))[:24] for mode in wrong.T]
    first = [(i, found[i].item(), right[i].item()) for i in map(tuple, wrong[:8].tolist())]
    assert not first, (
        f"{what}: {len(wrong)} of {right.numel()} are wrong in {tuple(right.shape)}. "
        f"Their indices, by mode: {places}. The first, as (index, found, right): {first}"
    )


def turned(x, position, cos, sin, interleaved):
    """One token, in fp32, as a product of complex numbers."""
    x, pairs = x.to(FP32, copy=True), cos.shape[1]
    a = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    b = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turn = torch.complex(cos[position].float(), sin[position].float())
    product = torch.complex(x[:, a], x[:, b]) * turn
    x[:, a], x[:, b] = product.real, product.imag
    return x


def reference(k_cache, v_cache, k, v, cache_seqlens, q=None, rejected=(), **given):
    """Both caches, Q and the lengths after the call, worked out a token at a time."""
    caches = [each.to(FP32, copy=True) for each in (k_cache, v_cache)]
    old, page_size = cache_seqlens.tolist(), k_cache.shape[1]
    offsets = given.get("cu_seqlens_k_new", torch.arange(len(old) + 1) * k.shape[1])
    used = given.get("seqused_k_new", offsets.diff()).tolist()
    first = given.get("rotary_seqlens", cache_seqlens).tolist()
    table = given.get("page_table", torch.arange(len(old))[:, None]).tolist()
    angles = given.get("rotary_cos"), given.get("rotary_sin"), given.get("rotary_interleaved", True)
    rotated = None if q is None else torch.zeros(q.shape).flatten(0, -3)

    for i, start in enumerate(offsets[:-1].tolist()):
        for place in range(0 if i in rejected else used[i]):
            tokens = [each.flatten(0, -3)[start + place].float() for each in (k, v)]
            if angles[0] is not None:
                tokens[0] = turned(tokens[0], first[i] + place, *angles)
            if q is not None:
                query = q.flatten(0, -3)[start + place]
                rotated[start + place] = turned(query, first[i] + place, *angles)
            listed, key = divmod(old[i] + place, page_size)
            for target, x, name in zip(caches, tokens, ("k_descale", "v_descale"), strict=True):
                if k_cache.dtype == E4M3:
                    descale = torch.as_tensor(given.get(name, 1.0) if k.dtype != E4M3 else 1.0)
                    x = (x / descale.expand(len(old), len(x))[i, :, None]).clamp(-448, 448)
                target[table[i][listed], key] = x
        if i in rejected and q is not None:
            rotated[start : offsets[i + 1]] = math.nan
    lengths = [REJECTED if i in rejected else n + used[i] for i, n in enumerate(old)]
    rotated = None if q is None else rotated.view(q.shape).to(q.dtype)
    return *(each.to(k_cache.dtype) for each in caches), rotated, lengths


def check(call, function=append_kv, rejected=()):
    right_k, right_v, right_q, right_lengths = reference(**call, rejected=rejected)
    q, lengths = function(**call)
    assert lengths.tolist() == right_lengths
    same(call["v_cache"], right_v, "v_cache")
    same(call["k_cache"], right_k, "k_cache")
    if right_q is not None:
        same(q, right_q, "q")


def step(
    new=BF16, stored=None, angles=FP32, dims=(64, 64), pairs=16, page_size=None, tokens=(3, 2)
):
    """Three sequences with room for 12 tokens each, 2 KV heads and 20 query heads."""
    pages = 1 if page_size is None else 12 // page_size
    call = {"cache_seqlens": ints([5, 0, 8])}
    for name, dim in zip("kv", dims, strict=True):
        call[name] = exact(*tokens, 2, dim, dtype=new)
        call[f"{name}_cache"] = exact(3 * pages, 12 // pages, 2, dim, dtype=stored or new)
    if page_size:
        call["page_table"] = torch.randperm(3 * pages).int().view(3, pages)
    if pairs:
        call["q"] = exact(*tokens, 20, dims[0], dtype=new)
        call["rotary_cos"], call["rotary_sin"] = exact(2, 12, pairs, dtype=angles, most=1)
    return call


@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"pairs": 0},
        {"pairs": 32},
        {"new": FP16, "angles": FP16, "page_size": 1},
        {"angles": BF16, "dims": (192, 128), "page_size": 3},
        {"stored": E4M3, "page_size": 4},
        {"new": E4M3, "angles": E4M3},
        {"pairs": 5},
        {"new": FP16, "stored": E4M3, "dims": (21, 7), "pairs": 10, "page_size": 6},
    ],
    ids=str,
)
def test_dtypes_dims_and_pages(device, sizes, interleaved):
    call = step(**sizes) | {"rotary_interleaved": interleaved}
    if call["k_cache"].dtype == E4M3:
        call |= {"k_descale": (torch.rand(2, 3) / 20 + 0.002).T, "v_descale": 0.37}
    check(call)


@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache", "v_cache", "rotary_cos", "rotary_sin"])
def test_any_strides(device, name):
    call = step(page_size=2) | {"rotary_interleaved": False, "rotary_seqlens": ints([0, 10, 3])}
    check(call | {name: scattered(call[name])})


def test_slices_of_fused_tensors_and_tables_of_int64(device):
    call = step(page_size=4)
    fused = torch.cat([call[name] for name in "qkv"], 2).split([20, 2, 2], 2)
    both = torch.stack([call["k_cache"], call["v_cache"]], 1).transpose(2, 3).contiguous()
    call |= dict(zip("qkv", fused, strict=True))
    call["k_cache"], call["v_cache"] = both.transpose(2, 3).unbind(1)
    check(call | {name: scattered(call[name].long()) for name in ("page_table", "cache_seqlens")})


@pytest.mark.parametrize(
    ("tokens", "tables"),
    [
        ((3, 4), {"seqused_k_new": [4, 0, 1]}),
        ((9,), {"cu_seqlens_k_new": [0, 4, 4, 6]}),
        ((9,), {"cu_seqlens_k_new": [0, 2, 5, 9], "seqused_k_new": [1, 3, 0]}),
        ((1100,), {"cu_seqlens_k_new": [0, 1, 12, 12]}),
    ],
    ids=str,
)
def test_padding_writes_nothing(device, tokens, tables):
    check(step(page_size=2, tokens=tokens) | {name: ints(each) for name, each in tables.items()})
    raise_bad_tables()


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_16_bit_number_is_rounded_to_e4m3_as_torch_does_but_saturates(device, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 256, 256)
    caches = torch.zeros(2, *x.shape).to(E4M3)
    append_kv(*caches, x, x, 0, v_descale=3.0)
    same(caches[0], x.float().clamp(-448, 448).to(E4M3), "no descale")
    same(caches[1], (x.float() / torch.tensor([3.0])).clamp(-448, 448).to(E4M3), "descale")


def test_every_e4m3_number_is_copied(device):
    x = torch.arange(256).byte().view(E4M3).view(1, 1, 4, 64)
    caches = torch.zeros(2, *x.shape).to(E4M3)
    append_kv(*caches, x, x, 0, k_descale=3.0)
    same(caches[0], x, "k_cache")


@pytest.fixture
def on_gpu(gpu):
    with torch.device("cuda"):
        yield


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("cache_seqlens", [5, 11, 8], r"cache_seqlens\[1\] is 11"),
        ("cache_seqlens", [5, -1, 8], r"cache_seqlens\[1\] is -1"),
        ("seqused_k_new", [2, 3, 1], r"seqused_k_new\[1\] is 3"),
        ("rotary_seqlens", [0, 11, 10], "rotary_cos has no row for position 12, which sequence 1"),
        ("rotary_seqlens", [0, -1, 10], "rotary_cos has no row for position -1, which sequence 1"),
    ],
)
def test_a_sequence_with_a_bad_entry_writes_nothing(on_gpu, name, values, words):
    check(step() | {name: ints(values)}, rejected=[1])
    with pytest.raises(BadTableError, match=rf"^in an earlier call, {words}[^;]*$"):
        raise_bad_tables()


def test_one_cuda_graph_takes_any_padding(on_gpu):
    call = step(stored=E4M3, page_size=1, tokens=(8,)) | {"cu_seqlens_k_new": ints([0, 0, 0, 0])}
    call["k_descale"] = torch.full((1,), 0.25)
    append_kv(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = append_kv(**call)

    def replay(**_):
        graph.replay()
        return results

    for offsets in ([0, 1, 2, 3], [0, 3, 8, 8]):
        call["cu_seqlens_k_new"].copy_(ints(offsets))
        check(call, replay)
        call["cache_seqlens"].copy_(results[1])


@pytest.mark.parametrize("pairs", [0, 16])
def test_under_torch_compile(device, pairs):
    call = step(stored=E4M3, pairs=pairs, page_size=4) | {"k_descale": 0.5}
    check(call, torch.compile(append_kv, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("causal", [True, False])
def test_compat_rotates_quantizes_and_reads_chosen_rows_in_place(device, monkeypatch, causal):
    call = step(stored=E4M3) | {"rotary_interleaved": False}
    call |= {name: exact(5, 32, 2, 64, dtype=E4M3) for name in ("k_cache", "v_cache")}
    descales = {name: torch.rand(3, 2) + 0.5 for name in ("k_descale", "v_descale")}
    rows = ints([4, 0, 2])
    right_k, right_v, q, lengths = reference(**call, **descales, page_table=rows[:, None])
    if not causal:  # all of a sequence's queries then take its first new position
        q[:, 1:] = reference(**call | {"q": call["q"].flip(1)}, page_table=rows[:, None])[2][:, :1]

    launched, forward = [], launch.forward
    monkeypatch.setattr(launch, "forward", lambda *a: launched.append(a[0]) or forward(*a))
    out = compat.flash_attn_with_kvcache(**call, **descales, cache_batch_idx=rows, causal=causal)
    same(call["k_cache"], right_k, "k_cache")
    same(call["v_cache"], right_v, "v_cache")
    same(launched[-1].q, q, "q")
    assert launched[-1].k.data_ptr() == call["k_cache"].data_ptr()
    k, v = (each.float()[rows].to(E4M3) for each in (right_k, right_v))
    report = flash_oracle.compare(out, q, k, v, seqused_k=ints(lengths), causal=causal, **descales)
    assert report.passed, report


def test_compat_copies_the_rows_for_a_stage_that_takes_no_pages(model_for_kernels):
    q, k, v = exact(3, 3, 16, 1, 64, dtype=E4M3, most=1)
    rows = ints([2, 0, 1])
    out = compat.flash_attn_with_kvcache(q, k, v, cache_batch_idx=rows, cache_seqlens=9)
    picked = (each.float()[rows].to(E4M3) for each in (k, v))
    assert_close(out, compat.flash_attn_with_kvcache(q, *picked, cache_seqlens=9), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": None, "v": None}, "k and v must be tensors"),
        ({"k": torch.zeros(3, 2, 2, 64)}, "k must be a tensor of torch.bfloat16"),
        ({"k_cache": torch.zeros(3, 12, 2, 64)}, "k_cache must be of torch.float16 or"),
        ({"v_cache": torch.zeros(3, 9, 2, 64, dtype=BF16)}, r"v_cache must have shape \(3, 12, 2"),
        ({"q": torch.zeros(3, 1, 2, 64)}, r"q must have shape \(3, 2, heads, 64\)"),
        ({"seqused_k_new": ints([1])}, r"seqused_k_new must have shape \(3\)"),
        ({"k_descale": 2.0}, "k_descale is for an e4m3 cache"),
        ({"cache_seqlens": 11}, "holds 0 to 12"),
        ({}, "need CUDA tensors"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        append_kv(**step() | changes)


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90a", marks=pytest.mark.variants)])
def test_it_compiles_with_16_byte_accesses_and_no_spills(dsl, arch):
    if torch.cuda.is_available():
        pytest.skip("a GPU runs the kernel, which shows more")
    kernel = inspection.Compiled.of(cache.get(append_launch.spec(arch)))
    assert kernel.stack_bytes == kernel.mix["spills"] == 0
    assert "LDG.E.128" in kernel.sass
    assert "STG.E.128" in kernel.sass
