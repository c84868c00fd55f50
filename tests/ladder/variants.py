"""Which kernels the tests compile: `make test` a covering array, and `make variants` the rest."""

import functools
import itertools
import math

from flash_ladder import cards, ladder
from flash_ladder.compiling import sources
from flash_ladder.tools import bundling
from flash_ladder.tools.workload import usual_for

_OTHER_CARDS = {"sm100": ("sm_90a", "sm_103a"), "sm120": ("sm_80", "sm_89", "sm_90a", "sm_121a")}


@functools.cache
def specs_of(stage, arch=None):
    """The stage's own kernels and the small ones around it, for the parity suite and benchmark."""
    needed = bundling.needed([stage], cards.capability_of(arch or stage.arch))
    return [spec for spec in needed if spec.kernel == stage.name or sources.is_helper(spec.kernel)]


def plain(stage, arch=None):
    """The stage's kernel at its usual head dim with no options, in bf16 if it takes that."""
    own = (s for s in specs_of(stage, arch) if s.kernel == stage.name and s.dtype != "float16")
    usual = (
        s for s in own if s.head_dim == s.head_dim_v == usual_for(stage)["head_dim"] and not s.mods
    )
    return min(usual, key=lambda spec: ("softcap" in spec.traits, len(spec.traits)))


def every_spec():
    specs = []
    for stage in ladder.STAGES.values():
        specs += specs_of(stage)
        # The other cards, and Hopper, where these are built or stood in for.
        for arch in _OTHER_CARDS.get(stage.family, ()):
            if stage.runs_on(cards.capability_of(arch), stand_in=True):
                specs.append(plain(stage, arch))
        for arch in ("sm_86", "sm_89") if stage.family == "sm80" else ():
            # With 99 KB, the question is whether the wide tiles fit.
            own = (spec for spec in specs_of(stage, arch) if spec.kernel == stage.name)
            specs += (s for s in own if s.dtype == "bfloat16" and s.head_dim >= 128)
    return list(dict.fromkeys(specs))


def pairs_in(spec):
    """Every pair among what a kernel is compiled for.

    Head dims count by the multiple of 64 that holds them, and mods by the results that they give.
    """
    dims = spec.head_dim, spec.head_dim_v
    facts = [spec.kernel, spec.arch, spec.dtype, *spec.traits, *spec.program.results]
    facts.append(f"dims up to {64 * math.ceil(max(dims) / 64)}")
    facts += ["dims differ"] * (dims[0] != dims[1]) + ["padded"] * any(dim % 64 for dim in dims)
    return set(itertools.combinations(sorted(facts), 2))


@functools.cache
def covering_array():
    """A few specs that between them have every pair in `every_spec`, chosen greedily.

    It starts from each stage's plain kernel, which other tests and the course compile anyway.
    """
    pairs = {spec: pairs_in(spec) for spec in every_spec()}
    chosen = [plain(stage) for stage in ladder.STAGES.values()]
    missing = set().union(*pairs.values()).difference(*(pairs[spec] for spec in chosen))
    while missing:
        chosen.append(max(pairs, key=lambda spec: len(pairs[spec] & missing)))
        missing -= pairs[chosen[-1]]
    return frozenset(chosen)
