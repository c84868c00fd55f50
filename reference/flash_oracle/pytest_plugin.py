"""One pytest test for each conformance case.

@pytest.mark.attention_cases(dtype=torch.bfloat16, device="cuda", families=["causal"])
def test_attention(check_attention):
    check_attention(my_attention)
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest
import torch

from .conformance import CaseResult, cases
from .conformance.calling import Attention
from .conformance.case import LEVELS

_SETTINGS = {
    "dtype": torch.bfloat16,
    "device": "cpu",
    "level": "default",
    "families": None,
    "seed": 0,
    "backward": True,
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flash-oracle")
    group.addoption("--oracle-level", choices=LEVELS, help="overrides each attention_cases marker")
    group.addoption("--oracle-seed", type=int, help="overrides each attention_cases marker")


def pytest_configure(config: pytest.Config) -> None:
    about = f"attention_cases({', '.join(_SETTINGS)}): the cases that check_attention runs"
    config.addinivalue_line("markers", about)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """The order and the ids depend on the settings alone, so xdist's workers agree on them."""
    if "check_attention" in metafunc.fixturenames:
        settings = _settings(metafunc.definition)
        chosen = cases(settings["dtype"], settings["level"], settings["families"])
        ids = [case.name for case in chosen]
        metafunc.parametrize("check_attention", chosen, ids=ids, indirect=True)


@pytest.fixture
def check_attention(request: pytest.FixtureRequest) -> Callable[[Attention], CaseResult]:
    """Checks a function on this test's case: fails with a diagnosis, or skips if it declines."""
    settings = _settings(request.node)
    case = request.param if settings["backward"] else replace(request.param, loss=None)

    def run(fn: Attention) -> CaseResult:
        result = case.run(fn, settings["dtype"], settings["device"], settings["seed"])
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "advice":
            pytest.xfail(f"advice: {result.reason}")
        return result

    return run


def _settings(node: Any) -> dict[str, Any]:
    marker = node.get_closest_marker("attention_cases")
    given = {} if marker is None else marker.kwargs
    if (marker and marker.args) or given.keys() - _SETTINGS.keys():
        raise pytest.UsageError(f"attention_cases takes only the keywords {', '.join(_SETTINGS)}")
    flags = {name: node.config.getoption(f"oracle_{name}") for name in ("level", "seed")}
    return _SETTINGS | given | {name: flag for name, flag in flags.items() if flag is not None}
