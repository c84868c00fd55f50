"""Refuse, by name, the models and the layers that the kernels cannot serve."""

import functools
import sys
from typing import Any

import torch

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface.lazy_mask import LazyMask

# What some models pass that changes the result, and that no kernel takes.
_LACKING = ("sinks", "block_indices", "head_mask", "block_table")
_OWN_CODE = "the model has attention code of its own"


def refusal(name: str, reason: object) -> UnsupportedError:
    """Make the error that says why the model or layer called `name` cannot use the kernels."""
    return UnsupportedError(f'{name}: {reason}. Use attn_implementation="eager".')


def check_layer(extras: dict[str, Any], mask: Any) -> None:
    """Refuse the arguments of an attention layer that would otherwise be dropped."""
    if extras.get("output_attentions") or "attentions" in _being_recorded():
        raise UnsupportedError("output_attentions needs P, which is never stored")
    if names := [name for name in _LACKING if extras.get(name) is not None]:
        raise UnsupportedError(f"the model passes {names[0]}, which no kernel takes")
    # A top-k model turns its indices into the mask too, and eager attention follows that alone.
    if extras.get("indices") is not None and (mask is None or isinstance(mask, LazyMask)):
        raise UnsupportedError("the model passes indices, but no mask that follows them")


def check_config(config: Any) -> None:
    """Refuse a model that asks for a mask, but would never call a registered attention function."""
    if reason := _objection_to(config.__class__):
        raise refusal(config.model_type, reason)


def fill_class_tables(model_class: type, name: str) -> None:
    """Refuse the parts of a model that look up their attention class by the implementation's name.

    Their tables lack `name`, so they would raise a bare KeyError. Each gets an entry that says why.
    Only a part that reads a table is refused, so the rest of a model can still use the kernels.
    """
    for base in model_class.__mro__:
        for table in getattr(sys.modules.get(base.__module__), "__dict__", {}).values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault(name, functools.partial(_refuse_class, table["eager"]))


def _refuse_class(eager_class: type, *_: Any, **__: Any) -> None:
    raise refusal(eager_class.__name__, _OWN_CODE)


@torch_internals.constant_for_dynamo
@functools.cache
def _objection_to(config_class: type) -> str:
    """Ask the model classes that take a config class, which are in the file beside it."""
    module = sys.modules.get(config_class.__module__.replace("configuration_", "modeling_"))
    classes = [each for each in getattr(module, "__dict__", {}).values() if isinstance(each, type)]
    models: list[Any] = [c for c in classes if getattr(c, "config_class", None) is config_class]
    return "" if all(model._can_set_attn_implementation() for model in models) else _OWN_CODE


def _being_recorded() -> dict[str, Any]:
    """Return the outputs that transformers is collecting by hooks, which a layer is not told of."""
    from transformers.utils.output_capturing import _active_collector as collector

    # In a graph it keeps them in a plain attribute, since dynamo cannot trace a ContextVar.
    return (collector.global_var if torch.compiler.is_compiling() else collector.get()) or {}
