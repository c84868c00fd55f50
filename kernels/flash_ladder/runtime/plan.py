"""Check a call and decide how to run it, from shapes, dtypes and options alone."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder import cards, dispatch, ladder
from flash_ladder.abi import E4M3, Scalars, Spec, held
from flash_ladder.cards import Capability
from flash_ladder.compiling import sources
from flash_ladder.errors import UnsupportedError
from flash_ladder.mods import program
from flash_ladder.runtime import learned, requirements, shapes, splitting, verdicts
from flash_ladder.runtime.options import NO_TABLES, TABLES, Options, Tables
from flash_ladder.runtime.serving import Serving
from flash_ladder.runtime.shapes import Meta
from flash_ladder.runtime.sizes import Sizes

MOST_TMEM_SLABS = 4096  # of 256 KB each

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    options: Options
    needs: ladder.Needs
    forward: Spec
    backward: Spec | None
    """None if no gradient was asked for."""
    result_shapes: tuple[Shape, Shape]
    """The shapes of out and LSE for the caller. A spec's head dims are padded to multiples of 8."""
    batch: int
    has_queries: bool
    has_keys: bool
    """With no keys or no queries no stage is launched: tensor maps and grids cannot be empty."""
    scalars: Scalars
    """The kernel's numbers, with no addresses yet."""
    table_gradients: tuple[Spec, ...]
    """A kernel for each read of a table that is to get a gradient."""
    varlen: bool
    serving: Serving | None
    """Only for a forward stage that serves."""
    sizes: Sizes
    tmem_slabs: int
    """If not 0, TMEM needs a stand-in: for each SM, or for this many CTAs if that is more."""
    needs_room: bool
    """Whether its tensors get tensor maps on Blackwell. See `tensors.with_room`."""

    @property
    def accumulates(self) -> bool:
        return self.backward is not None and "accumulate" in self.backward.traits

    @property
    def converts(self) -> bool:
        """Whether dQ's accumulator is cleared before the backward, and converted after it."""
        return self.backward is not None and not self.backward.writes_dq

    @functools.cached_property
    def preprocess(self) -> Spec:
        return self._helper(sources.PREPROCESS, varlen=self.varlen, accumulate=self.converts)

    @functools.cached_property
    def convert_dq(self) -> Spec:
        in_fours = (
            ladder.STAGES[(self.backward or self.forward).kernel].dq is ladder.DQ.SUMMED_IN_FOURS
        )
        spec = self._helper(sources.CONVERT_DQ, varlen=self.varlen, in_fours=in_fours)
        return replace(spec, head_dim_v=spec.head_dim)

    @functools.cached_property
    def check_seqlens(self) -> Spec:
        return replace(self._helper(sources.CHECK_SEQLENS), head_dim=0, head_dim_v=0)  # takes any

    def _helper(self, kernel: str, **traits: bool) -> Spec:
        dtype = "bfloat16" if self.forward.dtype == E4M3 else self.forward.dtype  # of the results
        return replace(self.forward, kernel=kernel, dtype=dtype, traits=held(**traits), mods="")

    @property
    def specs(self) -> list[Spec]:
        """Every kernel that it launches. The last is the backward's, if there is one."""
        specs = [self.check_seqlens] * self.varlen + [self.forward]
        if self.backward:
            specs += [self.preprocess, *[self.convert_dq] * self.converts]
            specs += [*self.table_gradients, self.backward]
        return specs


def get(q: Tensor, k: Tensor, v: Tensor, tables: Tables, options: Options, backward: bool) -> Plan:
    """Plan a call that will run. It gets only kernels that work on q's card (`verdicts`)."""
    return _to_run(_describe(q, k, v, tables), _storage_of(k, v), options, backward)


def make(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Tables,
    options: Options,
    backward: bool,
    capability: Capability | None = None,
) -> Plan:
    """Plan for the card that q is on, or for the one named by `capability`."""
    return _make(_describe(q, k, v, tables), _storage_of(k, v), options, backward, capability)


def result_shapes(q: Tensor, k: Tensor, v: Tensor, tables: Tables) -> tuple[Shape, Shape]:
    """Check that the tensors belong together, and return out's and LSE's shapes. Needs no card."""
    shapes.check(*_metas(_describe(q, k, v, tables))[:4])
    return unchecked_result_shapes(q, v)


