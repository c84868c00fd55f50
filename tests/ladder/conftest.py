import ctypes
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import programs
from flash_ladder import abi, ladder
from flash_ladder.compiling import cache, sources
from flash_ladder.runtime import bad_tables, launch, learned, plan, serving, splitting
from flash_ladder.runtime.options import TABLES, UNBOUNDED
from flash_ladder.tools import machine
from flash_oracle import tiled
from flash_oracle.dropout import Dropout


@pytest.fixture(autouse=True)
def deprecations_are_errors():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=DeprecationWarning, module="cutlass|flash_ladder")
        yield


@pytest.fixture
def dsl(monkeypatch):
    if cache.toolchain() is None:
        pytest.skip("the CuTe DSL is not installed")
    monkeypatch.delenv("FLASH_LADDER_BUNDLE", raising=False)


@pytest.fixture
def gpu():
    """A card on which `attention` has some stage to pick."""
    reasons = [machine.why_not(stage) for stage in ladder.STAGES.values()]
    if all(reasons):
        pytest.skip(reasons[0])
    torch.manual_seed(0)


@pytest.fixture
def one_thread_and_one_seed():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def as_if_on_hopper(monkeypatch):
    """CPU tensors are planned for and laid out as an H100's would be."""
    monkeypatch.setattr(plan, "capability_of", lambda device: (9, 0))
    monkeypatch.setattr(launch, "_card", lambda device, traced: (132, torch.zeros(1)))
    monkeypatch.setattr(bad_tables, "log_address", lambda: 0)
    yield
    plan._to_run.cache_clear()


@pytest.fixture
def model_for_kernels(as_if_on_hopper, monkeypatch):
    """The tiled model where each kernel launches, so that all above the launch runs on a CPU."""
    with ThreadPoolExecutor(1) as thread:  # within an operator, the model's vmap is switched off

        def launch_there(*arguments):
            mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
            thread.submit(mode()(_launch_the_model), *arguments).result()

        monkeypatch.setattr(launch.Launcher, "launch", launch_there)
        facts = {"tile_q": 64, "tile_k": 128, "shared_bytes": 200_000}
        monkeypatch.setattr(splitting, "facts_of", lambda spec: facts)
        monkeypatch.setattr(launch, "run", _append_in_torch)
        yield
    serving.layout.cache_clear()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each place where a call can run: on the model that stands for the kernels, and on them."""
    torch.manual_seed(0)
    request.getfixturevalue("model_for_kernels" if request.param == "cpu" else "gpu")
    with torch.device(request.param):
        yield request.param
    torch.compiler.reset()


def _launch_the_model(call, spec, *arguments):
    scale, softcap, left, right, bottom_right, *_ = call.scalars
    options = {name: getattr(call.tables, name) for name in TABLES}
    options |= {"scale": scale, "softcap": softcap}
    if "dropout" in spec.traits:
        options |= _dropout(call, dict(zip(spec.extras, arguments[-1][1], strict=True))["seed"])
    options["window"] = tuple(None if side == UNBOUNDED else side for side in (left, right))
    options["align"] = "bottom_right" if bottom_right else "top_left"
    if spec.mods:
        extras = dict(zip(spec.extras, arguments[-1][1], strict=True)) if spec.extras else {}
        options |= programs.as_functions(spec.program, [extras[name] for name in spec.captured])

    def unpacked(*tensors, side="q"):
        return [t if options[f"cu_seqlens_{side}"] is None else t[0] for t in tensors]

    qkv = *unpacked(call.q), *unpacked(call.k, call.v, side="k")

    if spec.kernel == sources.PREPROCESS:
        out, dout, lse, dlse, statistics, *_ = arguments
        floats = dlse and (ctypes.c_float * lse.numel()).from_address(dlse)
        dlse = torch.frombuffer(floats, dtype=torch.float32).view_as(lse) if dlse else 0 * lse
        call.saved = unpacked(out, lse, dlse.nan_to_num())
        sum_odo = (out.float() * dout).sum(-1).transpose(1, 2) - dlse
        statistics.zero_()[..., : lse.shape[-1]] = torch.stack([lse / math.log(2), sum_odo], 2)
    elif spec.kernel == sources.CONVERT_DQ:
        arguments[1].copy_(call.dq)
    elif spec == call.plan.forward:
        results = tiled.attention(*qkv, **options)
        for target, result in zip(arguments[3:5], results, strict=True):
            target.copy_(result)
        if call.row_max is not None:  # the head's, which some row must have
            largest = tiled.attention(*qkv, **options, return_max_logit=True)[2]
            call.row_max.copy_(largest[:, None])
    elif spec.kernel in (sources.TABLE_GRADIENT, sources.SM90_TABLE_GRADIENT):
        dout, _, shares, (_, extras) = arguments[3:]
        tables = [dict(zip(spec.extras, extras, strict=True))[name] for name in spec.captured]
        table = tables[learned.table_of(spec)].detach().float().requires_grad_()
        options |= programs.as_functions(spec.program, tables, learning=table)
        grads = tiled.attention_backward(*unpacked(dout), *qkv, *call.saved, **options)
        floats = (ctypes.c_float * table.numel()).from_address(shares.gradient)
        torch.frombuffer(floats, dtype=torch.float32).add_(grads.dcaptured[0].flatten())
    elif spec == call.plan.backward:
        *_, dout, _, _, dq, dk, dv, _, _ = arguments
        grads = tiled.attention_backward(*unpacked(dout), *qkv, *call.saved, **options)
        call.dq = grads.dq if dq is None else dq.copy_(grads.dq)
        dk.copy_(grads.dk), dv.copy_(grads.dv)
        if call.scattered is not None:
            _scatter(dk, call.scattered.dK_sum), _scatter(dv, call.scattered.dV_sum)


def _scatter(gradient, total):
    """Column `8 e + 2 l + i` of each 16 is lane `l`'s, which adds its four side by side."""
    column = torch.arange(gradient.shape[-1])
    place = column // 16 * 16 + column % 8 // 2 * 4 + column % 16 // 8 * 2 + column % 2
    total[..., place] += gradient


