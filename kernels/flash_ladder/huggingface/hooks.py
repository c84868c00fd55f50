"""Reach a model itself, which transformers shows neither to a mask function nor to attention."""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

import torch

from flash_ladder.huggingface import refusals

# transformers takes any name with "flash" in it for FlashAttention, and tries to import that.
KERNELS, ORACLE = "ladder", "ladder_oracle"
PACKING_ARGUMENTS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")

_running: ContextVar[dict[str, Any] | None] = ContextVar("packing_arguments", default=None)


@functools.cache
def install() -> None:
    """Prepare each model that is given one of our names, when it is built or later.

    transformers has no hook for that, so this wraps the method that vets the name.
    """
    from transformers import PreTrainedModel

    vet = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(vet)
    def vet_and_prepare(model: Any, *arguments: Any, **keywords: Any) -> str:
        name = vet(model, *arguments, **keywords)
        if name in (KERNELS, ORACLE):
            refusals.fill_class_tables(type(model), name)
            for part in model.modules():  # parts that share the model's config are not vetted again
                if isinstance(part, PreTrainedModel):
                    _watch(part)
        return name

    PreTrainedModel.get_correct_attn_implementation = vet_and_prepare  # type: ignore[assignment]


def packing_arguments() -> dict[str, Any]:
    """Return what the running text model was told about packing. Many do not tell their layers."""
    return _running.get() or {}


def _watch(model: Any) -> None:
    reads_text = hasattr(model.config, "vocab_size")  # positions in an image are not packing
    if reads_text and not getattr(model, "_flash_ladder_watches", False):
        model._flash_ladder_watches = True
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, always_call=True)


def _before_forward(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if model.config._attn_implementation in (KERNELS, ORACLE):  # it may have been switched back
        _remember(model, arguments, keywords)


def _after_forward(model: Any, *_: Any) -> None:
    if model.config._attn_implementation in (KERNELS, ORACLE):
        _remember(model, (), {})


@torch.compiler.disable
def _remember(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    names = inspect.signature(model.forward).parameters if len(arguments) > 1 else ()
    given = dict(zip(names, arguments, strict=False)) | keywords
    _running.set({name: given[name] for name in PACKING_ARGUMENTS if given.get(name) is not None})
