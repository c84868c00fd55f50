"""Run every model type of transformers that can be shrunk, and compare it with eager attention.

    python scripts/sweep_transformers.py                  # every type, through the oracle
    python scripts/sweep_transformers.py llama gemma4     # only these
    python scripts/sweep_transformers.py --device cuda    # and check a kernel on every call

The exit status is 1 if a model differs from eager attention, or fails where eager does not.
"""

import argparse
import contextlib
import inspect
import json
import os
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from torch import Tensor

import flash_oracle
import markdown_tables
import model_hints
import tiny_models
from flash_ladder import UnsupportedError, api, huggingface

TOLERANCE = 1e-4  # of the largest output; eager attention works in fp32 and the oracle in float64
LENGTHS = [4, 1, 3, 4]  # of the packed sequences
FAULTS = ("differs", "fails")
VERDICTS = (
    *FAULTS,
    "refused",
    "partly refused",
    "matches",
    "never calls",
    "not shrunk",
    "out of time",
)

Run = Callable[[Any], list[Tensor]]


@dataclass
class Result:
    """What became of one model type. A scenario that eager attention cannot run is left out."""

    verdict: str
    scenarios: dict[str, str] = field(default_factory=dict)
    """Each outcome is "matches", or another verdict with a colon and the reason."""


def sweep(model_type: str, device: str = "cpu") -> Result:
    """Compare one model type with its eager attention, in every scenario that it takes."""
    torch.manual_seed(0)
    if not (found := _first_that_runs(model_type)):
        return Result("not shrunk")
    eager, inputs = found
    result = _compare(eager, inputs, device)
    if result.verdict != "differs":
        return result
    # A model with no norms, such as MobileBERT, magnifies fp32 rounding. A fault stays in float64.
    precise = _compare(eager.double(), inputs, device)
    is_rounding = (
        precise.verdict == "matches" and precise.scenarios.keys() == result.scenarios.keys()
    )
    return precise if is_rounding else result


def _compare(eager: Any, inputs: dict[str, Tensor], device: str) -> Result:
    attention, outcomes = CheckedAttention(device), {}
    with _registered(attention) as name:
        try:
            torch.manual_seed(0)
            ours = tiny_models.build(type(eager), eager.config, name)
        except Exception as error:
            return _judged({"building": _described(error)}, calls=0)
        _copy_weights(eager, ours)
        for scenario, run, reference in _scenarios(eager, inputs):
            if (wanted := _attempt(reference, eager)) is not None:
                outcomes[scenario] = _outcome(run, ours, wanted)
    return _judged(outcomes, attention.calls)


