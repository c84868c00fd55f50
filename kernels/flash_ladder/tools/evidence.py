"""Which static proofs `flash-ladder run` attempts, and what it may then say of a kernel's values.

Values are "compared" if the kernel or its stand-in ran, and "proved" if proofs of them held with
all of the call's options. Anything less is "not checked". The torch model never counts.
"""

from dataclasses import replace
from typing import Any

from flash_ladder import ladder
from flash_ladder.tools import prove
from flash_ladder.tools.workload import Workload


def gather(
    stage: ladder.Stage, call: Workload, kernel_ran: bool, everything: bool
) -> dict[str, Any]:
    """The report's fields. `everything` asks for all of the stage's proofs, however slow."""
    if kernel_ran:
        proofs = {"proofs": prove.attempt_all(prove.choose([stage.name]))} if everything else {}
        return _values("compared") | proofs
    if not prove.reads(stage):
        return _values("not checked", why_not=prove.why_none(stage))
    if not prove.is_available():
        skipped = {"proofs_skipped": prove.NOT_INSTALLED}
        return _values("not checked", why_not=prove.NOT_INSTALLED) | skipped
    return _by_proof(stage, call, everything)


def _by_proof(stage: ladder.Stage, call: Workload, everything: bool) -> dict[str, Any]:
    from flash_ladder.tools.proofs import claims, values

    wanted = values.of(stage, call)
    own = [claim for claim in claims.CLAIMS.values() if claim.stage == stage.name]
    if everything:
        chosen = [*wanted.claims, *own]
    elif wanted.claims and not wanted.slow:
        chosen = wanted.claims  # a proof of values is a race check too
    else:
        chosen = [claim for claim in own if claim.quick][:1] or own[:1]
    names = list(dict.fromkeys(claim.name for claim in chosen))
    # A copy of the call holds no tensors, so it can be sent to another process.
    proofs = {"proofs": prove.attempt_all(names, call=replace(call))} if names else {}

    if not all(proof["holds"] for proof in proofs.get("proofs", [])):
        why_not = "a proof fails"
    elif not wanted.claims:
        why_not = "no proof covers all of this stage's values"
    elif wanted.left_out:
        why_not = f"no proof of them has {ladder.either(wanted.left_out)}"
    elif wanted.slow and not everything:
        why_not = "their proofs take minutes; --prove runs them"
    else:
        return _values("proved", proved_on=tuple(c.about for c in wanted.claims)) | proofs
    return _values("not checked", why_not=why_not) | proofs


def _values(
    state: str, why_not: str | None = None, proved_on: tuple[str, ...] = ()
) -> dict[str, Any]:
    return {"kernel_values": state, "why_not_checked": why_not, "values_proved_on": proved_on}
