"""How `torch.func.vmap` maps the operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ladder.runtime.options import NO_TABLES, unflatten


def vmap_rule(operator: Callable[..., Sequence[Tensor]], batched: int) -> Callable[..., Any]:
    """A rule for an operator whose results, and first `batched` arguments, have a batch mode."""

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size, given = info.batch_size, list(zip(arguments, dims, strict=False))
        rest = arguments[batched:]
        tables, options = unflatten(rest)
        # Tables and mods number the sequences, so with those each sample is a call of its own.
        if options.mods or tables is not NO_TABLES:
            calls = [operator(*(_sample(x, dim, i) for x, dim in given)) for i in range(size)]
            results = tuple(map(torch.stack, zip(*calls, strict=True)))
        else:
            stacked = [_in_front(x, dim, size) for x, dim in given[:batched]]
            folded = operator(*(x if x is None else x.flatten(0, 1) for x in stacked), *rest)
            batch = stacked[0].shape[1]
            results = tuple(x.unflatten(0, (size, batch if x.ndim > 1 else 0)) for x in folded)
        return results, (0,) * len(results)

    return rule


def _sample(argument: Any, dim: Any, index: int) -> Any:
    if dim is None:
        return argument
    if isinstance(argument, list):
        return [_sample(each, its_dim, index) for each, its_dim in zip(argument, dim, strict=True)]
    return argument.select(dim, index)


def _in_front(tensor: Any, dim: int | None, size: int) -> Any:
    """The tensor with its mapped mode first. One that has none is repeated."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
