"""The script's cases run, and give SDPA's logits. Nothing is timed here."""

import pytest

pytest.importorskip("transformers")

import measure_transformers


def test_both_implementations_do_the_same_work(device, monkeypatch):
    if device == "cpu":  # it has no clock or memory counter of a GPU's
        monkeypatch.setattr(measure_transformers, "once", lambda step: (1.0, 0.0))
    sizes = measure_transformers.Sizes(1, 4, 2, 8, 32, 2, 128, prompt=16, new_tokens=2, rounds=1)
    record = measure_transformers.measure(sizes, device)
    assert len(record) == 5
    for case in record.values():
        assert case["logits_differ_by"] < 2**-6  # four steps of bf16
        assert case["ms"].keys() == case["peak_mib"].keys() == {"ours", "sdpa"}
