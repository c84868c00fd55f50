"""Join two traced mods into one, so that the caller's own can follow one of ours."""

import functools

from flash_ladder import torch_internals
from flash_ladder.mods.program import Program, Step, parse, text_of
from flash_ladder.mods.tracing import TracedMods


def join(first: TracedMods, second: TracedMods) -> TracedMods:
    """`second` gets the score that `first` gives, and a key is seen only if both let it be.

    `first` may only add to the score, and may have no block mask.
    """
    return TracedMods(_program(first.program, second.program), first.tensors + second.tensors)


@torch_internals.constant_for_dynamo
@functools.lru_cache(maxsize=1024)
def _program(first_text: str, second_text: str) -> str:
    first, second = parse(first_text), parse(second_text)
    assert first.results.keys() <= {"score", "mask"}
    steps = list(first.steps)
    places: list[int] = []  # where each of the second program's steps has gone
    for op, kind, detail, operands in second.steps:
        if (op, detail) == ("input", "score") and "score" in first.results:
            places.append(first.results["score"])
            continue
        detail = str(int(detail) + len(first.tables)) if op == "read" else detail
        places.append(len(steps))
        steps.append(Step(op, kind, detail, tuple(places[each] for each in operands)))

    results = first.results | {name: places[place] for name, place in second.results.items()}
    if "mask" in first.results and "mask" in second.results:
        steps.append(Step("and", "bool", "", (first.results["mask"], results["mask"])))
        results["mask"] = len(steps) - 1

    derivatives = {places[read]: places[place] for read, place in second.derivatives.items()}
    for read, place in first.derivatives.items():
        if "slope" in results:  # the chain rule
            steps.append(Step("mul", "float", "", (place, results["slope"])))
        derivatives[read] = len(steps) - 1 if "slope" in results else place
    tables, chunk = first.tables + second.tables, first.chunk or second.chunk
    return text_of(Program(steps, tables, results, second.blocks, derivatives, chunk))