def unchecked_result_shapes(q: Meta | Tensor, v: Meta | Tensor) -> tuple[Shape, Shape]:
    if min(len(q.shape), len(v.shape)) < 3:
        raise ValueError(
            "q and v must be (batch, seqlen, heads, dim), or packed (tokens, heads, dim)"
        )
    return (*q.shape[:-1], v.shape[-1]), (*q.shape[:-3], q.shape[-2], q.shape[-3])


def has_gradient(k: Tensor, tables: Tables) -> bool:
    """No stage has a backward for a paged or an e4m3 cache."""
    return tables.page_table is None and k.dtype != torch.float8_e4m3fn


def capability_of(device: torch.device) -> Capability | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _describe(q: Tensor, k: Tensor, v: Tensor, tables: Tables) -> tuple[Any, ...]:
    three = (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)
    if tables is NO_TABLES:
        return three
    given = (*tables[:-1], *tables.captured)
    return *three, *(None if t is None else (t.shape, t.dtype, t.device) for t in given)


class Storage(NamedTuple):
    """What a plan knows of where V lies."""

    v_by_key: bool
    is_latent: bool
    """Whether it is a view of K's first columns."""


def _storage_of(k: Tensor, v: Tensor) -> Storage:
    is_alike = k.stride() == v.stride() and v.shape[-1:] < k.shape[-1:]
    is_within = is_alike and k.untyped_storage() is v.untyped_storage()
    return Storage(_is_by_key(v), is_within and k.storage_offset() == v.storage_offset())


def _is_by_key(v: Tensor) -> bool:
    """Whether it is e4m3 and contiguous along the sequence, in runs that start on 16 bytes."""
    if v.dtype != torch.float8_e4m3fn or v.ndim != 4:
        return False
    batch, row, head, column = v.stride()
    return row == 1 and not (batch | head | column | int(v.storage_offset())) & 15


def _metas(described: tuple[Any, ...]) -> tuple[Meta, Meta, Meta, dict[str, Meta], list[Meta]]:
    q, k, v, *rest = (meta and Meta(*meta) for meta in described)
    tables = {name: meta for name, meta in zip(TABLES, rest, strict=False) if meta}
    return q, k, v, tables, rest[len(TABLES) :]


