"""`quantize` against the oracle. With no GPU, the oracle stands for the kernel behind the host."""

import ctypes
import math
import re
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import flash_ladder
import flash_oracle
from flash_ladder import BadTableError, UnsupportedError, quantize, raise_bad_tables
from flash_ladder.compiling import cache, loader
from flash_ladder.runtime import plan
from flash_ladder.runtime import quantize as host
from flash_ladder.tools import inspection, machine
from flash_oracle import fp8, quantizing

BF16, FP16 = torch.bfloat16, torch.float16
BOTH = {"smooth_k": True, "rotate": True}

every_way = pytest.mark.parametrize(
    "way", [{}, {"smooth_k": True}, {"rotate": True}, BOTH], ids=lambda way: "+".join(way)
)


@pytest.fixture
def oracle_for_kernel(as_if_on_hopper, monkeypatch):
    monkeypatch.setattr(host, "_sm_count", lambda device: 132)
    monkeypatch.setattr(host.launch, "run", quantize_in_torch)


@pytest.fixture
def card(gpu):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card cannot round to e4m3")
    with torch.device("cuda"):
        yield


@pytest.fixture(params=["oracle_for_kernel", "card"])
def anywhere(request):
    torch.manual_seed(0)
    request.getfixturevalue(request.param)


@pytest.fixture
def hopper(card):
    if reason := machine.why_not(flash_ladder.ladder.find("sm90_fwd_fp8")):
        pytest.skip(reason)


def quantize_in_torch(spec, device, sources, targets, each, scalars):
    def at(address, count, dtype=torch.float32):
        memory = (ctypes.c_int32 * count).from_address(address)
        return torch.frombuffer(memory, dtype=dtype) if address else None

    tables = {}
    for side, own in zip("qk", each, strict=False):
        tables[f"cu_seqlens_{side}"] = at(own.cu_seqlens, scalars.batch + 1, torch.int32)
        tables[f"seqused_{side}"] = at(own.seqused, scalars.batch, torch.int32)
    qkv = [x[0] if own.cu_seqlens else x for x, own in zip(sources, each, strict=True)]
    x = fp8.quantize(*qkv, smooth_k=bool(scalars.k_mean), rotate=bool(scalars.rotate), **tables)
    for name, target, own in zip("qkv", targets, each, strict=True):
        target.copy_(getattr(x, name))
        descale = x.options[f"{name}_descale"].flatten()
        at(own.descale, len(descale)).copy_(descale)
    if scalars.k_mean:
        at(scalars.k_mean, x.k_mean.numel()).copy_(x.k_mean.flatten())


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def inputs(rows_q=(2, 150), rows_k=(2, 300), heads=(6, 2), dims=(128, 128), dtype=BF16):
    """Each head has its own size, and K has an offset."""
    shapes = (
        (*rows_q, heads[0], dims[0]),
        (*rows_k, heads[1], dims[0]),
        (*rows_k, heads[1], dims[1]),
    )
    q, k, v = (torch.randn(shape) * (0.5 + torch.rand(shape[-2], 1)) for shape in shapes)
    return [x.to(dtype) for x in (q, k + torch.randn(k.shape[-2:]), v)]


def check(qkv, **options):
    """Each value must be the oracle's, unless fp32's own error could take it across a tie."""
    found = quantize(*qkv, **options)
    on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    with torch.device("cpu"), mock.patch.object(quantizing, "E4M3", torch.float32):  # unrounded
        right = fp8.quantize(*(x.cpu() for x in qkv), **on_cpu)
    assert found.options.keys() == right.options.keys()
    mean, size = (x if x is None else x.cpu() for x in (found.k_mean, qkv[1].nan_to_num(0, 0, 0)))
    if right.k_mean is None:
        assert mean is None
    else:
        is_finite, most = right.k_mean.isfinite(), float(size.abs().max()) if size.numel() else 0
        assert torch.equal(mean.isfinite(), is_finite)
        assert_close(mean[is_finite], right.k_mean[is_finite], rtol=0, atol=1e-6 * most)

    for name in "qkv":
        descale, right_descale = (x.options[f"{name}_descale"].cpu() for x in (found, right))
        assert_close(descale, right_descale, rtol=1e-5, atol=0, equal_nan=True)
        values, exact = (getattr(x, name).cpu().float() for x in (found, right))
        slack = 448 * 2e-6 + 1e-5 * exact.abs()
        low, high = ((exact + each).to(torch.float8_e4m3fn).float() for each in (-slack, slack))
        is_right = torch.where(exact.isnan(), values.isnan(), (low <= values) & (values <= high))
        assert is_right.all(), f"{name} is wrong at {(~is_right).nonzero()[:8].tolist()}"
    return found


def bits(x):
    descales = [x.options[f"{name}_descale"] for name in "qkv"]
    return torch.cat([t.flatten().view(torch.uint8) for t in (*x[:3], *descales, x.k_mean)])


