"""Where each kernel's source is: the stages', and that of the helpers which they share."""

from typing import NamedTuple

from flash_ladder import ladder

PREPROCESS, CONVERT_DQ = "bwd_preprocess", "bwd_convert_dq"
CHECK_SEQLENS, APPEND_KV = "check_seqlens", "append_kv"
TABLE_GRADIENT, SM90_TABLE_GRADIENT = "table_gradient", "sm90_table_gradient"
QUANTIZE = "quantize"

_HELPERS = {
    PREPROCESS: "common.preprocess",
    CONVERT_DQ: "common.convert_dq",
    CHECK_SEQLENS: "features.check_seqlens",
    APPEND_KV: "features.append_kv",
    TABLE_GRADIENT: "sm80.table_gradient",
    SM90_TABLE_GRADIENT: "sm90.table_gradient",
    QUANTIZE: "features.quantize",
}
_ENTRIES = {QUANTIZE: "quantize_entry"}
"""The others' are in `small_entry`, which is part of the fingerprint of each stage that has one."""


class Source(NamedTuple):
    module: str
    """Holds `launch`."""
    tiles_module: str
    tiles: str
    """The function there that turns a spec into a config."""
    entry_module: str
    entry: str
    """The function there that gives its calling convention."""


def is_helper(kernel: str) -> bool:
    return kernel in _HELPERS


def of(kernel: str) -> Source:
    if is_helper(kernel):
        module = f"flash_ladder.{_HELPERS[kernel]}"
        entries = f"flash_ladder.compiling.{_ENTRIES.get(kernel, 'small_entry')}"
        return Source(module, module, "configure", entries, f"for_{module.rpartition('.')[2]}")
    stage = ladder.STAGES[kernel]
    kind = "serving" if stage.serves else "backward" if stage.is_backward else "forward"
    tiles = f"flash_ladder.{stage.family}.tiles", stage.tiles
    return Source(stage.module, *tiles, "flash_ladder.compiling.entry", kind)


def table_gradient_of(stage: ladder.Stage) -> str:
    return SM90_TABLE_GRADIENT if stage.hardware.uses_wgmma else TABLE_GRADIENT


def helpers_of(stage: ladder.Stage) -> list[str]:
    """The small kernels that a call of that stage may launch."""
    varlen = [CHECK_SEQLENS] * bool(stage.accepts.options.intersection(ladder.VARLEN))
    learned = [table_gradient_of(stage)] * ("score_mod" in stage.accepts.options)
    return varlen + [PREPROCESS, CONVERT_DQ, *learned] * stage.is_backward