def _dropout(call, numbers):
    """The oracle's options for the pairs that a kernel drops, given that seed and first head."""
    seed, first_sequence, first_head = (*numbers.tolist(), 0, 0)[:3]
    rate = call.plan.options.dropout
    if not (first_sequence or first_head):
        return {"dropout": rate, "seed": seed}
    sizes = call.plan.batch, call.q.shape[2], call.q.shape[1], call.k.shape[1]
    b, h, i, j = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    kept = Dropout(rate, seed).keeps(b + first_sequence, h + first_head, i, j)
    return {"dropout": rate, "seed": None, "dropout_mask": kept}


def _append_in_torch(spec, device, lengths, tensors, n):
    """What `features.append_kv` does when every table is right. A bad position gives NaN."""

    def ints(address, count, default):
        return list((ctypes.c_int32 * count).from_address(address)) if address else default

    def row(tensor, entry, index, heads, columns):
        address, code, entry_stride, row_stride, *strides = tensor
        dtype = getattr(torch, abi.STRIDED_DTYPES[code])
        size = dtype.itemsize * (1 + (heads - 1) * strides[0] + (columns - 1) * strides[1])
        address += dtype.itemsize * (entry * entry_stride + index * row_stride)
        memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
        return memory.as_strided((heads, columns), strides)

    def tokens(count, offsets, i):
        """The sequence's rows in its entry, and how many of them are not padding."""
        bounds = ints(offsets, n.batch + 1, None)
        rows = range(*bounds[i : i + 2]) if bounds else range(count // n.batch)
        return rows, ints(n.seqused_k_new, n.batch, [len(rows)] * n.batch)[i]

    def rotated(x, position):
        if not 0 <= position < n.positions:
            return x * math.nan
        cos, sin = (row(table, 0, position, 1, n.pairs).float() for table in tensors[-2:])
        a = torch.arange(n.pairs) * (2 if n.interleaved else 1)
        b = a + (1 if n.interleaved else n.pairs)
        x[:, a], x[:, b] = x[:, a] * cos - x[:, b] * sin, x[:, b] * cos + x[:, a] * sin
        return x

    old = ints(n.cache_seqlens, n.batch, [n.pages * n.page_size] * n.batch)
    first = ints(n.rotary_seqlens, n.batch, old)
    page_table = ints(n.page_table, n.cache_rows * n.pages, None)
    for i, cache_row in enumerate(ints(n.cache_batch_idx, n.batch, range(n.batch))):
        rows, used = tokens(n.tokens, n.cu_seqlens_k_new, i)
        for place, index in enumerate(rows[:used]):
            listed, key = divmod(old[i] + place, n.page_size)
            page = page_table[cache_row * n.pages + listed] if page_table else cache_row
            for name, dim in (("k", n.dim), ("v", n.dim_v)):
                given = (getattr(tensors, name + end) for end in ("", "_cache", "_descale"))
                source, target, descale = given
                x = row(source, i, index, n.heads_kv, dim).to(torch.float32, copy=True)
                x = rotated(x, first[i] + place) if name == "k" and n.positions else x
                x = x / row(descale, i, 0, n.heads_kv, 1) if descale[0] else x
                target = row(target, page, key, n.heads_kv, dim)
                target.copy_(x.clamp(-448, 448) if target.itemsize == 1 else x)
        lengths[i] = old[i] + used
        if n.checked_rows:
            (ctypes.c_int32 * n.batch).from_address(n.checked_rows)[i] = cache_row

    for i in range(n.batch if n.queries else 0):
        rows, used = tokens(n.queries, n.cu_seqlens_q, i)
        if n.cu_seqlens_q and i == n.batch - 1:
            rows = range(rows.start, n.queries)
        for place, index in enumerate(rows):
            source, target = (row(each, i, index, n.heads_q, n.dim) for each in tensors[:2])
            x = rotated(source.to(torch.float32, copy=True), first[i] + place * n.query_step)
            target.copy_(x if place < used else torch.zeros_like(x))