@every_way
@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((128, 128), BF16),
        ((64, 256), FP16),
        ((256, 16), BF16),
        ((80, 96), FP16),
        ((192, 128), BF16),
    ],
    ids=str,
)
def test_against_the_oracle(anywhere, way, dims, dtype):
    check(inputs(dims=dims, dtype=dtype), **way)


@pytest.mark.parametrize("rows", [1, 127, 128, 129])
def test_lengths_around_a_chunks(anywhere, rows):
    check(inputs((1, rows), (1, rows)), **BOTH)


@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_unused_rows_may_hold_nan(anywhere, packed, integers):
    lengths = {"q": [5, 0, 200, 129] * 10, "k": [128, 77, 0, 1] * 10}
    tables = {f"seqused_{side}": ints(each) for side, each in lengths.items()}
    tables |= {f"cu_seqlens_{side}": ints([*range(0, 8000, 200), 7990]) for side in packed}
    qkv = inputs((40, 200), (40, 200), heads=(2, 1), dims=(128, 64))
    for i, side in enumerate("qkk"):
        qkv[i][torch.arange(200) >= tables[f"seqused_{side}"][:, None]] = math.nan
        qkv[i] = qkv[i].flatten(0, 1) if side in packed else qkv[i]
    found = check(qkv, **BOTH, **{name: table.to(integers) for name, table in tables.items()})
    assert not any(x.float().isnan().any() for x in found[:3])


@every_way
def test_zeros_nan_and_infinities(anywhere, way):
    q, k, v = inputs()
    q[0, :, :3], k[0, :, 1], v[1, :, 0] = 0, 0, 0
    q[1, 149, 5, 127], k[1, 0, 0, 0], v[0, 200, 1, 9] = math.nan, math.inf, -math.inf
    found = check([q, k, v], **way)
    assert [int(found.options[f"{name}_descale"].isnan().sum()) for name in "qkv"] == [1, 1, 1]


@pytest.mark.parametrize("rows", [((0, 4), (0, 4)), ((2, 0), (2, 4)), ((2, 4), (2, 0))], ids=str)
def test_empty_tensors(anywhere, rows):
    check(inputs(*rows), **BOTH)


def test_packed_rows_of_no_sequence(anywhere):
    check(inputs((3,), (4,)), **BOTH, cu_seqlens_q=ints([0]), cu_seqlens_k=ints([0]))


