"""A traced mod as torch functions again, for the tiled model that stands in for a kernel."""

import operator

import torch

from flash_ladder.mods.program import INPUTS

_DTYPES = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
_STEPS = {
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.truediv,
    "min": torch.minimum,
    "max": torch.maximum,
    "select": torch.where,
    "cast": lambda a: a,
}


def as_functions(program, tables, learning=None):
    """`score_mod` and `mask_mod`, for those that the program has. A block mask counts as a mask.

    With `learning`, the score's derivative by that tensor is what the program says of its one read.
    """
    tables = [table.detach() for table in tables]

    def value(place, inputs):
        op, kind, detail, places = program.steps[place]
        operands = [value(each, inputs) for each in places]
        if op == "input":
            found = inputs[detail]
        elif op == "const":
            found = torch.tensor(float(detail) if kind == "float" else int(detail))
        elif op == "read":
            found = tables[int(detail)][tuple(operands)]
        else:
            found = (_STEPS.get(op) or getattr(operator, op, None) or getattr(torch, op))(*operands)
        return found.to(_DTYPES[kind])

    def score_mod(*inputs):
        named = dict(zip(INPUTS, inputs, strict=True))
        score = value(program.results["score"], named)
        if learning is None:
            return score
        (read,) = program.derivatives
        entry = learning[tuple(value(each, named) for each in program.steps[read].operands)]
        entry = entry.where(entry.isfinite(), 0)
        return score + (entry - entry.detach()) * value(program.results["slope"], named).detach()

    masks = [place for name, place in program.results.items() if name.endswith("mask")]

    def mask_mod(*indices):
        inputs = dict(zip(INPUTS[1:], indices, strict=True))
        return value(masks[0], inputs) & value(masks[-1], inputs)

    return {
        "score_mod": score_mod if "score" in program.results else None,
        "mask_mod": mask_mod if masks else None,
    }
