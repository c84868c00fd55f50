"""Import the function that a command line names, and wrap it in an adapter."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import adapters
from .conformance.calling import FAILURES

_SIBLINGS = ("flash_attn_varlen_func", "flash_attn_with_kvcache")
# Each adapter, and the other functions that it takes from the same module if they are there.
ADAPTERS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "sdpa": (adapters.sdpa, ()),
    "flex": (adapters.flex, ()),
    "fa2": (adapters.flash_attention_2, _SIBLINGS),
    "fa3": (adapters.flash_attention_3, _SIBLINGS),
    "fa4": (adapters.flash_attention_4, _SIBLINGS[:1]),
    "flashinfer": (adapters.flashinfer, ()),
}


def load(target: str, adapter: str | None) -> Callable[..., Any]:
    """`target` is `MODULE:FUNCTION` or `FILE.py:FUNCTION`, and `adapter` a name in `ADAPTERS`."""
    module_name, _, function_name = target.rpartition(":")
    if not module_name or not function_name:
        raise ValueError(f"{target!r} must be MODULE:FUNCTION, such as my_kernels:attention")
    path = Path(module_name)
    folder, module_name = (path.parent, path.stem) if path.suffix == ".py" else ("", module_name)
    sys.path.insert(0, str(Path(folder).resolve()))
    try:
        module = importlib.import_module(module_name)
        function: Any = functools.reduce(getattr, function_name.split("."), module)
    except FAILURES as error:  # importing runs their code, which may raise anything
        raise ValueError(f"cannot load {target}: {type(error).__name__}: {error}") from error
    if adapter is None:
        return function
    wrap, siblings = ADAPTERS[adapter]
    return wrap(function, *(getattr(module, name, None) for name in siblings))
