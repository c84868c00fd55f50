"""A call of attention, described by numbers: what the benchmark, the proofs and `run` use."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.errors import UnsupportedError
from flash_ladder.mods import tracing
from flash_ladder.runtime import as_mods, learned, plan
from flash_ladder.runtime import options as parsing
from flash_ladder.runtime.plan import Plan
from flash_oracle.precision import E4M3

FOR_CHECKING: dict[str, Any] = {"deterministic": False, "stand_in": True}
"""Options that make the named stage itself run, wherever it can."""

KERNELS_ONLY = ("num_splits", "batch_invariant", "quantize_q")


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    dlse: Tensor | None
    options: dict[str, Any]

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def math_options(self) -> dict[str, Any]:
        """Those that the oracle takes."""
        return {name: value for name, value in self.options.items() if name not in KERNELS_ONLY}

    def with_latent_v(self) -> "Inputs":
        """The same, with K's first columns in V's place."""
        descale = {"v_descale": self.options["k_descale"]} if "k_descale" in self.options else {}
        v = self.k[..., : self.v.shape[-1]]
        return dataclasses.replace(self, v=v, options=self.options | descale)

    def traced(self) -> "Inputs":
        """For the kernels alone, with the mods traced beforehand."""
        options = dict(self.options)
        if given := {name: options.pop(name) for name in ladder.MODS if name in options}:
            options["mods"] = tracing.trace(self.q.device, **given)
        return dataclasses.replace(self, options=options)

    def parsed(self, stage: ladder.Stage) -> tuple[parsing.Tables, parsing.Options]:
        """The options for planning a check of that stage. They have no seed."""
        given = as_mods.lower(*self.qkv, FOR_CHECKING | self.options | {"seed": None})
        tables, options = parsing.parse(stage_argument(stage), given, self.q.device)
        return tables, learned.marked(options, (each.requires_grad for each in tables.captured))


Edit = Callable[[Inputs], Inputs]


def peaked(inputs: Inputs) -> Inputs:
    """A few keys carry each row, so that one wrong key shows in out."""
    return dataclasses.replace(inputs, q=4 * inputs.q)


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int = 2
    seqlen_q: int = 300
    seqlen_k: int = 300
    """With `cu_seqlens`, these two count the rows of all sequences together."""
    heads: int = 4
    heads_kv: int = 2
    head_dim: int = 64
    head_dim_v: int | None = None
    dtype: torch.dtype = torch.bfloat16
    """Q's. For e4m3, `e4m3` must be set too."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Lists among them become tensors."""
    page_size: int | None = None
    """The pages are shuffled. Sequences fill theirs, unless the options have `seqused_k`."""
    e4m3: bool = False
    """Whether K and V are quantized, with a descale of its own for each sequence and head."""
    dlse: bool = False
    """Whether the loss depends on LSE too."""
    edit: Edit | None = None
    """Changes the Gaussian, contiguous inputs into others."""
    v_by_key: bool = False
    """Whether an e4m3 V is contiguous along the sequence."""
    latent: bool = False
    """Whether V is a view of K's first columns."""
    top_k: int = 0
    """If not 0, each query lists that many keys, drawn from all of K's rows."""
    mods: "Callable[[Workload, torch.device], dict[str, Any]] | None" = None
    """Makes the options `score_mod`, `mask_mod`, `block_mask` and `bias`."""
    documents: tuple[int, ...] = ()
    """If the mods keep tokens within documents: their lengths, in each sequence."""

    def inputs(self, device: str | torch.device, seed: int = 0) -> Inputs:
        meta = torch.device(device).type == "meta"
        generator = None if meta else torch.Generator(device).manual_seed(seed)

        def gaussian(*shape: int, dtype: torch.dtype = self.wide_dtype) -> Tensor:
            if meta:  # where `randn` is many times slower
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        options = dict(self.options)
        for name, value in self.options.items():
            if isinstance(value, list):
                dtype = torch.float32 if name == "sink" else torch.int32
                options[name] = torch.tensor(value, dtype=dtype, device=device)
        rows_q = (self.seqlen_q,) if "cu_seqlens_q" in options else (self.batch, self.seqlen_q)
        rows_k = (self.seqlen_k,) if "cu_seqlens_k" in options else (self.batch, self.seqlen_k)
        if self.page_size:
            rows_k = (self.batch * self.seqlen_k // self.page_size, self.page_size)
            pages = torch.randperm(rows_k[0], dtype=torch.int32, device=device, generator=generator)
            options["page_table"] = pages.view(self.batch, -1)
            options.setdefault("seqused_k", pages.new_full((self.batch,), self.seqlen_k))

        lse_shape = (*rows_q[:-1], self.heads, self.seqlen_q)
        inputs = Inputs(
            q=gaussian(*rows_q, self.heads, self.head_dim),
            k=gaussian(*rows_k, self.heads_kv, self.head_dim),
            v=gaussian(*rows_k, self.heads_kv, self.dim_v),
            dout=gaussian(*rows_q, self.heads, self.dim_v),
            dlse=gaussian(*lse_shape, dtype=torch.float32) if self.dlse else None,
            options=options,
        )
        inputs = self.edit(inputs) if self.edit else inputs
        if self.mods:
            inputs.options.update(self.mods(self, torch.device(device)))
        if self.top_k:
            front = *rows_q, self.heads_kv
            inputs.options["key_indices"] = self._lists(front, device, generator)
        inputs = self._quantized(inputs, generator) if self.e4m3 else inputs
        return inputs.with_latent_v() if self.latent else inputs

    def _lists(self, front: tuple[int, ...], device: Any, generator: Any) -> Tensor:
        if generator is None:
            return torch.empty((*front, self.top_k), dtype=torch.int32, device=device)
        scores = torch.rand((*front, self.seqlen_k), device=device, generator=generator)
        chosen = scores.topk(min(self.top_k, self.seqlen_k)).indices.int()
        return torch.nn.functional.pad(chosen, (0, self.top_k - chosen.shape[-1]), value=-1)

    def _quantized(self, inputs: Inputs, generator: torch.Generator | None) -> Inputs:
        """Any e4m3 values and descales will do. These keep NaN, and roughly the size."""
        names = "qkv" if self.dtype == E4M3 else "kv"
        sizes = (len(names), self.batch, self.heads_kv)
        descales = (1 + torch.rand(sizes, device=inputs.q.device, generator=generator)) / 3
        options = {f"{name}_descale": each for name, each in zip(names, descales, strict=True)}
        narrow = {name: getattr(inputs, name).clamp(-224, 224).mul(2).to(E4M3) for name in names}
        if self.v_by_key:
            room = -(-self.seqlen_k // 16) * 16
            by_key = narrow["v"].new_full((self.batch, self.heads_kv, self.dim_v, room), torch.nan)
            narrow["v"] = by_key.permute(0, 3, 1, 2)[:, : self.seqlen_k].copy_(narrow["v"])
        return dataclasses.replace(inputs, **narrow, options=inputs.options | options)

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == E4M3 else self.dtype

    def widened(self, inputs: Inputs) -> tuple["Workload", Inputs]:
        """The same call in 16 bits, for what takes no e4m3. Its sequences must not be packed."""
        options, wide = dict(inputs.options), {}
        for name in "qkv":
            if (descale := options.pop(f"{name}_descale", None)) is None:
                continue
            tensor = getattr(inputs, name)
            if name != "q" and self.page_size:
                table = options["page_table"]
                descale = descale[table.flatten().argsort() // table.shape[1]]
            descale = descale.repeat_interleave(tensor.shape[2] // self.heads_kv, dim=1)
            wide[name] = (
                (tensor.float() * descale[:, None, :, None]).to(self.wide_dtype).contiguous()
            )
        twin = dataclasses.replace(self, dtype=self.wide_dtype, e4m3=False, v_by_key=False)
        inputs = dataclasses.replace(inputs, **wide, options=options)
        return twin, inputs.with_latent_v() if self.latent else inputs

    @property
    def dim_v(self) -> int:
        return self.head_dim_v or self.head_dim

    def specs(self, stage: ladder.Stage, capability: cards.Capability) -> list[Spec]:
        """The kernels that running this takes; the last is the stage's. Raises if it is refused."""
        return self.plan(stage, capability).specs

    def plan(self, stage: ladder.Stage, capability: cards.Capability) -> Plan:
        inputs = self._shapes_alone
        return plan.make(*inputs.qkv, *inputs.parsed(stage), stage.is_backward, capability)

    @functools.cached_property
    def _shapes_alone(self) -> Inputs:
        """Kept, because every stage asks about every case, and meta tensors are slow to make."""
        return dataclasses.replace(self, edit=None).inputs("meta").traced()

    def accepted_by(self, stage: ladder.Stage, capability: cards.Capability | None = None) -> bool:
        """On that card, or else on the stage's own."""
        try:
            self.specs(stage, capability or cards.capability_of(stage.arch))
        except UnsupportedError:
            return False
        return True

    @property
    def mask(self) -> parsing.Options:
        names = self.options.keys() & {"causal", "align", "window"}
        return parsing.parse(None, {name: self.options[name] for name in names})[1]

    def flops(self, backward: bool = False) -> int:
        """Those of the two GEMMs, or the backward's five, over the pairs that the mask leaves."""
        lengths = zip(
            self._lengths("q", self.seqlen_q), self._lengths("k", self.seqlen_k), strict=True
        )
        if self.documents:
            lengths = zip(*[self.documents * self.batch] * 2, strict=True)
        pairs = sum(itertools.starmap(self._visible_pairs, lengths))
        columns = 3 * self.head_dim + 2 * self.dim_v if backward else self.head_dim + self.dim_v
        return 2 * pairs * self.heads * columns

    def _lengths(self, side: str, rows: int) -> list[int]:
        offsets = self.options.get(f"cu_seqlens_{side}")
        whole = [b - a for a, b in itertools.pairwise(offsets)] if offsets else [rows] * self.batch
        return self.options.get(f"seqused_{side}", whole)

    def _visible_pairs(self, seqlen_q: int, seqlen_k: int) -> int:
        if self.top_k:
            return seqlen_q * self.top_k
        mask = self.mask
        diagonal = torch.arange(seqlen_q) + (seqlen_k - seqlen_q) * mask.bottom_right
        first, last = (
            (diagonal - mask.left).clamp(min=0),
            (diagonal + mask.right).clamp(max=seqlen_k - 1),
        )
        return int((last - first + 1).clamp(min=0).sum())


def usual_for(stage: ladder.Stage) -> dict[str, Any]:
    """The fields that make a plain workload the kind of call that a stage is for."""
    if "key_indices" in stage.accepts.options:
        return {"head_dim": 128, "top_k": 64}
    return {"head_dim": 512 if stage.accepts.leaves else 128}


def stage_argument(stage: ladder.Stage) -> str | tuple[str, str]:
    """What to pass as `stage=` to run it. A backward follows its family's top forward."""
    return (stage.partner.name, stage.name) if stage.is_backward else stage.name
