"""Compile a stage with probes, which note the clock before and after each wait and each GEMM.

The stages know nothing of this. While one is compiled here, the functions in `PROBED` are wrapped,
so a kernel that is compiled anywhere else has no trace of a probe.

Only the first lane of each warp of the first CTA writes. A counter of records would take a register
through every loop, so the clock itself picks each record's place in that warp's ring.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from cutlass import Int32, Int64, Uint32, cute

from flash_ladder import ladder
from flash_ladder.abi import Spec
from flash_ladder.common import epilogue, gradients
from flash_ladder.common.problem import Accumulator
from flash_ladder.common.softmax import Softmax
from flash_ladder.compiling import compiler
from flash_ladder.features import split_kv
from flash_ladder.hardware import fragments, mbarrier, mma, semaphore, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.row_gather import GatherChannel
from flash_ladder.sm90 import backward, forward
from flash_ladder.sm90.dq_reduce import DQReduce

_WARPS, _RECORD_BYTES = 32, 16
LAP = 2**22
"""A warp's ring has a byte for each of this many cycles. Of a longer CTA, the last are kept."""
RING = (_WARPS, LAP // _RECORD_BYTES, 4)
"""The shape of the int32 records: a site's number from 1, two clocks, and padding."""

BARRIER = "barrier"
"""A warp runs on past such a barrier until it next touches memory, so a probe misses the wait."""

PROBED: dict[str, list[tuple[object, str]]] = {
    "wait": [(cute.arch, "mbarrier_wait"), (mbarrier, "wait"), (semaphore, "wait")],
    BARRIER: [(cute.arch, "barrier"), (cute.arch, "sync_threads"), (Loader, "finish")],
    "wait for a GEMM": [(wgmma, "wait")],
    "GEMM": [(wgmma, "gemm"), (mma, "gemm")],
    "load": [(Channel, "fill"), (GatherChannel, "fill"), (Loader, "start"), (Loader, "copy")],
    "softmax": [
        *((Softmax, name) for name in ("step", "rescale")),
        *((gradients, name) for name in ("probabilities", "softmax_backward")),
        *((fragments, name) for name in ("convert", "rounded")),
    ],
    "store": [
        *((module, "store") for module in (forward, backward, epilogue, split_kv)),
        (DQReduce, "send"),
        (Accumulator, "add"),
        (backward.Exchange, "share"),
    ],
}

_PACKAGE = Path(ladder.__file__).parent
_STAGE_FILES = {str(_PACKAGE / stage.file) for stage in ladder.STAGES.values()}


class Site(NamedTuple):
    """A place in a stage's source that has a probe."""

    kind: str
    call: str
    line: str


def build(spec: Spec, ring_address: int, folder: Path) -> list[Site]:
    """Write the probed kernel's files, as `compiler.build` does. The address is compiled in."""
    assert ring_address % LAP == 0, "a probe takes one instruction to find its place"
    probes = _Probes(ring_address)
    with contextlib.ExitStack() as stack:
        for kind, functions in PROBED.items():
            for owner, name in functions:
                probed = probes.around(getattr(owner, name), name, kind)
                stack.enter_context(mock.patch.object(owner, name, probed))
        compiler.build(compiler.configure(spec), folder)
    return probes.sites


class _Probes:
    def __init__(self, ring_address: int) -> None:
        self.ring_address = ring_address
        self.sites: list[Site] = []
        self.is_inside = False

    def around(self, function: Callable[..., Any], name: str, kind: str) -> Callable[..., Any]:
        def probed(*arguments: Any, **keywords: Any) -> Any:
            if self.is_inside or (place := _place_in_stage(name)) is None:
                return function(*arguments, **keywords)
            self.sites.append(Site(kind, *place))
            self.is_inside, start = True, cute.arch.clock()
            result = function(*arguments, **keywords)
            self._write(len(self.sites), start, cute.arch.clock())
            self.is_inside = False
            return result

        return probed

    def _write(self, site: int, start: Int32, end: Int32) -> None:
        thread = cute.arch.thread_idx()[0]
        my_ring = self.ring_address + Int64(LAP * (thread >> 5))
        address = my_ring | Int64(Uint32(end & LAP - _RECORD_BYTES))
        cute.arch.inline_ptx(
            "st.global.v4.b32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r3}};",
            read_only_args=[address, Int32(site), start, end],
            predicate=(thread & 31 | sum(cute.arch.block_idx())) == 0,
        )


def _place_in_stage(name: str) -> tuple[str, str] | None:
    """The call in a stage's own file that has led to the function `name`, and its file and line."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file in _STAGE_FILES:
            calls = _calls_in(file).get(number, {})
            call = calls.get(name) or linecache.getline(file, number).strip()
            return call, f"{Path(file).relative_to(_PACKAGE)}:{number}"
        if file.startswith(str(_PACKAGE)) and file != __file__:
            name = frame.f_code.co_name
    return None


@functools.cache
def _calls_in(file: str) -> dict[int, dict[str, str]]:
    """The text of each method's or module's call, by its line and the function's name."""
    calls: dict[int, dict[str, str]] = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            calls.setdefault(node.lineno, {})[node.func.attr] = ast.unparse(node)
    return calls
