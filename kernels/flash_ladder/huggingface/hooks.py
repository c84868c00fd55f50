"""Reach a model itself, which transformers shows neither to a mask function nor to attention."""

import functools
import inspect
from typing import Any

from flash_ladder.huggingface import packing, refusals, running
from flash_ladder.huggingface.lazy_mask import LazyMask
from flash_ladder.huggingface.prepared import Prepared

# transformers takes any name with "flash" in it for FlashAttention, and tries to import that.
KERNELS, ORACLE = "ladder", "ladder_oracle"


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


def _watch(model: Any) -> None:
    reads_text = hasattr(model.config, "vocab_size")  # positions in an image are not packing
    if reads_text and not hasattr(model, "_flash_ladder_parameters"):
        model._flash_ladder_parameters = tuple(inspect.signature(model.forward).parameters)
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, always_call=True)


def _before_forward(
    model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if model.config._attn_implementation not in (KERNELS, ORACLE):  # it was switched back
        return None
    by_place = dict(zip(model._flash_ladder_parameters, arguments, strict=False))
    given = running.packing_among(by_place | keywords)
    running.note(given)
    if "attention_mask" not in keywords:
        return None
    return arguments, keywords | {"attention_mask": _told(keywords["attention_mask"], given)}


def _after_forward(model: Any, *_: Any) -> None:
    if model.config._attn_implementation in (KERNELS, ORACLE):
        running.note(None)


def _told(mask: Any, given: running.Given) -> Any:
    """Add the packing arguments to a mask that was made before this forward, as by `generate`."""
    if type(mask) is dict:  # a mask for each kind of layer
        return {kind: _told(each, given) for kind, each in mask.items()}
    if not isinstance(mask, LazyMask) or mask.stored is not None:
        return mask
    old = mask.prepared
    if not packing.may_show(given, old.pattern.shape):
        return mask
    if old.given is not None and all(old.given.get(name) is given[name] for name in given):
        return mask
    return LazyMask.of(Prepared.of(old.pattern, old.dtype, (old.given or {}) | given))
