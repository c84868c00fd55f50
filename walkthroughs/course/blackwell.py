"""The SM100 stages' schedules, read from their source and put in the timing model's terms.

The cycles are those of dim 128, from a B200's published rates: an SM's tensor cores do
8,192 FLOPs a cycle, and it takes 16 exponentials. The other costs are guesses. The model gives
every exponential to that unit, and so leaves out the forward's polynomial.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from types import SimpleNamespace

from course import compiled, schedule, source
from course.schedule import Call
from course.timing_model import Signal, Start, Step, Wait
from flash_ladder.common.config import Config
from flash_ladder.sm100.backward import part_width
from flash_ladder.sm100.tmem_map import LANES

_SCORES = 128 * 128
GEMM_CYCLES, EXP_CYCLES = 2 * _SCORES * 128 // 8192, _SCORES // 16
_CHANNELS = ("Q", "K", "V", "keys", "dO", "statistics")
_UNTIMED = (
    # Setting up, and working out places and views.
    *("Signal.open", "Softmax.start", "start_softmax", "maps.open", "tmem_map.one_tile"),
    *("tensor_cores.allocate", "tensor_cores.row_block_of", "cores.free", "smem.allocate"),
    *("smem.swizzled", "block_idx", "warp_idx", "replace", "range", "map", "zip", "part_width"),
    *("scheduler.tile", "tile.keys", "tile.block_range", "keys.start", "keys.is_partial"),
    *("q_blocks.at", "q.coord", "statistics.coord", "scores.at", "scores_by_key", "dQ_sum.at"),
    *("dQ.blocks", "dQ.count", "toint", "Q.tiles", "rows_of", "transposed", "cute.local_tile"),
    *("afresh", "each.at", "min"),
    # Copies, fences and arithmetic that are small beside the exponentials.
    *("cores.load", "cores.store", "copy.store", "dS.store", "dQ.stage", "publish"),
    *("row_scales.write", "row_scales.read", "fragments.rounded", "LSE", "sum_OdO"),
    *("transposed_mask.apply", "gradients.dropped", "times_slope"),
    # The one stage that has this barrier is drawn as a single role, which has nobody to wait for.
    "sync_threads",
    # The backward's epilogue, which comes after all that its timeline shows.
    *("gradients.store_dK", "gradients.store_dV"),
)


def roles(stage: str, tiles: int, work_tiles: int = 1) -> dict[str, list[Step]]:
    """One CTA of a stage, which takes that many work tiles, each of that many streamed tiles."""
    cfg = compiled.config(stage)
    calls: dict[str, list[Call]] = defaultdict(list)
    for t in range(work_tiles):
        work = SimpleNamespace(steps=tiles, t=t, n=t * tiles)
        for role, made in _calls(stage, cfg, work).items():
            calls[role] += made
    givers = defaultdict(set)
    for role, made in calls.items():
        for barrier in filter(None, map(_arrives_on, made)):
            givers[barrier].add(role)
    return {role: list(_steps(role, made, givers, cfg)) for role, made in calls.items()}


def _calls(stage: str, cfg: Config, work: SimpleNamespace) -> dict[str, list[Call]]:
    module, shared = source.module_of(stage), SimpleNamespace(q_tiles=cfg.tile_q // LANES)

    def of(function: str, **known: object) -> list[Call]:
        return schedule.calls(getattr(module, function), shared=shared, work=work, warp=0, **known)

    if stage == "sm100_fwd_tcgen05":
        return {"all warps": of("kernel", keys=SimpleNamespace(count=work.steps))}
    found = {"load": of("load_warp"), "MMA": of("mma_warp")}
    if stage == "sm100_bwd":
        compute = of("compute_warp", cfg=cfg, parts=cfg.tile_q // part_width(cfg))
        return found | {"compute": compute, "dQ reduce": of("reduce_warp")}
    softmax = {f"softmax {name}": of("softmax_warp", i=i) for i, name in enumerate("ab")}
    return found | softmax | {"correction": of("correction_warp")}


def _arrives_on(call: Call) -> str | None:
    """A signal's name, or a channel's for the commit that empties its slot."""
    if call.matches("commit"):
        return call.arguments[0].removeprefix("shared.").removesuffix(".barrier")
    if call.matches("release"):
        return call.arguments[1].rpartition(".")[2]
    return call.owner if call.matches("arrive") else None


def _steps(
    role: str, calls: list[Call], givers: dict[str, set[str]], cfg: Config
) -> Iterator[Step]:
    seen = Counter(rescale=1)  # step 0 has no O to rescale
    q_tiles = cfg.tile_q // LANES
    exp_cycles = EXP_CYCLES * q_tiles  # their softmaxes share the units

    def number(name: str) -> int:
        seen[name] += 1
        return seen[name] - 1

    def compute(name: str, cycles: int, calls_a_step: int = 1) -> Iterator[Step]:
        n = number(name)
        if n % calls_a_step == 0:
            yield Start("arithmetic", f"{name} {n // calls_a_step}", cycles, (role, name, n))
            yield Wait((role, name, n))

    for call in calls:
        n = call.arguments[0] if call.arguments else 0
        if barrier := _arrives_on(call):
            event = (barrier, number(f"arrivals on {barrier}"), role)
            yield Signal(event) if call.matches("arrive") else Start("tensor cores", "", 0, event)
        elif call.matches("gemm"):
            name = "dQ" if call.owner == "dQ" else str(n).removeprefix("shared.")
            step, tile = divmod(number(name), q_tiles)
            label = f"{name}{'ab'[tile] * (q_tiles > 1)} {step}"
            yield Start("tensor cores", label, GEMM_CYCLES, None)
        elif call.matches("load", "fill") and call.owner in _CHANNELS:
            ring = {"keys": 1, "Q": 2, "statistics": 2}.get(call.owner, cfg.slots)
            if n >= ring:
                yield from (Wait((call.owner, n - ring, giver)) for giver in givers[call.owner])
            label = f"{'K' if call.owner == 'keys' else call.owner} {n}"
            label, cycles = ("", 0) if call.owner == "statistics" else (label, 400)
            yield Start("TMA", label, cycles, (call.owner, "full", n))
        elif call.matches("wait", "wait_all") and call.owner in _CHANNELS:
            yield Wait((call.owner, "full", n))
        elif call.matches("wait") and givers.get(call.owner):  # a signal
            if n >= 0:  # step -1 counts as given from the start
                yield from (Wait((call.owner, n, giver)) for giver in givers[call.owner])
        elif call.matches("softmax.step", "softmax[0].step", "softmax[1].step", "probabilities"):
            yield from compute("P", exp_cycles, calls_a_step=1 if role == "all warps" else 2)
        elif call.matches("softmax_backward"):
            yield from compute("dS", exp_cycles // 2, calls_a_step=2)
        elif call.matches("forward.rescale"):
            if role != "correction":  # which has a rescale threshold, and so seldom has to
                yield from compute("rescale", exp_cycles // 2)
        elif call.matches("epilogue.store"):
            yield from compute("store", EXP_CYCLES, calls_a_step=q_tiles)
        elif call.matches("tma.add"):
            yield from compute("add", exp_cycles // 2, calls_a_step=2)
        elif not call.matches(*_UNTIMED):
            raise LookupError(
                f"the timing model does not know `{call.name}`: give it steps in "
                "`course.blackwell._steps`, or add it to `_UNTIMED` there"
            )
