"""A pattern with its routes, which are worked out before the layers run so that none need wait."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import packing, routing
from flash_ladder.huggingface.pattern import Pattern
from flash_ladder.huggingface.routes import Route
from flash_ladder.huggingface.running import Given


@dataclass(frozen=True, eq=False)
class Prepared:
    """Only a layer knows if it is cross attention, where packing does not apply. So keep both."""

    pattern: Pattern
    """What eager attention's mask says."""
    dtype: torch.dtype
    given: Given | None
    """The model's packing arguments. None if the mask was made outside a text model's forward."""
    apart: Pattern | None
    """The same with packed sequences kept apart, or None if there are none."""
    route: Route
    """The route of self-attention."""
    objection: str | None
    """Why self-attention must be refused, if the sequences cannot be kept apart."""

    @staticmethod
    def of(pattern: Pattern, dtype: torch.dtype, given: Given | None) -> "Prepared":
        """Look for packed sequences and pick the route. This may wait for the GPU."""
        apart, objection = None, None
        try:
            apart = packing.keep_apart(pattern, given or {})
        except UnsupportedError as error:
            objection = error.args[0]
        route = routing.choose(apart or pattern, dtype)
        return Prepared(pattern, dtype, given, apart, route, objection)

    @property
    def is_packed(self) -> bool:
        """Whether the model's arguments show packed sequences."""
        return self.apart is not None or self.objection is not None

    def rows(self, start: int, stop: int) -> "Prepared":
        """Return the same for the queries from `start` to `stop`."""
        if (start, stop) == (0, self.pattern.shape[1]):
            return self
        pattern, apart = self.pattern.rows(start, stop), self.apart and self.apart.rows(start, stop)
        route = routing.choose(apart or pattern, self.dtype)
        return replace(self, pattern=pattern, apart=apart, route=route)

    def to(self, device: torch.device) -> "Prepared":
        """Return the same on another device, for a model whose layers are spread over several."""
        return _moved(self, device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, (Prepared, Pattern, Route)):
        return replace(value, **_moved(vars(value), device))
    return device if isinstance(value, torch.device) else value
