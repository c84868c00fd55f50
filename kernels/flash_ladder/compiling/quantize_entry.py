"""The entry point of `features.quantize`. See `entry`."""

from cuda.bindings.driver import CUstream
from cutlass import Float8E4M3FN, Float32, Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.compiling import entry, fake_tensors
from flash_ladder.compiling.entry import Entry, Launch
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.chunks import Chunks
from flash_ladder.features.quantize import Method, Operand, Problem
from flash_ladder.features.quantize_abi import OperandScalars, QuantizeScalars, chunk_rows
from flash_ladder.hardware.scalars import global_array


def for_quantize(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        sources: tuple, targets: tuple, each: tuple, scalars: QuantizeScalars, stream: CUstream
    ) -> None:
        launch(cfg, problem_of(sources, targets, each, scalars), stream)

    dims = cfg.spec.head_dim, cfg.spec.head_dim, cfg.spec.head_dim_v
    sources, targets = (
        tuple(fake_tensors.rows(dtype, dim) for dim in dims) for dtype in (cfg.dtype, Float8E4M3FN)
    )
    each = tuple(tuple(fake_tensors.numbers(OperandScalars)) for _ in dims)
    scalars = fake_tensors.numbers(QuantizeScalars)
    return run, [sources, targets, each, scalars, fake_tensors.stream()]


def problem_of(sources: tuple, targets: tuple, each: tuple, scalars: QuantizeScalars) -> Problem:
    """The three tuples hold Q's, K's and V's."""
    _, _, heads_kv, dim_k = sources[1].shape
    layout = cute.make_layout((2**31 - 1, dim_k), stride=(Int64(dim_k), 1))
    mean, sums = (entry.tensor_at(Float32, at, layout) for at in (scalars.k_mean, scalars.k_sums))
    method = Method(scalars.rotate, mean, sums)

    def operand(name: str, source: cute.Tensor, target: cute.Tensor, numbers: tuple) -> Operand:
        own, (entries, rows, heads, dim) = OperandScalars(*numbers), source.shape
        side, members = ("q", heads // heads_kv) if name == "q" else ("k", Int32(1))
        sizes = scalars.batch, entries, rows, heads_kv, members, own.slots
        chunks = Chunks(side, chunk_rows(dim), *sizes, own.cu_seqlens, own.seqused)
        descale, peaks = global_array(Float32, own.descale), global_array(Float32, own.peaks)
        return Operand(name, source, target, chunks, method, descale, own.semaphores, peaks)

    operands = tuple(map(operand, "qkv", sources, targets, each))
    return Problem(operands, scalars.tickets, scalars.sm_count, ErrorLog(scalars.error_log))
