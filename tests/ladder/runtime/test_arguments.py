"""What the host passes is what the compiled kernels take.

A kernel's library checks each argument's type, shape, strides and alignment before it first calls
CUDA. So with no GPU, a right call is one that gets as far as the missing driver.
"""

import contextlib
import ctypes

import pytest
import torch

import variants
from flash_ladder import append_kv, ladder
from flash_ladder.compiling import loader
from flash_ladder.runtime import launch
from flash_ladder.tools import cases, parity
from flash_ladder.tools.workload import Workload

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the parity suite shows more")

_DEVICE_TYPE, _CUDA = 8, 2  # in a DLTensor: that field's offset, and its value
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def labelled_cuda(value):
    import tvm_ffi

    if isinstance(value, tuple):
        return tuple(map(labelled_cuda, value))
    if not torch.is_tensor(value):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + _DEVICE_TYPE).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


@pytest.fixture
def launched(dsl, as_if_on_hopper, monkeypatch):
    specs = []

    def up_to_the_driver(call, spec, *arguments):
        kernel = loader.kernel(spec)
        with pytest.raises(RuntimeError, match=r"cudaError(InsufficientDriver|NoDevice)"):
            kernel(*labelled_cuda(arguments))
        specs.append(spec)

    monkeypatch.setattr(launch.Launcher, "launch", up_to_the_driver)
    monkeypatch.setattr(parity, "poisoned", contextlib.nullcontext)
    return specs


def small_cases(stage):
    for case in cases.for_stage(stage, (9, 0)):
        sizes, view = case.workload, case.recipe.view or ""
        rows = sizes.batch * sizes.heads * max(sizes.seqlen_q, sizes.seqlen_k)
        if rows <= 2**17 and "far_apart" not in view and "window-" not in case.name:
            yield case


@pytest.mark.parametrize("which", ["covering", pytest.param("all", marks=pytest.mark.variants)])
@pytest.mark.parametrize("name", ["sm90_fwd", "sm90_fwd_fp8", "sm90_bwd", "sm120_fwd_fp8"])
def test_the_parity_suites_launches(launched, name, which):
    stage = ladder.STAGES[name]
    chosen = list(small_cases(stage))
    if which == "covering":  # the cases whose kernel `make test` compiles anyway
        chosen = [c for c in chosen if c.specs(stage, (9, 0))[-1] in variants.covering_array()]
    assert chosen
    for case in chosen:
        launched.clear()
        parity.launch(stage, case.inputs("cpu"))
        planned = case.workload.plan(stage, (9, 0))
        assert set(launched) <= set(planned.specs), f"a bundle would lack a kernel of {case.name}"
        assert planned.specs[-1] in launched or not (planned.has_queries and planned.has_keys)


def test_a_wrong_argument_does_not_get_that_far(launched, monkeypatch):
    stage, case = ladder.STAGES["sm90_fwd"], Workload("", head_dim=128)
    parity.launch(stage, case.inputs("cpu"))
    monkeypatch.setattr(launch.Launcher, "last_argument", lambda call, spec: call.scalars[1:])
    with pytest.raises(ValueError, match="Mismatched tuple size"):
        parity.launch(stage, case.inputs("cpu"))


def test_append_kvs_launch(launched, monkeypatch):
    to_the_driver = launch.Launcher.launch
    monkeypatch.setattr(launch, "run", lambda spec, _, *rest: to_the_driver(None, spec, *rest))
    (q, k, v), caches = torch.ones(3, 2, 1, 1, 64).half(), torch.ones(2, 2, 4, 1, 64)
    angles = dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(4, 8))
    append_kv(*caches.to(torch.float8_e4m3fn), k, v, 0, q=q, k_descale=2.0, **angles)
    assert [spec.kernel for spec in launched] == ["append_kv"]
