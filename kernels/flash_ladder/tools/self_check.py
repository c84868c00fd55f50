"""Hold one compiled kernel against the oracle on small problems. `runtime.verdicts` runs this.

python -m flash_ladder.tools.self_check DEVICE SPEC_AS_JSON
"""

import json
import sys
from dataclasses import replace
from typing import Any

import torch

import flash_oracle
from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.compat import direct
from flash_ladder.compiling import loader
from flash_ladder.runtime import verdicts
from flash_ladder.tools import parity
from flash_ladder.tools.workload import FOR_CHECKING, Inputs, Workload, peaked, stage_argument


def workloads(spec: Spec) -> list[Workload]:
    """Problems that compile to that spec, with several tiles each way, causal and not."""
    by_trait: dict[str, dict[str, Any]] = {
        "any_scale": {"scale": -0.1},
        "softcap": {"softcap": 5.0},
        "sink": {"sink": [-1.0, 0.0, 1.0, 5.0]},
        "dropout": {"dropout": 0.25, "seed": 1},
        "return_max_logit": {"return_max_logit": True},
        "batch_invariant": {"batch_invariant": True},
        "varlen": {"seqused_q": [333, 70], "seqused_k": [129, 640]},
    }
    options = {name: v for trait in spec.traits for name, v in by_trait.get(trait, {}).items()}
    dims, dtype = (spec.head_dim, spec.head_dim_v), getattr(torch, spec.dtype)
    full = Workload("full", 2, 333, 640, 4, 2, *dims, dtype, options, edit=peaked)
    full = replace(full, e4m3="e4m3" in spec.traits, latent="latent" in spec.traits)
    full = replace(full, page_size=16 if "paged" in spec.traits else None)
    causal = replace(full, name="causal", options=options | {"causal": True})
    if not ladder.STAGES[spec.kernel].serves:
        return [full, causal]
    paged = options | {"seqused_k": [129, 640]}
    decode = replace(full, name="decode", seqlen_q=1, page_size=16, options=paged)
    if "gather" in spec.traits:  # which a card with TMA takes only for such pages
        return [replace(each, page_size=10) for each in (full, causal, decode)]
    return [full, causal, decode]


def compare(stage: ladder.Stage, inputs: Inputs) -> flash_oracle.Comparison:
    """A backward starts from the oracle's forward, so that no other stage is judged with it."""
    if not stage.is_backward:
        return parity.check(stage, inputs)
    out, lse = flash_oracle.attention(*inputs.qkv, **inputs.math_options)
    result = out.to(inputs.q.dtype), lse.float()
    with parity.poisoned():
        options = FOR_CHECKING | inputs.options
        grads = direct.backward(inputs.dout, *inputs.qkv, *result, stage_argument(stage), **options)
    return parity.judge(stage, result, grads[:3], inputs)


def main(device: str, fields: dict[str, Any]) -> str | None:
    """Returns what is wrong, if anything."""
    spec = Spec.from_fields(fields)
    stage = ladder.STAGES[spec.kernel]
    problems = {each.name: each.inputs(device) for each in workloads(spec)}
    for workload in workloads(spec):
        for needed in workload.specs(stage, cards.capability_of(spec.arch)):
            if needed == spec or needed.kernel not in ladder.STAGES:
                loader.kernel(needed)
    print(verdicts.STARTED, flush=True)
    for name, inputs in problems.items():
        if wrong := [each.name for each in compare(stage, inputs).measures if not each.passed]:
            return f"{', '.join(wrong)} came out wrong on the {name} problem"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], json.loads(sys.argv[2])))
