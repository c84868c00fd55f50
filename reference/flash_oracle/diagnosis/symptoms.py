"""Causes that show in the look of the error, with no other call to hold it against."""

import math

import torch

from ..precision import Precision
from ..tolerance import Expected, unit
from .evidence import Evidence

_EXP_RANGE = 80  # exp overflows or vanishes in fp32 a little past this
_COARSE = 2**24  # past this, neighbouring fp32 numbers are more than 1 apart
_LOG2_RANGE = torch.finfo(torch.float32).max * math.log(2)  # times log2(e), more overflows


def symptom(evidence: Evidence) -> str | None:
    """A cause that the wrong values give away at once."""
    if evidence.name == "dsink":
        return None
    if evidence.answers[evidence.name].value.isnan().any():
        return "the right answer is NaN: a used row of the inputs holds NaN or inf"
    if evidence.only_in(evidence.places[0] < 0):
        return "unused rows are not cleared"
    values = evidence.by_row(evidence.actual[evidence.name]).double()[evidence.ratio > 1]
    if evidence.only_in(evidence.empty_rows):
        if values.isnan().any():
            return "NaN in rows that see no key"
        if evidence.name == "lse":
            return "LSE of a row that sees no key is not -inf"
        if evidence.name == "out":
            return "rows that see no key attend anyway: the mask is a finite number"
    return _not_finite(evidence, values)


def _not_finite(evidence: Evidence, values: torch.Tensor) -> str | None:
    call, nan = evidence.call, bool(values.isnan().any())
    if nan and any(t.float().isnan().any() for t in (call.q, call.k, call.v)):
        return "NaN leaks from unused memory"
    if nan and evidence.problem.scale <= 0:
        return "the mask's -inf is multiplied by a scale that is not positive"
    lse = evidence.answers["lse"].value.mT
    if evidence.of_keys or not len(values):
        return None
    overflowed, vanished = not values.isfinite().all(), ((values == 0) | ~values.isfinite()).all()
    if vanished and evidence.only_in(lse.isfinite() & (lse < -_LOG2_RANGE)):
        return "a score near the lowest number overflows when it is multiplied by log2(e)"
    if vanished and evidence.only_in((lse.abs() if overflowed else lse) > _COARSE):
        subtracted = "the row's maximum" if evidence.name in ("out", "lse") else "LSE"
        return f"{subtracted} and the score in the exponent are rounded differently"
    if overflowed and evidence.only_in(lse > _EXP_RANGE):
        return "exp overflows: the row's maximum is not subtracted"
    if vanished and evidence.only_in(lse < -_EXP_RANGE):
        return "exp underflows: the running maximum does not start at -inf"
    return None


def wrong_factor(evidence: Evidence) -> str | None:
    """A cause, if the result is the right one times a number."""
    name, problem = evidence.name, evidence.problem
    right, factor = evidence.answers[name], _best_factor(evidence, name)
    u = 0 if name == "lse" else unit(Precision.of(problem.q).result)
    if not math.isfinite(factor) or abs(factor - 1) <= u:
        return None
    if not evidence.actual[name].double().any():
        return f"{name} is all zeros"

    # The right result may have been rounded before it was multiplied.
    loose = Expected(right.value, right.slack + u * right.value.abs().nan_to_num(posinf=0))
    for cause, known in _known_factors(evidence).items():
        if known not in (0, 1) and evidence.ratios_against(name, loose.times(known)).max() <= 1:
            return cause
    varied = len(right.value.unique()) >= 8  # one or two values are a multiple of anything
    if varied and evidence.ratios_against(name, loose.times(factor)).max() <= 1:
        return f"{name} is too {'large' if factor > 1 else 'small'} by a constant factor"
    return None


def _best_factor(evidence: Evidence, name: str) -> float:
    right = evidence.answers[name]
    finite = right.value.isfinite() & right.slack.isfinite()
    values = right.value[finite]
    return float((evidence.actual[name].double()[finite] * values).sum() / values.square().sum())


def summed_narrow(evidence: Evidence, name: str) -> bool:
    """Whether the error has no bias, and is no more than rounding partial sums to 16 bits adds."""
    problem = evidence.problem
    if name not in ("out", "dq", "dk", "dv") or problem.q.itemsize > 2:
        return False
    ratio = evidence.ratios_against(name, evidence.answers[name])
    if name == "out":  # each partial result is rounded once, which seldom tips an element over
        small = ratio.max() <= 1.5 and (ratio > 1).double().mean() <= 0.01
    else:  # the running sum is rounded after each tile
        terms = problem.keys.longest if name == "dq" else problem.queries.longest * problem.group
        small = ratio.max() <= 1 + (terms // 32) ** 0.5
    unbiased = abs(_best_factor(evidence, name) - 1) <= unit(Precision.of(problem.q).result)
    return bool(small and unbiased)


def _known_factors(evidence: Evidence) -> dict[str, float]:
    name, problem = evidence.name, evidence.problem
    if name == "lse":
        return {"LSE is base 2": 1 / math.log(2)}
    factors = {f"{name} has the wrong sign": -1.0}
    if name in ("dq", "dk") and problem.scale:
        factors[f"{name} lacks the scale"] = 1 / problem.scale
        factors[f"{name} is scaled twice"] = problem.scale
        factors[f"{name} carries a factor of log2(e)"] = 1 / math.log(2)
    if evidence.of_keys:
        factors[f"{name} is averaged over the group"] = 1 / problem.group
    return factors


def coarse_lse(evidence: Evidence) -> str | None:
    """A cause, if LSE is right to 16 bits and not to 32."""
    q, lse = evidence.problem.q, evidence.actual.get("lse")
    if evidence.name != "lse" or lse is None or q.itemsize > 2:
        return None
    right, narrow = evidence.answers["lse"], Precision.of(q).result
    in_16_bits = Expected(right.value, right.bound(narrow))
    stored_narrow = lse.numel() >= 8 and torch.equal(lse.to(narrow).to(lse.dtype), lse)
    if stored_narrow and evidence.ratios_against("lse", in_16_bits).max() <= 1:
        return "LSE is rounded to 16 bits"
    return None
