"""The host's half of the gradients of a bias, and of the tensors that a `score_mod` reads.

`features.table_gradient` is the device's. All are summed in one fp32 buffer, end to end.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from flash_ladder import cards, ladder
from flash_ladder.abi import Address, GradientScalars, Spec
from flash_ladder.compiling import sources
from flash_ladder.errors import UnsupportedError
from flash_ladder.mods import program
from flash_ladder.runtime import splitting
from flash_ladder.runtime.options import Options
from flash_ladder.runtime.sizes import Sizes

_TRAITS = ("softcap", "dropout", "varlen")
_MOST_ROWS = 192  # that an SM's registers hold, in all its CTAs
_OWN_COST = 10  # in members: the time that a CTA takes to read its entries and add their gradients


def marked(options: Options, wanted: Iterable[bool]) -> Options:
    """Set `learned` from a flag for each captured tensor. One that only masks has no gradient."""
    mods = program.parse(options.mods)
    read = set(map(mods.table_of, mods.derivatives))
    tables = (table for table, is_wanted in enumerate(wanted) if is_wanted and table in read)
    return options._replace(learned=sum(1 << table for table in tables))


def sizes(captured: Sequence[Tensor], learned: int) -> list[int]:
    """How much of the buffer each captured tensor takes."""
    return [tensor.numel() if learned >> table & 1 else 0 for table, tensor in enumerate(captured)]


def split(buffer: Tensor, captured: Sequence[Tensor], learned: int) -> list[Tensor | None]:
    """Each captured tensor's gradient, or None."""
    parts = zip(captured, buffer.split(sizes(captured, learned)), strict=True)
    return [
        part.view(tensor.shape).to(tensor.dtype) if learned >> table & 1 else None
        for table, (tensor, part) in enumerate(parts)
    ]


def specs(backward: Spec, options: Options) -> tuple[Spec, ...]:
    """The kernels to launch beside that backward: one for each read of a learned table."""
    mods, found = backward.program, []
    traits = tuple(trait for trait in backward.traits if trait in _TRAITS)
    kernel = sources.table_gradient_of(ladder.STAGES[backward.kernel])
    for read, derivative in mods.derivatives.items():
        if not options.learned >> mods.table_of(read) & 1:
            continue
        if options.deterministic and not _has_entry_for_each_pair(mods, read):
            raise UnsupportedError(
                "a learned tensor's gradient is deterministic only if it has an entry for each "
                "query and key: pass it as such a bias, or set deterministic=False"
            )
        results = mods.results | {"slope": derivative}
        text = program.text_of(replace(mods, results=results, derivatives={read: derivative}))
        found.append(replace(backward, kernel=kernel, traits=traits, mods=text))
    return tuple(found)


def _has_entry_for_each_pair(mods: program.Program, read: int) -> bool:
    """Whether one thread can sum all of an entry's gradient, so that it takes a single add."""
    index = mods.index_of(read)
    return None not in index and "q_idx" in index and "kv_idx" in index


def table_of(spec: Spec) -> int:
    """The table whose gradient that kernel adds to."""
    return spec.program.table_of(*spec.program.derivatives)


def scalars(
    spec: Spec, call: Sizes, front: tuple[int, int], sm_count: int, gradient: Address, ordered: bool
) -> GradientScalars:
    """Share out the work of a call with `front = (batch, heads)`.

    If the tiles of pairs are too few to fill the card, several CTAs share a group's members, unless
    the sum must be `ordered`.
    """
    varies = spec.program.inputs_of(*spec.program.derivatives)
    groups = math.prod(size for name, size in zip("bh", front, strict=True) if name in varies)
    members, facts = math.prod(front) // groups, splitting.facts_of(spec)
    parts = math.ceil(call.queries / facts["tile_q"]), math.ceil(call.keys / facts["tile_k"])
    fitting = cards.shared_limit(spec.arch) // facts["shared_bytes"]
    ctas = sm_count * max(min(fitting, _MOST_ROWS // facts["tile_q"]), 1)
    member_parts = 1 if ordered else _member_parts(groups * math.prod(parts), members, ctas)
    return GradientScalars(gradient, groups, members, *parts, member_parts)


@functools.lru_cache(maxsize=1024)
def _member_parts(tiles: int, members: int, ctas: int) -> int:
    def time(parts: int) -> int:
        return math.ceil(tiles * parts / ctas) * (_OWN_COST + math.ceil(members / parts))

    return min(range(1, min(members, ctas) + 1), key=time)