VIEWS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "part of a projection": lambda x: torch.stack([x * math.nan, x], 2)[:, :, 1],
    "expanded": lambda x: x[:1].expand(x.shape),
    "at an odd address": lambda x: torch.stack([x * math.nan, x], -1)[..., 1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(anywhere, view):
    check([VIEWS[view](x) for x in inputs()], **BOTH)


@pytest.mark.parametrize("smooth_k", [False, True])
def test_torch_compile(anywhere, smooth_k):
    def call(*qkv):
        return quantize(*qkv, smooth_k=smooth_k, rotate=True, seqused_k=lengths)

    qkv, lengths = inputs((2, 3), (2, 5)), ints([5, 2])
    found = torch.compile(call, fullgraph=True, backend="aot_eager")(*qkv)
    torch.compiler.reset()
    for a, b in zip(*map(torch.utils._pytree.tree_leaves, (found, call(*qkv))), strict=True):
        assert torch.equal(a.float(), b.float()) if torch.is_tensor(a) else a is b


@every_way
def test_attention_takes_the_result(oracle_for_kernel, way):
    x = quantize(*inputs((2, 3), (2, 5)), **way, seqused_k=ints([5, 2]))
    assert flash_ladder.explain(x.q, x.k, x.v, **x.options, causal=True).forward == "sm90_fwd_fp8"


def test_refusals(oracle_for_kernel, monkeypatch):
    q, k, v = inputs((2, 3), (2, 5))
    refusals = {
        "q must be a dense torch.Tensor": lambda: quantize(None, k, v),
        "k is torch.float32, but quantize takes": lambda: quantize(q, k.float(), v),
        "use one dtype": lambda: quantize(q, k, v.half()),
        "must be a multiple of k's 2": lambda: quantize(q[:, :, :5], k, v),
        "has no heads": lambda: quantize(q[:, :, :0], k, v),
        "v has head dim 72, but": lambda: quantize(q, k, v[..., :72]),
        "q has head dim 272, but": lambda: quantize(*inputs((1, 1), (1, 1), dims=(272, 64))),
        "seqused_k must be a tensor": lambda: quantize(q, k, v, seqused_k=[5, 5]),
        "has 3 entries for 2": lambda: quantize(q, k, v, seqused_k=ints([5, 5, 5])),
        "smooth_k must be True or False": lambda: quantize(q, k, v, smooth_k=1),
        "v requires a gradient": lambda: quantize(q, k, v.clone().requires_grad_()),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    monkeypatch.setattr(plan, "capability_of", lambda device: (8, 6))
    with pytest.raises(UnsupportedError, match="Ada GPU or newer, not an sm_86"):
        quantize(q, k, v)
    monkeypatch.setattr(plan, "capability_of", lambda device: None)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        quantize(q, k, v)


@pytest.mark.parametrize(
    ("arch", "dtype", "dims"),
    [
        ("sm_90a", BF16, (128, 128)),
        ("sm_90a", FP16, (64, 256)),
        ("sm_89", BF16, (80, 48)),
        pytest.param("sm_90a", BF16, (64, 64), marks=pytest.mark.variants),
        pytest.param("sm_90a", BF16, (256, 256), marks=pytest.mark.variants),
        pytest.param("sm_90a", FP16, (128, 128), marks=pytest.mark.variants),
    ],
    ids=str,
)
def test_it_compiles_without_spills_and_loads_a_chunk_at_once(dsl, arch, dtype, dims):
    kernel = inspection.Compiled.of(cache.get(host.spec(arch, dtype, *dims)))
    assert kernel.stack_bytes == kernel.mix["spills"] == 0
    assert kernel.registers <= 64
    assert "E4M3.F32.PACK" in kernel.sass
    assert ".CONSTANT" not in kernel.sass  # such a load may miss what another CTA has written
    between_barriers = [part.count("LDG.E.128") for part in re.split(r"\bBAR\.", kernel.sass)]
    assert sum(loads >= 8 for loads in between_barriers) == 6  # two readings of three tensors


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests show more")
@pytest.mark.parametrize("rows", [(2, 3), (2, 0)])
def test_the_kernel_takes_what_the_host_passes(dsl, oracle_for_kernel, monkeypatch, rows):
    """Its library checks every argument before it finds that there is no driver."""
    from runtime.test_arguments import labelled_cuda

    monkeypatch.setattr(
        host.launch, "run", lambda spec, _, *rest: loader.kernel(spec)(*labelled_cuda(rest))
    )
    with pytest.raises(RuntimeError, match=r"cudaError(InsufficientDriver|NoDevice)"):
        quantize(*inputs(rows, rows), **BOTH)


@pytest.mark.parametrize(
    ("rows", "heads"), [((1, 2**17), (2, 1)), ((1, 8192), (32, 8)), ((3000, 2), (4, 2))], ids=str
)
def test_more_ctas_than_the_card_holds_give_the_same_bits_every_run(card, rows, heads):
    qkv = inputs(rows, rows, heads)
    first = bits(check(qkv, **BOTH))
    assert all(torch.equal(bits(quantize(*qkv, **BOTH)), first) for _ in range(50))


def test_nothing_waits_for_the_gpu_and_a_graph_replays(card):
    qkv, lengths = inputs(), ints([300, 10])
    quantize(*qkv, **BOTH, seqused_k=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a wait would be an error here
        captured = quantize(*qkv, **BOTH, seqused_k=lengths)
    for used in ([7, 300], [0, 129]):
        for old, new in zip((*qkv, lengths), (*inputs(), ints(used)), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(bits(captured), bits(quantize(*qkv, **BOTH, seqused_k=lengths)))


@pytest.mark.parametrize(
    ("table", "entries", "rejected"),
    [
        ("cu_seqlens_k", [0, 100, 2**31 - 1, 300, 400], [1, 2]),
        ("cu_seqlens_k", [0, 200, 100, 300, 400], [0, 1, 2]),
        ("cu_seqlens_k", [-5, 100, 200, 300, 400], [0]),
        ("seqused_k", [100, 101, 100, -1], [1, 3]),
    ],
)
def test_a_bad_table_spoils_only_the_sequences_concerned(card, table, entries, rejected):
    qkv = inputs((4, 9), (400,))
    tables = {"cu_seqlens_k": ints([0, 100, 200, 300, 400])}
    right, found = (quantize(*qkv, **BOTH, **t) for t in (tables, tables | {table: ints(entries)}))
    torch.cuda.synchronize()
    with pytest.raises(BadTableError, match=table):
        raise_bad_tables()
    assert found.options["k_descale"].isnan().any(1).nonzero()[:, 0].tolist() == rejected
    for i, (a, b) in enumerate(zip(*(x.k.float().split(100) for x in (found, right)), strict=True)):
        assert a.isnan().all() if i in rejected else torch.equal(a, b)


@every_way
def test_the_whole_path(hopper, way):
    qkv = inputs()
    x = quantize(*qkv, **way)
    out, lse = flash_ladder.attention(x.q, x.k, x.v, **x.options, causal=True)
    assert flash_oracle.compare((out, lse), x.q, x.k, x.v, **x.options, causal=True).passed
    right_out, right_lse = flash_oracle.attention(*qkv, causal=True)
    assert (out - right_out).norm() < 0.1 * right_out.norm()
    assert (x.restore_lse(lse, qkv[0]) - right_lse).norm() < 0.02 * right_lse.norm()


def test_nan_in_k_reaches_out(hopper):
    q, k, v = inputs()
    k[1, 7, 0, 3] = math.nan
    x = quantize(q, k, v)
    out, _ = flash_ladder.attention(x.q, x.k, x.v, **x.options)
    assert out.isnan().all((1, 3)).tolist() == [[False] * 6, [True] * 3 + [False] * 3]
