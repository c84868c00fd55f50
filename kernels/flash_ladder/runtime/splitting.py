"""Choose a backward's split-Q on the host. The device's half is `features.split_q`.

It tries each number of splits in a small model of the card, and takes the quickest. Time is counted
in *steps*: one tile of queries against one tile of keys. Only shapes are used, so a call always
splits in the same way on the same card, and dK and dV always get the same bits.
"""

import functools
import math

from flash_ladder import cards, ladder
from flash_ladder.abi import BackwardScalars, Spec
from flash_ladder.compiling import loader
from flash_ladder.runtime.sizes import H100_SMS, Sizes

MOST_SPLITS = 32
LEAST_STEPS = 2
_LEAST_SECTION = 8

# What other things cost, in steps.
_WORK_TILE = 3.0  # loading K and V, and storing dK and dV
_LINK = 2.5  # passing dK and dV from one split to the next
_TURN = 2.5  # passing a tile of dQ from one key tile to the next
_START = 0.35  # what a call loses for each key tile that starts behind another
_ORDERED = 0.12  # what a step takes longer if its adds are ordered
_PASSES = 0.8  # clearing a tile of dQ's accumulator, and converting it

_SPREAD = 0.03  # each further split takes this share more time, since CTAs share less in L2


@functools.lru_cache(maxsize=1024)
def choose(call: Sizes, spec: Spec, sm_count: int) -> BackwardScalars:
    """The kernel's numbers, with no addresses yet."""
    return for_tiles(call, *tiles_and_ctas(spec, sm_count))


def tiles_and_ctas(spec: Spec, sm_count: int) -> tuple[int, int, int]:
    """A kernel's `tile_q` and `tile_k`, and how many of its work tiles the card runs at once."""
    facts = facts_of(spec)
    # Registers allow at most two CTAs of a backward, or of a serving stage, on an SM.
    per_sm = max(min(cards.shared_limit(spec.arch) // facts["shared_bytes"], 2), 1)
    stage = ladder.STAGES[spec.kernel]
    if stage.accepts.leaves or stage.hardware.uses_tmem:  # one of these takes all the registers
        per_sm = 1
    return facts["tile_q"], facts["tile_k"], sm_count * per_sm // stage.ctas


@functools.cache
def facts_of(spec: Spec) -> dict[str, int]:
    """The compiled kernel's tiles and shared memory, which the host has no other way to know."""
    return loader.entry(spec).facts


def for_tiles(call: Sizes, tile_q: int, tile_k: int, ctas: int) -> BackwardScalars:
    """The same, for a kernel with these tiles, of which the card runs `ctas` CTAs at once."""
    blocks = (call.query_blocks(key, tile_q, tile_k) for key in range(0, call.keys, tile_k))
    steps = sorted((call.group * each for each in blocks), reverse=True)  # of one line's key tiles
    share = call.lines * sum(steps) / ctas
    splits, least_steps = 1, LEAST_STEPS
    may_split = _has_room(call)
    if may_split and call.is_packed:
        # The host cannot see the lengths. So it allows for a sequence of four times the mean, and
        # the kernel splits only the tiles that would take more than half of a CTA's share.
        least_steps = max(round(share / 4), 4 * LEAST_STEPS)
        splits = max(min(4 * steps[0] // least_steps, 4), 1)
    elif may_split and steps[0] > share / 8:
        choices = range(1, max(min(steps[0] // LEAST_STEPS, MOST_SPLITS), 1) + 1)
        splits = min(choices, key=lambda each: _time(steps, call.lines, each, ctas))
    # Each key tile starts this many steps behind its neighbour. A longer lead means fewer waits,
    # but more to keep in L2, which short tiles cannot afford.
    mean = sum(steps) / len(steps)
    lead = min(max(mean / 3, _TURN), 2 * _TURN)
    section = max(math.ceil(lead * ctas / mean), _LEAST_SECTION)
    return BackwardScalars(splits, least_steps, section_lines=min(section, call.lines))


def takes_few_turns(call: Sizes, head_dim: int) -> bool:
    """Whether so few key tiles add to each tile of dQ that Hopper's ordered backward is quicker.

    It saves two passes over dQ, and a launch. But its steps are slower, and its key tiles start one
    after another.
    """
    tile_q, width = (128, 64) if head_dim <= 64 else (64, 128)
    if call.is_packed:  # some sequences will be much longer than the mean
        return call.keys <= 1.5 * width
    rows = (call.queries * sixths // 6 for sixths in (1, 3, 5))
    turns = [call.key_blocks(row - row % tile_q, tile_q, 128) for row in rows]
    per_line = call.group * math.ceil(call.queries / tile_q)
    tiles = call.lines * per_line / H100_SMS  # of dQ, for each SM
    steps = max(tiles * sum(turns) / len(turns), 0 if _has_room(call) else per_line)
    steps += tiles * (max(turns) - min(turns)) / call.group  # short key tiles wait more
    lost = _ORDERED * steps + _START * (max(turns) - 1)
    return lost < _PASSES * tiles * head_dim / width + 1


def _has_room(call: Sizes) -> bool:
    """Whether the fp32 sums of dK and dV are worth their memory.

    With GQA they are small beside dQ's. Otherwise they must fit in the room of dQ itself, which is
    allocated only once they are freed.
    """
    return call.group > 1 or call.queries >= 4 * call.keys


def _time(steps: list[int], lines: int, splits: int, ctas: int) -> float:
    """About how long the card takes, if the longest work tiles start first.

    It is no less than an even share of all the work. And for each `n`, some CTA takes `n + 1` of
    the longest `n * ctas + 1` work tiles, which is what makes a last, nearly empty wave so costly.
    """
    copies = lines * splits
    tiles, extra = copies * len(steps), _WORK_TILE + _LINK * (splits - 1) / 2
    even = (lines * sum(steps) + tiles * extra) / ctas
    waves = (
        (n + 1) * (math.ceil(steps[n * ctas // copies] / splits) + extra)
        for n in range(math.ceil(tiles / ctas))[-4:]
    )
    longest = math.ceil(steps[0] / splits) + _WORK_TILE + _LINK * (splits - 1)
    return max(even, longest, *waves) * (1 + _SPREAD * (splits - 1))
