"""Write FlashAttention-4's tape (see `fa4`) for the benchmark grid on a 132-SM Hopper card.

This patches the DSL and torch, so it runs as a process of its own: `python -m ... BUNDLE`.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from flash_ladder.tools import fa4, grid
from flash_ladder.tools.workload import Workload

SM_COUNT = 132


class Recorder:
    def __init__(self, scratch: Path, real_compile: Callable[..., Any]) -> None:
        self.scratch, self.real_compile = scratch, real_compile
        self.objects: list[Path] = []
        self.steps: list[tuple[str, tuple[Any, ...]]] = []

    def compile(self, *args: Any, **kwargs: Any) -> Callable[..., None]:
        """In place of `cute.compile`: keep the kernel, and note its launches."""
        from flash_ladder.compiling import compiler

        name = f"fa4_{len(self.objects)}"
        self.objects.append(self.scratch / f"{name}.o")
        compiler.export(self.real_compile(*args, **kwargs), self.objects[-1], name)
        return lambda *arguments: self.steps.append((name, arguments))

    def zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        """In place of `torch.zeros`: clearing an accumulator is part of the call's time."""
        tensor = torch.empty(*args, **kwargs)
        self.steps.append(("zero", (tensor,)))
        return tensor

    def cut(self, named: fa4.Tensors) -> dict[str, Any]:
        """The steps since the last cut. Each tensor becomes a view of a numbered block."""
        blocks: dict[int, int] = {}
        sizes: list[int] = []

        def freeze(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [freeze(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            storage = value.untyped_storage()
            if storage._cdata not in blocks:
                blocks[storage._cdata] = len(sizes)
                sizes.append(storage.nbytes())
            return {
                "block": blocks[storage._cdata],
                "dtype": str(value.dtype).removeprefix("torch."),
                "shape": list(value.shape),
                "strides": value.stride(),
                "offset": value.storage_offset(),
            }

        steps, self.steps = freeze(self.steps), []
        return {"steps": steps, "named": {k: freeze(v) for k, v in named.items()}, "sizes": sizes}

    def record(self, workload: Workload) -> dict[str, Any]:
        def fake(value: Any) -> Any:
            is_tensor = isinstance(value, Tensor)
            return (
                torch.empty(value.shape, dtype=value.dtype, device="cuda") if is_tensor else value
            )

        meta = workload.inputs("meta")
        with FakeTensorMode():
            options = {name: fake(value) for name, value in meta.options.items()}
            inputs = replace(meta.map(fake), options=options)
            given, saved = fa4.tensors_of(inputs), fa4.forward(inputs)
            calls = {"forward": self.cut(given | saved)}
            if not workload.page_size:
                calls["backward"] = self.cut(given | saved | fa4.backward(inputs, saved))
            return calls


def main(folder: Path) -> None:
    os.environ["CUTE_DSL_ARCH"], os.environ["FLASH_ATTENTION_ARCH"] = "sm_90a", "sm_90"
    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(SM_COUNT)
    from cutlass import cute
    from flash_attn.cute import interface

    from flash_ladder.compiling import compiler

    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(Path(scratch), cute.compile)
        with (
            mock.patch.object(cute, "compile", recorder.compile),
            mock.patch.object(torch, "zeros", recorder.zeros),
            mock.patch.object(
                interface, "is_fake_mode", return_value=False
            ),  # or it skips launches
            mock.patch.object(interface, "get_num_sms_for_selection", return_value=SM_COUNT),
        ):
            calls = {fa4.signature(case): recorder.record(case) for case in grid.COMMON}
        compiler.link(recorder.objects, folder / fa4.LIBRARY)
    tape = {"version": fa4.TAPE_VERSION, "flash-attn-4": fa4.installed_version(), "calls": calls}
    (folder / fa4.TAPE).write_text(json.dumps(tape))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