def _make(
    described: tuple[Any, ...],
    storage: Storage,
    options: Options,
    backward: bool,
    capability: Capability | None,
    barred: Mapping[str, str] = MappingProxyType({}),
) -> Plan:
    """Make a plan. `barred` gives the stages that must not be picked, each with the reason."""
    q, k, v, tables, captured = _metas(described)
    batch = shapes.check(q, k, v, tables)
    capability = capability or capability_of(q.device)
    sizes = Sizes.of(q, k, tables, batch, options)
    needs = requirements.needs_of((q, k, v), tables, captured, options, batch)
    if options.backward is None:
        needs = replace(needs, few_turns=splitting.takes_few_turns(sizes, needs.head_dim))
    forward, worker = _stages(needs, capability, options, backward, barred)
    has_cache = forward.serves or "page_table" in tables
    cache = Serving.of(q, k, tables, batch, options.num_splits) if has_cache else None
    has_queries = batch * q.shape.numel() > 0
    has_keys = k.shape.numel() > 0 and (cache is None or cache.keys > 0)
    if has_queries and has_keys:
        lengths = requirements.known_lengths(q, k, tables, cache)
        shapes.check_captured(program.parse(options.mods), captured, q, lengths, batch)
    if capability is None:
        raise ValueError(
            f"q is on {q.device}, and the kernels need CUDA tensors. "
            "flash_oracle.attention runs on any device."
        )

    scale = needs.head_dim**-0.5 if options.scale is None else options.scale
    if 0 < options.softcap < max(abs(scale), 1) * requirements.LEAST_POSITIVE_SCALE:
        raise ValueError(f"softcap={options.softcap} is too small to divide by in float32")
    arch, varlen = cards.arch_of(capability), bool(tables.keys() & ladder.VARLEN)

    def spec(stage: ladder.Stage, traits: dict[str, bool]) -> Spec:
        dims = (-(-dim // 8) * 8 for dim in (needs.head_dim, needs.head_dim_v))
        return Spec(
            stage.name, arch, needs.dtype, next(dims), next(dims), held(**traits), options.mods
        )

    stages = list(filter(None, (forward, worker)))
    tmem_stands_in = any(s.hardware.uses_tmem and s.stands_in_on(capability) for s in stages)
    packs_gqa = varlen or "page_table" in tables or requirements.packs_heads(forward, needs, sizes)
    traits = requirements.forward_traits(forward, needs, scale, packs_gqa, storage.v_by_key)
    traits |= requirements.load_traits(forward, needs, arch, storage.is_latent)
    of_backward = None
    if worker:
        its_traits = requirements.backward_traits(worker, needs, varlen, storage.is_latent)
        of_backward = spec(worker, its_traits)
    return Plan(
        needs=needs,
        forward=spec(forward, traits | requirements.tile_trait(forward, needs, sizes, packs_gqa)),
        backward=of_backward,
        options=options,
        table_gradients=learned.specs(of_backward, options) if of_backward else (),
        result_shapes=unchecked_result_shapes(q, v),
        batch=batch,
        scalars=_scalars(options._replace(scale=scale), batch),
        has_queries=has_queries,
        has_keys=has_keys,
        varlen=varlen,
        serving=cache if forward.serves else None,
        sizes=sizes,
        tmem_slabs=_tmem_slabs(forward, q, batch) if tmem_stands_in else 0,
        needs_room=any(
            s.hardware.uses_tma and (capability >= (10, 0) or s.stands_in_on(capability))
            for s in stages
        ),
    )


@functools.lru_cache(maxsize=1024)
def _to_run(described: tuple[Any, ...], storage: Storage, options: Options, backward: bool) -> Plan:
    """Plan a call, passing over kernels that fail their check on this card.

    A stage that the caller names is taken on trust. So is one that launches nothing.
    """
    barred: dict[str, str] = {}
    while True:
        planned = _make(described, storage, options, backward, None, barred)
        if options.forward or not (planned.has_queries and planned.has_keys):
            return planned
        picked = filter(None, (planned.forward, None if options.backward else planned.backward))
        device = Meta(*described[0]).device
        failed = {s.kernel: why for s in picked if (why := verdicts.objection(s, device))}
        if not failed:
            return planned
        barred |= failed


def _scalars(options: Options, batch: int) -> Scalars:
    kinds = {
        name: kind for name, kind in Scalars.__annotations__.items() if name in Options._fields
    }
    return Scalars(
        **{name: kind(getattr(options, name)) for name, kind in kinds.items()}, batch=batch
    )


def _stages(
    needs: ladder.Needs,
    capability: Capability | None,
    options: Options,
    backward: bool,
    barred: Mapping[str, str],
) -> tuple[ladder.Stage, ladder.Stage | None]:
    """The stages whose kernels run. A named backward is checked even if it is not wanted."""

    def choose(name: str | None, backward: bool) -> ladder.Stage:
        wanted = needs.for_direction(backward)
        chosen = dispatch.choose(wanted, capability, name, backward, options.stand_in, barred)
        return chosen.worker(wanted)

    forward = choose(options.forward, backward=False)
    if not (backward or options.backward):
        return forward, None
    worker = choose(options.backward or (options.forward and forward.partner.name), backward=True)
    return forward, worker if backward else None


def _tmem_slabs(forward: ladder.Stage, q: Meta, batch: int) -> int:
    """Only a teaching stage has more CTAs than SMs. Each has 128 queries, or ends a sequence."""
    if not (forward.hardware.uses_tmem and forward.is_teaching):
        return 1
    slabs = q.shape[-2] * (q.shape[:-2].numel() // 128 + batch)
    if slabs > MOST_TMEM_SLABS:
        raise UnsupportedError(
            f"{forward.name}'s stand-in takes heads * (queries // 128 + batch) up to "
            f"{MOST_TMEM_SLABS}, and this call has {slabs}"
        )
    return slabs
