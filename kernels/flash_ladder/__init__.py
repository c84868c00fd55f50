"""Attention kernels in CuTe DSL, one idea at a time.

The names below, `mods`, `ring`, `compat` and `huggingface` are public. The other modules are there
to be read, and may change.
"""

from flash_ladder.compiling import snapshot  # noqa: F401 (every later import goes through it)

# isort: split
from flash_ladder import mods
from flash_ladder.api import Choice, attention, explain
from flash_ladder.errors import BadTableError, KernelUnavailableError, UnsupportedError
from flash_ladder.runtime.append import append_kv
from flash_ladder.runtime.bad_tables import raise_bad_tables
from flash_ladder.runtime.quantize import quantize

__all__ = [
    "BadTableError",
    "Choice",
    "KernelUnavailableError",
    "UnsupportedError",
    "append_kv",
    "attention",
    "explain",
    "mods",
    "quantize",
    "raise_bad_tables",
]
