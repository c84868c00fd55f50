"""Static proofs of the `quantize` kernel, on the arguments that the host really makes.

The verifier follows no atomic, and so not the kernel as it is launched. It gets it in two forms:

- One CTA takes all the tickets in order, with the semaphores in shared memory. A wait for a later
  ticket would never end there.
- All the CTAs run one of the three steps, as they may at once between two changes of a semaphore.
"""

import math
import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import flash_ladder
from flash_ladder.runtime import quantize as host
from flash_oracle import fp8 as oracle

pytest.importorskip("sentryward")

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from flash_ladder.compiling.quantize_entry import problem_of
from flash_ladder.features import fp8, quantize, quantize_abi, row_share
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.quantize_abi import VECTOR
from flash_ladder.hardware import collectives, semaphore, smem
from flash_ladder.hardware.collectives import Cta
from flash_ladder.tools.proofs import baking, bounds, verifier
from flash_ladder.tools.proofs.baking import Buffer

pytestmark = pytest.mark.usefixtures("dsl", "as_if_on_hopper")

THREADS, STEPS = 64, 2  # so a chunk has 16 rows at dims 48 and 64, and 32 at dim 32
PATIENCE = 120
BOTH = {"smooth_k": True, "rotate": True}
NOW = SimpleNamespace(ticket=None, semaphores=None)
REAL_KERNEL = cute.jit(quantize.kernel.__wrapped__)


@pytest.fixture(autouse=True)
def small_ctas(monkeypatch):
    """With the real sizes, each of these proofs takes minutes."""
    for module in (quantize_abi, row_share, quantize):
        monkeypatch.setattr(module, "THREADS", THREADS)
    for module in (quantize_abi, quantize):
        monkeypatch.setattr(module, "STEPS", STEPS)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def tensors(rows_q, rows_k, heads=1, dim=64, dim_v=64, dtype=torch.bfloat16):
    shapes = (*rows_q, heads, dim), (*rows_k, 1, dim), (*rows_k, 1, dim_v)
    return [torch.zeros(shape, dtype=dtype) for shape in shapes]


def prepared(qkv, **options):
    """Every tensor that a call hands to the kernel, by name, and the numbers that go with them."""
    with (
        mock.patch.object(host.launch, "run") as run,
        mock.patch.object(host, "_parts", wraps=host._parts) as parts,
        mock.patch.object(host, "_sm_count", return_value=0),  # the least lag that there can be
    ):
        k_mean = flash_ladder.quantize(*qkv, **options).k_mean
    _, _, sources, targets, each, scalars = run.call_args.args
    named = dict(zip(("Q", "K", "V", "Q8", "K8", "V8"), (*sources, *targets), strict=True))
    scratch = (call.args[0] for call in parts.call_args_list)
    named |= dict(zip(("counters", "partials", "descales"), scratch, strict=True))
    named |= {name: t for name, t in {**options, "mean": k_mean}.items() if torch.is_tensor(t)}
    return named, each, scalars


