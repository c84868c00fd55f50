"""Measure the fp8 kernels' accuracy on a GPU, on the inputs that `fp8_tables` gives the models."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import flash_ladder
import flash_oracle
from flash_ladder import ladder
from flash_ladder.tools import machine, results
from flash_oracle import fp8
from fp8_tables import INPUTS, cosine, gaussian, in_e4m3

STAGES = ("sm90_fwd_fp8", "sm120_fwd_fp8", "sm120_fwd_mxfp8")


def cosines(stage: ladder.Stage, **options: Any) -> dict[str, float]:
    found = {}
    for name, outliers in INPUTS.items():
        q, k, v = (x.cuda() for x in gaussian(queries=64, keys=4096, heads_kv=2, outliers=outliers))
        (k8, k_descale), (v8, v_descale) = fp8.quantize_kv(k), fp8.quantize_kv(v)
        descales: dict[str, Any] = {"k_descale": k_descale, "v_descale": v_descale}
        out, _ = flash_ladder.attention(q, k8, v8, stage.name, stand_in=True, **descales, **options)
        for cache, (exact, _) in (
            ("the same e4m3", flash_oracle.attention(q, k8, v8, **descales)),
            ("the unquantized", flash_oracle.attention(q, k, v)),
        ):
            found[f"{name}; {cache} cache"] = cosine(out.double(), exact.double())
    return found


def errors_by_length(stage: ladder.Stage) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for spread, keys in itertools.product((1, 0.003), (512, 8192, 131072)):
        q, k, v = (x.cuda() for x in gaussian(queries=8, keys=keys, heads_kv=1))
        (q, k, v), descales = in_e4m3(q * spread, k, v + 1)
        exact, _ = flash_oracle.attention(q, k, v, **descales)
        out, _ = flash_ladder.attention(q, k, v, stage.name, **descales)
        found.setdefault(str(spread), {})[str(keys)] = float((out - exact).norm() / exact.norm())
    return found


def measure(stage: ladder.Stage) -> results.Record:
    if not stage.serves:
        return {"errors_by_length": errors_by_length(stage)}
    record = {"cosines": cosines(stage)}
    if stage.block_scaled:
        record["cosines_with_quantize_q"] = cosines(stage, quantize_q=True)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/fp8.json")
    args = parser.parse_args()
    stages = [stage for stage in machine.stages([], stand_in=True) if stage.name in STAGES]
    records = {stage: measure(stage) for stage in stages}
    print(results.dumps(results.stamped(records)), end="")
    if args.record:
        results.update(args.record / "fp8.json", records)


if __name__ == "__main__":
    main()
