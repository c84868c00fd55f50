"""One case of the parity suite: a `Case` of the oracle's, and what only the kernels take."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.tools.workload import Inputs, Workload
from flash_oracle.conformance import Case, storage
from flash_oracle.conformance.biases import BIASES
from flash_oracle.conformance.lists import LISTS
from flash_oracle.conformance.mods import LEARNED_MODS
from flash_oracle.conformance.recipe import STORAGE
from flash_oracle.precision import E4M3


@dataclass(frozen=True)
class ParityCase:
    name: str
    recipe: Case
    dtype: torch.dtype = torch.bfloat16
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Options that the oracle does not have, such as `num_splits`."""
    mods: Callable[[Workload, torch.device], dict[str, Any]] | None = None
    """A function from `modded`. The oracle's own mods are named in the recipe."""
    documents: tuple[int, ...] = ()
    """If the mods keep tokens within documents: their lengths, in each sequence."""

    def inputs(self, device: str | torch.device) -> Inputs:
        """The oracle builds them. A recipe that has no loss gets a Gaussian dO all the same."""
        call = replace(self.recipe, loss=self.recipe.loss or "out").build(self.dtype, device)
        options = call.options | self.options
        if "bias" in options:
            options["bias"].requires_grad_()
        if self.mods:
            options |= self.mods(self.workload, torch.device(device))
        dout = torch.empty(0) if call.dout is None else call.dout  # e4m3 has no backward
        return Inputs(call.q, call.k, call.v, dout, call.dlse, options)

    @property
    def needs_runner(self) -> bool:
        """Whether the case is more than one call and one comparison, so that `Case.run` runs it."""
        return self.recipe.order is not None or self.recipe.inputs == "masked_nan"

    def accepted_by(self, stage: ladder.Stage, capability: cards.Capability | None = None) -> bool:
        """Whether the stage takes the case on that card, or else on the stage's own."""
        if stage.is_backward and self.recipe.inputs == "masked_nan":
            return False  # the NaN reaches every gradient
        return self.workload.accepted_by(stage, capability)

    def specs(self, stage: ladder.Stage, capability: cards.Capability) -> list[Spec]:
        """The kernels that running this takes; the last is the stage's."""
        return self.workload.specs(stage, capability)

    @functools.cached_property
    def workload(self) -> Workload:
        """A call with the same sizes and options, which can be planned without building tensors."""
        case = self.recipe
        plain = (
            "causal",
            "align",
            "window",
            "scale",
            "softcap",
            "chunk",
            "dropout",
            "return_max_logit",
        )
        options = {name: value for name, value in case._changed().items() if name in plain}
        if case.sink is not None:
            options["sink"] = [0.0] * case.heads
        (rows_q, tables_q), (rows_k, tables_k) = _stored(case, "q"), _stored(case, "k")
        return Workload(
            self.name,
            batch=len(case._lengths()[0]),
            seqlen_q=rows_q,
            seqlen_k=rows_k,
            heads=case.heads,
            heads_kv=case.heads // case.group,
            head_dim=case.dim,
            head_dim_v=case.dim_v,
            dtype=self.dtype,
            options=options | tables_q | tables_k | self.options,
            page_size=case.page_size if case.layout.endswith("paged") else None,
            e4m3=case.e4m3_cache or self.dtype == E4M3,
            v_by_key=case.view == "v_by_key",
            latent=case.latent,
            top_k=_places(case),
            mods=self.mods or self._named_mods,
            documents=self.documents,
        )

    def _named_mods(self, workload: Workload, device: torch.device) -> dict[str, Any]:
        """The mods and the bias that the recipe names. What they learn has shapes but no values."""
        case, options = self.recipe, storage.mod_options(self.recipe, device)
        sides = zip(
            STORAGE[case.layout],
            (workload.seqlen_q, workload.seqlen_k),
            storage.longest(case),
            strict=True,
        )
        lengths = (rows if how in ("dense", "padded") else longest for how, rows, longest in sides)
        shape = workload.batch, workload.heads, *lengths
        table = functools.partial(torch.empty, device=device, requires_grad=True)
        if case.bias is not None:
            with torch.device("meta"):
                sizes = BIASES[case.bias](shape, torch.Generator("cpu")).shape
            options["bias"] = table(sizes, dtype=workload.wide_dtype)
        if case.learned is not None:
            options["score_mod"] = LEARNED_MODS[case.learned](table, shape)
        return options


def _places(case: Case) -> int:
    """The length of the recipe's lists of keys, or 0."""
    if case.key_indices is None:
        return 0
    return LISTS[case.key_indices](1, 1, 1, torch.Generator("cpu")).shape[-1]


def _stored(case: Case, side: str) -> tuple[int, dict[str, list[int]]]:
    """The `Workload`'s seqlen for the queries or the keys, and the tables that go with it."""
    index = "qk".index(side)
    how, lengths = STORAGE[case.layout][index], list(case._lengths()[index])
    longest = storage.longest(case)[index]
    offsets, used = f"cu_seqlens_{side}", {f"seqused_{side}": lengths}
    if how == "packed":
        return sum(lengths) + case.spare, {offsets: [0, *itertools.accumulate(lengths)]}
    if how == "packed_padded":
        starts = [0, *itertools.accumulate(length + case.spare for length in lengths)]
        return starts[-1], {offsets: starts} | used
    if how == "paged":
        return storage.pages_per_sequence(case) * case.page_size, used
    if how == "padded" and (side == "k" or len(set(lengths)) > 1):
        return longest + case.spare, used
    return longest, {}