def baked(body, grid, call, operands="qkv", as_floats=False):
    """Bake `body(problem)` as a kernel of `grid(problem)` CTAs."""
    named, each, scalars = call
    buffers = {
        name: Buffer(t.dtype, tuple(t.shape), t.tolist() if "seq" in name else None)
        for name, t in named.items()
    }
    for name in ("Q8", "K8", "V8") if as_floats else ():
        *front, dim = buffers[name].shape
        buffers[name] = Buffer(torch.float32, (*front, dim // 4))

    def trace(given, stream):
        def number(value, kind):
            if kind is int:
                return Int32(value)
            for name, tensor in named.items():
                if 0 <= (offset := value - tensor.data_ptr()) < tensor.nbytes:
                    return offset + (
                        Int64(0) if name == "counters" else given[name].iterator.toint()
                    )
            assert value == 0
            return Int64(0)

        def numbers(fields):
            return type(fields)(*map(number, fields, type(fields).__annotations__.values()))

        sources = [given[name] for name in "QKV"]
        targets = [cute.recast_tensor(given[f"{name}8"], cutlass.Float8E4M3FN) for name in "QKV"]
        problem = problem_of(sources, targets, list(map(numbers, each)), numbers(scalars))
        chosen = tuple(each for each in problem.operands if each.name in operands)
        problem = quantize.Problem(**vars(problem) | {"operands": chosen})
        module.kernel(problem).launch(grid=grid(problem), block=THREADS)

    module = SimpleNamespace(kernel=body)
    with (
        mock.patch.object(semaphore, "ticket", ticket),
        mock.patch.object(semaphore, "wait", wait),
        mock.patch.object(semaphore, "post", post),
        mock.patch.object(collectives, "add_one", add_one),
        mock.patch.object(ErrorLog, "report", return_value=None),  # threads may race to report
    ):
        return baking.bake(baking.Launch("sm_90a", buffers, trace, module))


def ticket(counter, tickets):
    return NOW.ticket


def add_one(address):
    old = NOW.semaphores[Int32(address) // semaphore.BYTES]
    NOW.semaphores[Int32(address) // semaphore.BYTES] = old + 1
    return old


def store(address, value):
    NOW.semaphores[Int32(address) // semaphore.BYTES] = value


@cute.jit
def post(address, value):
    if cute.arch.lane_idx() == 0:
        store(address, value)


def read(address):
    return NOW.semaphores[Int32(address) // semaphore.BYTES]


@cute.jit
def wait(address, value):
    while read(address) != value:
        cute.arch.inline_ptx("// a side effect, which keeps the loop")


def note(**values):
    vars(NOW).update(values)


@cute.kernel
def in_order(problem):
    semaphores = smem.allocate(Int32, cute.make_layout(THREADS))
    semaphores[cute.arch.thread_idx()[0]] = 0
    ctas = sum(map(problem.ctas, problem.operands))
    for number in cutlass.range(ctas, unroll=1):
        note(ticket=number, semaphores=semaphores)
        REAL_KERNEL(problem, ctas)


@cute.jit
def one_step(problem, step: Constexpr):
    cta, number = Cta.open(THREADS, VECTOR), cute.arch.block_idx()[0]
    for i in cutlass.range_constexpr(len(problem.operands)):
        operand = problem.operands[i]
        if (number >= 0) & (number < operand.chunks.count):
            chunk = operand.chunks.locate(number, problem.log)
            if cutlass.const_expr(step == "measure"):
                quantize.measure(operand, cta, chunk)
            elif cutlass.const_expr(step == "convert"):
                quantize.convert(operand, chunk, quantize.load(operand, chunk))
            elif number == chunk.group.first:
                quantize.combine(operand, cta, chunk.group)
        number -= operand.chunks.count


def by_one_cta(call, **options):
    return baked(in_order, lambda _: 1, call, **options)


def by_all_ctas(step, call, **options):
    @cute.kernel
    def kernel(problem):
        one_step(problem, step)

    return baked(kernel, lambda p: sum(each.chunks.count for each in p.operands), call, **options)


def check_races_and_bounds(launch):
    inputs = [name for name in launch.buffers if name in ("Q", "K", "V") or "seq" in name]
    return verifier.verify(bounds.guarded(launch, inputs), None, PATIENCE)


def assert_race_free(launch):
    verdict = check_races_and_bounds(launch)
    assert verdict.result == "race_free", verdict.diagnostics


def test_one_cta_gets_through_all_the_tickets():
    assert_race_free(by_one_cta(prepared(tensors((1, 3), (1, 17), heads=2), **BOTH)))


def test_fault_too_short_a_lag_waits_for_ever():
    with mock.patch.object(quantize.Problem, "lag", return_value=Int32(0)):
        launch = by_one_cta(prepared(tensors((1, 1), (1, 17))), operands="k")
    (finding,) = verifier.verify(launch, None, PATIENCE).diagnostics
    assert finding["code"] == "execution_step_budget_exceeded"


def test_fault_no_barriers():
    with mock.patch.object(cute.arch, "sync_threads", return_value=None):
        launch = by_all_ctas("measure", prepared(tensors((1, 1), (1, 1))), operands="v")
    assert check_races_and_bounds(launch).result == "potential_race"


TABLES = {
    "right": {"cu_seqlens_k": [0, 18, 19], "seqused_k": [17, 0]},
    "bad": {"cu_seqlens_k": [0, 9, 5, 2**31 - 1], "seqused_k": [10**6, 2, 3]},
}


@pytest.mark.parametrize(
    ("step", "tables"),
    [("measure", "right"), ("combine", "right"), ("convert", "right"), ("convert", "bad")],
)
def test_the_ctas_of_a_step_keep_apart_and_in_bounds(step, tables):
    """A packed K, at a dim that leaves lanes idle. `convert` loads as `measure` does."""
    tables = {name: ints(entries) for name, entries in TABLES[tables].items()}
    qkv = tensors((len(tables["seqused_k"]), 1), (20,), dim=48, dtype=torch.float16)
    assert_race_free(by_all_ctas(step, prepared(qkv, **BOTH, **tables), operands="k"))


def rotated(x, block):
    """`x @ rotation(dim) * sqrt(block)`, in operations that the verifier knows."""
    signs = [(-1) ** bin(column & column >> 1).count("1") for column in range(x.shape[-1])]
    y = torch.stack([sign * x[..., column] for column, sign in enumerate(signs)], -1)
    for bit in range(block.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << bit)
        y = torch.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return y.reshape(x.shape)


def weighed(four):
    """In place of rounding four floats into a word, which the verifier does not follow."""
    return four[0] + 3 * four[1] + 9 * four[2] + 27 * four[3]


@pytest.mark.parametrize(("dim", "block"), [(48, 16), (64, 64)])
def test_convert_takes_off_the_mean_and_rotates_as_the_oracle_does(dim, block):
    identity, shrink = torch.eye(dim, dtype=torch.float64), block**-0.5
    torch.testing.assert_close(rotated(identity, block) / math.sqrt(block), oracle.rotation(dim))

    def converted(K, mean, descales):
        x = rotated((K.float() - mean) * (shrink / descales[1, 0, 0]), block)
        return weighed([x[..., i::4] for i in range(4)])

    call = prepared(tensors((1, 1), (1, 1), dim=dim), **BOTH)
    with (
        mock.patch.object(fp8, "packed", lambda four: weighed(four).bitcast(Int32)),
        mock.patch.object(cute.arch, "popc", lambda n: sum(n >> bit & 1 for bit in range(8))),
    ):
        launch = by_all_ctas("convert", call, operands="k", as_floats=True)
    assert_verified(launch, converted, "K8")


def assert_verified(launch, function, *outputs, unused=()):
    verdict = verifier.verify(launch, verifier.Formula(function, outputs, unused=unused), PATIENCE)
    assert verdict.result == "verified", verdict.diagnostics


def test_measure_sums_the_columns():
    """The peaks are left out: the verifier finds no match for them."""

    def measured(K):
        k = K[0, :, 0].float()
        return torch.cat([k[0] + k[32] + k[1:32].sum(0), k.new_zeros(3)])  # as it groups them

    call = prepared(tensors((1, 1), (1, 33), dim=16, dim_v=16), **BOTH)
    with mock.patch.object(quantize, "peak_of", return_value=Float32(0)):
        launch = by_all_ctas("measure", call)
    assert_verified(launch, measured, "partials", unused=("Q", "V"))


def test_combine_finds_the_mean_and_the_descales():
    """With sums for maxima, which the verifier cannot match, and without the special cases.

    A sum counts a value as often as the maximum meets it. Thread 0 hears from warp 0 twice, by
    shuffles and through shared memory, and from warp 1 once. Each of their lanes has the mean's.
    """

    def combined(partials):
        mean = (partials[:16] + partials[16:32]) / 65
        q, k, v = (2 * sum(partials[a:b]) for a, b in ((32, 33), (33, 35), (35, 37)))
        k = k + 3 * 32 * (mean[:8].abs().sum(0) + mean[8:].abs().sum(0))
        descales = torch.stack([q * 0.25, k * 0.25, v]) / 448 + 2.0**-126
        return descales.reshape(3, 1, 1), mean.reshape(1, 1, 16)

    call = prepared(tensors((1, 1), (1, 65), dim=16, dim_v=16), **BOTH)
    with (
        mock.patch.object(quantize, "larger", operator.add),
        mock.patch.object(collectives, "larger", operator.add),
        mock.patch.object(quantize, "guarded", lambda descale, *_: descale),
    ):
        launch = by_all_ctas("combine", call)
    assert_verified(launch, combined, "descales", "mean")
