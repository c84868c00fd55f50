import pytest

from flash_ladder.abi import Spec
from flash_ladder.compiling import cache


@pytest.fixture
def spec():
    return Spec("sm90_fwd_wgmma", "sm_90a", "bfloat16", 64, 64)


@pytest.fixture
def builds(dsl, spec, tmp_path, monkeypatch):
    """An empty cache, and the list of specs that have been compiled into it."""
    from flash_ladder.compiling import compiler

    real, built = cache.get(spec), []

    def build(cfg, folder):
        built.append(cfg.spec)
        for suffix in ("so", "ptx", "cubin"):
            (folder / f"kernel.{suffix}").write_bytes(real.file(suffix).read_bytes())
        return real.facts

    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setenv("FLASH_LADDER_CACHE", str(tmp_path / "a cache"))
    return built
