"""Pick the stage that takes a call, or say why none does."""

from collections.abc import Mapping
from itertools import takewhile
from types import MappingProxyType

from flash_ladder import cards, ladder
from flash_ladder.cards import Capability
from flash_ladder.errors import KernelUnavailableError, UnsupportedError
from flash_ladder.ladder import Needs, Stage


def fastest_first(backward: bool, decodes: bool = False) -> list[Stage]:
    """The top stages in order of preference. The serving stages come first only for decoding."""
    tops = [s for s in ladder.STAGES.values() if s.top and s.is_backward == backward]
    newest_first = sorted(tops, key=lambda s: s.hardware.oldest, reverse=True)
    stages = (s for s in newest_first if not s.block_scaled)
    return sorted(stages, key=lambda s: (s.accepts.e4m3_cache, s.serves != decodes))


def obstacle(
    stage: Stage, needs: Needs, capability: Capability | None, stand_in: bool = False
) -> str | None:
    """Why the stage cannot take the call on that card (None: on any card), if it cannot."""
    if capability is not None and not stage.runs_on(capability, stand_in):
        card = cards.arch_of(capability)
        hint = " (stand_in=True runs it there, slowly)" * stage.stands_in_on(capability)
        return f"{stage.name} needs {stage.hardware.cards}, but q is on an {card} card{hint}"
    lacking = stage.accepts.lacks(needs)
    return lacking and f"{stage.name} does not take {lacking}"


def choose(
    needs: Needs,
    capability: Capability | None,
    name: str | None,
    backward: bool,
    stand_in: bool = False,
    barred: Mapping[str, str] = MappingProxyType({}),
) -> Stage:
    """The named stage, or else the fastest that can. Only a named one may be a stand-in.

    `barred` has the stages whose kernels do not work on this card, each with the reason.
    """
    stages = _candidates(needs, backward, capability) if name is None else [ladder.find(name)]
    if stages[0].is_backward != backward:
        pair = (stages[0].name, stages[0].partner.name)[:: -1 if stages[0].is_backward else 1]
        raise ValueError(f"stage is a forward stage, or (forward, backward): try stage={pair}")
    found = {s: obstacle(s, needs, capability, stand_in and bool(name)) for s in stages}
    workers = {s: s.worker(needs).name for s in stages if found[s] is None}
    if able := [stage for stage, worker in workers.items() if worker not in barred]:
        return able[0]
    if workers:
        raise KernelUnavailableError("; ".join(barred[worker] for worker in workers.values()))
    # A stage for other dtypes is not worth a word, unless there is no other.
    near = [s for s in stages if needs.dtype in s.accepts.dtypes] or stages
    said = {str(found[s]).removeprefix(s.name): str(found[s]) for s in near}  # one for each reason
    raise UnsupportedError(f"{'; '.join(said.values())}. {_advice(needs, capability, backward)}")


def _meant_for(needs: Needs, backward: bool) -> list[Stage]:
    """The top stages in order of preference, less those that are made for another kind of call."""
    stages = [s for s in fastest_first(backward, needs.decodes) if s.accepts.is_meant_for(needs)]
    if "key_indices" in needs.options:
        return [stage for stage in stages if "key_indices" in stage.accepts.options]
    return [stage for stage in stages if stage.accepts.leaves] or stages


def _candidates(needs: Needs, backward: bool, capability: Capability | None) -> list[Stage]:
    """The top stages that this card runs, so no message lists the rest. If none, the oldest."""
    stages = _meant_for(needs, backward)
    able = [stage for stage in stages if capability is None or stage.runs_on(capability)]
    return able or [min(stages, key=lambda stage: stage.hardware.oldest)]


def _advice(needs: Needs, capability: Capability | None, backward: bool) -> str:
    by_name = [s for s in ladder.STAGES.values() if s.block_scaled and s.is_backward == backward]
    for stages in (fastest_first(backward), by_name):
        if able := [s.name for s in stages if obstacle(s, needs, capability) is None]:
            return f"Use {ladder.either(able)}."
    return "No stage can, but flash_oracle.attention can."


def reasons(
    chosen: Stage, needs: Needs, capability: Capability | None, named: str | None
) -> list[str]:
    """Why `chosen` has the call, starting with the faster stages that could not take it."""
    if named:
        label = ", as a slow stand-in" * chosen.stands_in_on(capability)
        return [f"{chosen.name} follows from stage={named!r}{label}"]
    needs = needs.for_direction(chosen.is_backward)
    best = choose(needs, capability, None, chosen.is_backward)
    faster = takewhile(lambda s: s != best, _meant_for(needs, best.is_backward))
    found = [str(obstacle(stage, needs, capability)) for stage in faster]
    found.append(f"{best.name} is the fastest stage that takes the call on this card")
    if best != chosen:
        found.append(f"{best.name} hands {best.cause_to_hand_over(needs)} over to {chosen.name}")
    return found