class CheckedAttention:
    """Answers with the oracle. Given a GPU, it also checks a kernel on the same call, in bf16.

    The model stays in fp32, because rounding would send tokens to other experts and hide faults.
    It stays on the CPU, because on a GPU one bad index in a shrunk model would end the sweep.
    """

    def __init__(self, device: str) -> None:
        self.device, self.kernel, self.calls = device, api.attention, 0

    def __call__(self, *qkv: Tensor, deterministic: bool = False, **options: Any) -> Any:
        self.calls += 1
        if self.device != "cpu":
            self.check_kernel(*qkv, **options)
        return flash_oracle.attention(*qkv, **options)

    def check_kernel(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
        q, k, v = (each.to(self.device, torch.bfloat16) for each in (q, k, v))
        options |= {n: x.to(self.device) for n, x in options.items() if isinstance(x, Tensor)}
        comparison = flash_oracle.compare(self.kernel(q, k, v, **options), q, k, v, **options)
        if not comparison.passed:
            raise AssertionError(f"the kernel differs from the oracle: {comparison}")


@contextlib.contextmanager
def _registered(attention: CheckedAttention) -> Iterator[str]:
    """Put `attention` behind the kernels' name for a while."""
    try:
        with mock.patch.object(api, "attention", attention):
            yield huggingface.register()
    finally:
        huggingface.register()


@torch.no_grad()
def _copy_weights(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Copy every parameter and buffer, the random ones that `state_dict` leaves out too."""
    tensors = dict(source.named_parameters()) | dict(source.named_buffers())
    for name, tensor in [*target.named_parameters(), *target.named_buffers()]:
        tensor.data = tensors[name].data.clone()


def _first_that_runs(model_type: str) -> tuple[Any, dict[str, Tensor]] | None:
    with contextlib.suppress(LookupError, ImportError):  # no model class, or it needs a library
        for model, inputs in tiny_models.variants(model_type):
            if _attempt(partial(_forward, inputs), model) is not None:
                return model, inputs
    return None


def _scenarios(eager: Any, inputs: dict[str, Tensor]) -> Iterator[tuple[str, Run, Run]]:
    """Yield each scenario's name, what the model runs, and what eager attention runs for it."""
    yield from _scenarios_of(eager, inputs)
    if with_images := model_hints.WITH_IMAGES.get(eager.config.model_type):
        for name, run, reference in _scenarios_of(eager, with_images(eager.config)):
            yield f"images, {name}", run, reference


def _scenarios_of(eager: Any, inputs: dict[str, Tensor]) -> Iterator[tuple[str, Run, Run]]:
    inputs = {name: x.to(eager.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    takes = inspect.signature(eager.forward).parameters
    runs: dict[str, Run] = {}
    for side, padded in _paddings(inputs, "attention_mask" in takes):
        runs[side] = partial(_forward, padded)
        if {"cache", "past_key_values"} & takes.keys():
            runs[side] = partial(_forward, padded | {"use_cache": False})
            runs[f"{side}, use_cache"] = partial(_forward, padded | {"use_cache": True})
        if "logits_to_keep" in takes and side != "right":
            runs[f"{side}, logits_to_keep"] = partial(_forward, padded | {"logits_to_keep": 4})
        if eager.can_generate() and (side != "right" or eager.config.is_encoder_decoder):
            for cache in ("dynamic", "static"):
                runs[f"{side}, {cache} cache"] = partial(_generate, padded, cache)
    yield from ((name, run, run) for name, run in runs.items())
    if inputs.keys() == {"input_ids"} and "position_ids" in takes:
        yield from _packed_scenarios(eager, inputs["input_ids"][:1])


def _paddings(inputs: dict[str, Tensor], takes_mask: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the inputs as they are, and with the last row of the batch padded on either side."""
    yield "unpadded", inputs
    names = ("input_ids", "inputs_embeds", "input_values", "input_features")
    sequence = next((inputs[name] for name in names if name in inputs), None)
    if takes_mask and sequence is not None:
        length = sequence.shape[1]
        index = torch.arange(length)
        for side, is_token in {
            "left": index >= length * 0.4,
            "right": index < length * 0.4,
        }.items():
            mask = torch.stack([index >= 0, is_token]).long()
            yield side, inputs | {"attention_mask": mask}


def _packed_scenarios(eager: Any, tokens: Tensor) -> Iterator[tuple[str, Run, Run]]:
    """Packed sequences must give what each gives alone, if only attention could mix them."""
    lengths = torch.tensor(LENGTHS)
    positions = torch.cat([torch.arange(n) for n in LENGTHS])[None]
    packed = {"input_ids": tokens, "position_ids": positions}

    def run(inputs: dict[str, Any], model: Any) -> list[Tensor]:
        return [model(**inputs)[0]]

    def alone(model: Any) -> list[Tensor]:
        parts = zip(tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True)
        return [torch.cat([model(input_ids=t, position_ids=p)[0] for t, p in parts], 1)]

    sequence = torch.repeat_interleave(lengths)
    blocks = (sequence[:, None] == sequence)[None, None]
    masks = [None, blocks.float().log(), blocks.tril().float().log()]
    apart = [partial(run, packed | {"attention_mask": mask, "use_cache": False}) for mask in masks]
    wanted = _attempt(alone, eager)
    if wanted is None or all(_outcome(each, eager, wanted) != "matches" for each in apart):
        return
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    ways: dict[str, dict[str, Any]] = {
        "packed": {"use_cache": False},
        "packed, use_cache": {"use_cache": True},
        "packed, attention_mask": {"attention_mask": torch.ones_like(tokens)},
        "packed, cu_seq_lens_q": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }
    for name, extras in ways.items():
        if _attempt(partial(run, packed | extras), eager) is not None:
            yield name, partial(run, packed | extras), lambda _: wanted


def _forward(inputs: dict[str, Any], model: Any) -> list[Tensor]:
    """Return a model's outputs, without their rows at padding."""
    output, mask = model(**inputs), inputs.get("attention_mask")
    outputs = _tensors(output)
    if mask is None:
        return outputs
    longer = torch.nn.functional.pad(mask, (0, 1), value=1)  # some models append a class token
    rows = {each.shape: each.bool() for each in (mask, longer)}
    return [each[rows.get(each.shape[:2], ...)] for each in outputs]


def _generate(inputs: dict[str, Any], cache: str, model: Any) -> list[Tensor]:
    """Return the logits of three steps. The tokens are forced, so that near ties do no harm."""
    output = model.generate(
        **{name: each for name, each in inputs.items() if name != "decoder_input_ids"},
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        decoder_start_token_id=3,
        prefix_allowed_tokens_fn=lambda row, tokens: [10 + len(tokens)],
        cache_implementation=None if cache == "dynamic" else cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return list(output.logits)


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    parts = output.values() if isinstance(output, dict) else output
    is_nested = isinstance(output, dict | list | tuple)
    return [each for part in parts for each in _tensors(part)] if is_nested else []


@torch.no_grad()
def _attempt(run: Run, eager: Any) -> list[Tensor] | None:
    """Return what eager attention gives, or None if it fails or gives nothing to compare."""
    torch.manual_seed(0)
    try:
        outputs = run(eager)
    except Exception:
        return None
    return outputs if outputs and not any(each.isnan().any() for each in outputs) else None


@torch.no_grad()
def _outcome(run: Run, model: Any, wanted: list[Tensor]) -> str:
    torch.manual_seed(0)
    try:
        errors = [_error(*pair) for pair in zip(run(model), wanted, strict=True)]
    except Exception as error:
        return _described(error)
    worst = torch.stack(errors).max()
    return "matches" if worst <= TOLERANCE else f"differs: by {worst:.2g} of the largest output"


def _error(got: Tensor, wanted: Tensor) -> Tensor:
    """Return the largest error over the largest output. Masked logits count only if they differ."""
    size = wanted.abs().where(wanted.abs() < 1e30, 0).max()
    return (got - wanted).abs().where(got != wanted, 0).max() / size.clamp(min=1e-30)


def _described(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return f"refused: {error}"
    return f"fails: {type(error).__name__}: {error}"


def _judged(outcomes: dict[str, str], calls: int) -> Result:
    kinds = {outcome.partition(":")[0] for outcome in outcomes.values()}
    if faults := [fault for fault in FAULTS if fault in kinds]:
        return Result(faults[0], outcomes)
    if "refused" in kinds:
        return Result("partly refused" if "matches" in kinds else "refused", outcomes)
    return Result("matches" if calls else "never calls", outcomes)


class _OutOfTime(BaseException):
    """Not an Exception, which the attempts to shrink a model would swallow."""


def _within(seconds: float, model_type: str, device: str) -> Result:
    def ring(*_: Any) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return sweep(model_type, device)
    except _OutOfTime:
        return Result("out of time")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main(arguments: list[str] | None = None) -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("types", nargs="*", help="model types (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="the time limit for each type")
    parser.add_argument("--json", type=Path, help="write each type's outcomes here, a line each")
    given = parser.parse_args(arguments)
    known = sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := sorted(set(given.types) - set(known)):
        parser.error(f"transformers {transformers.__version__} has no model type {unknown[0]}")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")

    verdicts, outcomes = Counter[str](), Counter[str]()
    with open(given.json or os.devnull, "w", encoding="utf-8") as record:
        for model_type in given.types or known:
            result = _within(given.seconds, model_type, given.device)
            verdicts[result.verdict] += 1
            outcomes.update(each.partition(":")[0] for each in result.scenarios.values())
            print(json.dumps({"type": model_type} | asdict(result)), file=record, flush=True)
            print(f"{model_type}: {result.verdict}", flush=True)
            for scenario, outcome in result.scenarios.items():
                if outcome != "matches":
                    print(f"    {scenario} {outcome.splitlines()[0]}")
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}, {given.device}\n")
    rows = [(each, verdicts[each], outcomes.get(each, "")) for each in VERDICTS]
    print(markdown_tables.table(["Verdict", "Model types", "Scenarios"], rows))
    return int(any(verdicts[fault] for fault in FAULTS))


if __name__ == "__main__":
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a checkpoint
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.exit(main())
