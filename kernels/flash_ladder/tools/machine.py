"""What this machine has."""

import datetime
from collections.abc import Sequence

import torch

from flash_ladder import cards, ladder
from flash_ladder.compiling import bundle, cache
from flash_ladder.errors import UnsupportedError


def why_not(stage: ladder.Stage, stand_in: bool = False) -> str | None:
    """Why the stage cannot run here, if it cannot. With `stand_in`, not even as one."""
    if not torch.cuda.is_available():
        return "torch sees no CUDA GPU"
    if not stage.runs_on(torch.cuda.get_device_capability(), stand_in):
        return f"{stage.name} needs {stage.arch}, and this is an {torch.cuda.get_device_name()}"
    return None


def stands_in(stage: ladder.Stage) -> bool:
    return torch.cuda.is_available() and stage.stands_in_on(torch.cuda.get_device_capability())


def stages(names: Sequence[str], stand_in: bool = False) -> list[ladder.Stage]:
    """The named stages, which must all run here, or else every stage that does."""
    wanted = [ladder.find(name) for name in names]
    able = wanted or [s for s in ladder.STAGES.values() if why_not(s, stand_in) is None]
    for stage in able or ladder.STAGES.values():
        if reason := why_not(stage, stand_in):
            raise UnsupportedError(f"this command runs kernels, but {reason}")
    return able


def describe() -> dict[str, str]:
    source = bundle.in_use()
    return {
        "card": torch.cuda.get_device_name(),
        "arch": cards.arch_of(torch.cuda.get_device_capability()),
        "date": datetime.date.today().isoformat(),
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "cudnn": str(torch.backends.cudnn.version()),
        **(source.toolchain if source else cache.toolchain() or {}),
    }
