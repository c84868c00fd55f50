"""Where each kernel's source is: the stages', and that of the helpers which they share."""

from typing import NamedTuple

from flash_ladder import ladder

PREPROCESS, CONVERT_DQ = "bwd_preprocess", "bwd_convert_dq"
CHECK_SEQLENS, APPEND_KV = "clear_unused_rows", "append_to_cache"

_ENTRY = "flash_ladder.common.entry"
_HELPERS = {PREPROCESS: "preprocess", CONVERT_DQ: "convert_dq"}
_HELPERS |= {CHECK_SEQLENS: "check_seqlens", APPEND_KV: "append_kv"}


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
        module = f"flash_ladder.common.{_HELPERS[kernel]}"
        return Source(module, module, "configure", _ENTRY, entry=kernel)
    stage = ladder.STAGES[kernel]
    entry = _ENTRY, "backward" if stage.is_backward else "forward"
    if stage.serves:
        entry = "flash_ladder.sm120.entry", "serving"
    return Source(stage.module, f"flash_ladder.{stage.family}.tiles", stage.tiles, *entry)
