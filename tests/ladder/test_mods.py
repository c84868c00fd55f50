"""A mod means the same in the kernels as in torch.

The kernels' own `evaluate` is compiled here as host code, and held against the oracle's reading of
the same function, and against autograd.
"""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask, or_masks

import flash_ladder
from flash_ladder import UnsupportedError, mods
from flash_ladder.mods import program
from flash_ladder.mods.operations import OPERATIONS
from flash_ladder.runtime import tensors
from flash_oracle.masking import on_grid

SHAPE = (2, 3, 7, 9)
GRID = tuple(map(torch.arange, SHAPE))
_random = torch.Generator().manual_seed(0)
TABLE = torch.randn(3, 20, generator=_random)
IDS = torch.tensor([[0, 0, 1, 1, 1, 2, 2, 2, 2], [5, 5, 5, 5, 2**32 + 5, 2**32 + 5, 7, 7, 7]])
FLAGS, SMALL, HALF = TABLE > 0, (TABLE * 40).to(torch.int8), TABLE.bfloat16()
BYTES, ALONE = torch.arange(250, 256, dtype=torch.uint8), torch.tensor(0.75)

SCORE_MODS = {
    "alibi": mods.alibi(mods.alibi_slopes(3)),
    "relative_bias": mods.relative_bias(TABLE[:, :5]),
    "arithmetic": lambda s, b, h, i, j: (2 - s) * s / (1 + h) + 3 / (s * s + 1) - (-s) + (+s),
    "floor division": lambda s, b, h, i, j: (
        s + (i - j) // 3 + (i - j) % -4 + 20 // (j - 11) + 7 % (i + 1)
    ),
    "rounding": lambda s, b, h, i, j: (
        s.floor() + s.ceil() + s.trunc() + s % 0.7 + (s.detach() * 3).long() + (i / 3).floor()
    ),
    "towards zero": lambda s, b, h, i, j: s * torch.div(i - j, b - 3, rounding_mode="trunc"),
    "powers": lambda s, b, h, i, j: s**2 + 2**h + 2.0**s + 1.5**s + (s * s + 1) ** 0.3 + s.square(),
    "exponentials": lambda s, b, h, i, j: s.exp() + torch.exp2(s) + s.sigmoid() + torch.tanh(s),
    "logs and roots": lambda s, b, h, i, j: (
        (x := s.abs() + 0.5).log() + x.log2() + x.sqrt() + x.rsqrt() + x.reciprocal()
    ),
    "waves": lambda s, b, h, i, j: s.sin() * torch.cos(s + i) + s.sign(),
    "ties": lambda s, b, h, i, j: (
        torch.maximum(s, 0 * s) + torch.minimum(2 * s, s.new_zeros(())) + abs(s) + s.relu()
    ),
    "clamps": lambda s, b, h, i, j: (
        s.clamp(-0.5, 1) + s.clamp_min(0.5) + torch.clamp_max(s, i - 2.5)
    ),
    "where": lambda s, b, h, i, j: (
        torch.where(i > j, s, 2 * s) + s.where(j > 3, -s) + ALONE.where(i == 2, s)
    ),
    "hiding": lambda s, b, h, i, j: s.masked_fill(i == j, -math.inf),
    "tables": lambda s, b, h, i, j: s * TABLE[h, i - j] + TABLE[h][j] + TABLE[0, i] + ALONE * s,
    "narrow tables": lambda s, b, h, i, j: s + HALF[h, i] + SMALL[h, j] + FLAGS[b, j] + BYTES[h],
    "a table of indices": lambda s, b, h, i, j: s + TABLE.double()[h, IDS[0, j]],
    "casts": lambda s, b, h, i, j: (
        s.double() + i.to(s.dtype) + j.type_as(s) + (i - 2).bool() + (j > 1).int() + s.clone()
    ),
    "no score": lambda s, b, h, i, j: s.detach() + torch.full_like(s, 3) + torch.zeros_like(i),
}
MASK_MODS = {
    "documents": mods.documents(IDS),
    "prefix_lm": mods.prefix_lm(torch.tensor([0, 4])),
    "comparisons": lambda b, h, i, j: ((i >= j) ^ (i != 3)) | ((2 > j) & ~(h <= b)),  # noqa: SIM300
    "bits": lambda b, h, i, j: ((~i >> 1) ^ (1 << h) | (j << 1)) & 2,
    "logic": lambda b, h, i, j: torch.logical_xor(
        torch.logical_and(i, j), torch.logical_or(b, h.logical_not())
    ),
    "sums of bools": lambda b, h, i, j: ((i > j) + (i > 2)) * FLAGS[h, j] == torch.ones_like(i > 0),
    "long products": lambda b, h, i, j: (i.long() * 2**30 + j) % 7 < 3,
    "flex's": or_masks(and_masks(lambda b, h, i, j: i > j), lambda b, h, i, j: j == 8),
}


def in_the_dsl(traced, results, S):
    import cutlass
    from cutlass import cute
    from cutlass.cute.runtime import from_dlpack

    from flash_ladder.features.score_mod import evaluate
    from lanes import FLAGS

    parsed = program.parse(traced.program)

    def fill(found, scores, tables, n):
        inputs = dict(zip(program.INPUTS[:0:-1], cute.idx2crd(n, SHAPE[::-1]), strict=True))
        for place, result in enumerate(results):
            last = parsed.results[result]
            value = evaluate(parsed, last, inputs | {"score": scores[n]}, tables)[last]
            number = cutlass.Float32(value.number)
            found[place, n] = number if value.shows_as_nan else value.or_nan(number)

    @cute.jit
    def run(found: cute.Tensor, scores: cute.Tensor, tables: tuple, fill: cutlass.Constexpr):
        for n in cutlass.range(cute.size(scores)):
            fill(found, scores, tables, n)

    found = torch.zeros(len(results), S.numel())
    tables = tuple(from_dlpack(tensors.table(table)) for table in (*traced.tensors, BYTES))
    arguments = from_dlpack(found), from_dlpack(S.flatten()), tables
    cute.compile(run, *arguments, fill, options=FLAGS)(*arguments)
    return found.view(-1, *SHAPE).double()


@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_score_mod_and_its_slope(dsl, name):
    S = torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))
    S[..., 0] = 0
    wide = S.double().requires_grad_()
    right = on_grid(SCORE_MODS[name], GRID, wide)
    slope = torch.autograd.grad((right + 0 * wide).sum(), wide)[0]

    traced = mods.trace("cpu", score_mod=SCORE_MODS[name])
    results = list(program.parse(traced.program).results)
    found = dict(zip(results, in_the_dsl(traced, results, S), strict=True))
    torch.testing.assert_close(found["score"], right.detach(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found.get("slope", slope * 0 + 1), slope, rtol=1e-5, atol=1e-5)


def test_a_clamp_has_a_slope_of_1_at_its_bounds(dsl):
    """torch is no reference for this: it has 1 there up to 2.13, and 0 or 0.5 from 2.14."""
    traced = mods.trace("cpu", score_mod=lambda s, b, h, i, j: s.clamp(0, 1) + s.clamp_max(0))
    assert (in_the_dsl(traced, ["slope"], torch.zeros(SHAPE)) == 2).all()


@pytest.mark.parametrize("name", MASK_MODS)
def test_a_mask_mod(dsl, name):
    (found,) = in_the_dsl(mods.trace("cpu", mask_mod=MASK_MODS[name]), ["mask"], torch.zeros(SHAPE))
    right = on_grid(MASK_MODS[name], GRID).bool()
    assert right.any()
    assert not right.all()
    assert torch.equal(found != 0, right)


def test_every_operation_is_tested_above(monkeypatch):
    unused = set(OPERATIONS)

    def noting(name, operation):
        return lambda *args, **kwargs: unused.discard(name) or operation(*args, **kwargs)

    for name, operation in OPERATIONS.items():
        monkeypatch.setitem(OPERATIONS, name, noting(name, operation))
    for kind, functions in (("score_mod", SCORE_MODS), ("mask_mod", MASK_MODS)):
        for function in functions.values():
            mods.trace("cpu", **{kind: function})
    assert unused == set()


@pytest.mark.parametrize(
    ("mod", "bad"),
    [
        (lambda s, j: s + TABLE[0, 10 * (j - 4)], [0, 1, 6, 7, 8]),
        (lambda s, j: s + TABLE[0, IDS[1, j]], [4, 5]),  # these are 2 ** 32 + 5
        (lambda s, j: s + BYTES[j], [6, 7, 8]),
        (lambda s, j: s.clamp_min(TABLE[j, 0]) > 0, [3, 4, 5, 6, 7, 8]),
        (lambda s, j: TABLE[0, BYTES[j] - 250], [6, 7, 8]),
        (lambda s, j: torch.where(j < 7, BYTES[j], s), [6]),
        (lambda s, j: (j < 7) & (BYTES[j] > 0), [6]),
        (lambda s, j: (BYTES[j] > 0) | (j > 6), [6]),
    ],
)
def test_a_read_outside_a_table_gives_nan_unless_it_is_guarded(dsl, mod, bad):
    traced = mods.trace("cpu", score_mod=lambda s, b, h, i, j: mod(s, j))
    (found,) = in_the_dsl(traced, ["score"], torch.zeros(SHAPE))
    assert found[0, 0, 0].isnan().nonzero().flatten().tolist() == bad


@pytest.mark.parametrize(
    ("name", "is_sloped"), [("alibi", False), ("relative_bias", False), ("hiding", True)]
)
def test_a_mod_that_only_adds_has_no_slope(name, is_sloped):
    traced = mods.trace("cpu", score_mod=SCORE_MODS[name])
    assert ("slope" in program.parse(traced.program).results) == is_sloped


def test_other_tensors_need_no_other_kernel():
    first, second = (mods.trace("cpu", mods.alibi(mods.alibi_slopes(n))) for n in (3, 32))
    assert first.program == second.program


def test_alibis_slopes_are_the_papers():
    assert mods.alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    torch.testing.assert_close(mods.alibi_slopes(12)[8:], 2 ** -torch.tensor([0.5, 1.5, 2.5, 3.5]))


def blocks(*sizes, **more):
    return create_block_mask(lambda b, h, i, j: i >= j, *sizes, device="cpu", **more)


def test_a_block_mask_gets_the_lists_that_it_lacks():
    whole = blocks(1, 1, 300, 400)
    by_row = whole.kv_num_blocks, whole.kv_indices, whole.full_kv_num_blocks, whole.full_kv_indices
    half = type(whole).from_kv_blocks(*by_row, seq_lengths=(300, 400), compute_q_blocks=False)
    ours, right = (mods.trace("cpu", block_mask=mask).tensors for mask in (half, whole))
    assert all(torch.equal(a, b) for a, b in zip(ours, right, strict=True))
    no_full = mods.trace("cpu", block_mask=type(whole).from_kv_blocks(*by_row[:2])).tensors
    assert not no_full[2].any()
    assert not no_full[6].any()


def scoring(function):
    return {"score_mod": lambda s, b, h, i, j: function(s, i)}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (scoring(lambda s, i: torch.erf(s)), UnsupportedError, "score_mod uses erf"),
        (scoring(lambda s, i: s.lgamma()), UnsupportedError, "uses lgamma"),
        (scoring(lambda s, i: s.add_(1)), UnsupportedError, "uses add_"),
        (scoring(lambda s, i: torch.stack([s, s])), UnsupportedError, "uses stack"),
        (scoring(lambda s, i: torch.add(s, i, alpha=2)), UnsupportedError, "add with these"),
        (scoring(lambda s, i: s if i > 0 else -s), UnsupportedError, "Python's if.*torch.where"),
        (scoring(lambda s, i: max(s, 0)), UnsupportedError, "min or max"),
        (scoring(lambda s, i: math.log(i)), UnsupportedError, "in place of math's"),
        (scoring(lambda s, i: [1, 2][i]), UnsupportedError, "not lists"),
        (scoring(lambda s, i: s.item()), UnsupportedError, "uses item"),
        (scoring(lambda s, i: s.to(torch.half)), UnsupportedError, "cast to torch.float16"),
        (scoring(lambda s, i: s + TABLE), UnsupportedError, "whole tensor.*index for each dim"),
        (scoring(lambda s, i: s + TABLE[i]), UnsupportedError, "whole tensor"),
        (scoring(lambda s, i: TABLE[:, i]), UnsupportedError, "slice.* as an index"),
        (scoring(lambda s, i: TABLE[0, s]), UnsupportedError, "a float as an index"),
        (scoring(lambda s, i: TABLE[i, i, i]), IndexError, "3 indices to a tensor of rank 2"),
        (scoring(lambda s, i: s + "1"), UnsupportedError, "a str as a number"),
        (scoring(lambda s, i: s & 1), UnsupportedError, "and on floats"),
        (scoring(lambda s, i: 3**i), UnsupportedError, "power of integers"),
        (scoring(lambda s, i: None), TypeError, "must return one number, not NoneType"),
        (scoring(lambda s, i: torch.ones(9, device="meta")[i]), ValueError, "on meta but q is on"),
        (scoring(lambda s, i: torch.ones(0)[i]), ValueError, "reads an empty tensor"),
        (scoring(lambda s, i: torch.ones(9, dtype=torch.cfloat)[i]), UnsupportedError, "complex64"),
        ({"mask_mod": lambda b, h, i, j: i.erf()}, UnsupportedError, "mask_mod uses erf"),
        ({"mask_mod": TABLE}, TypeError, "mask_mod must be a function, not a Tensor"),
        ({"block_mask": TABLE}, TypeError, "FlexAttention BlockMask, not a Tensor"),
        ({"block_mask": blocks(1, 1, 300, 300, BLOCK_SIZE=64)}, UnsupportedError, "of 128"),
        (
            {"block_mask": blocks(1, 1, 200, 300)},
            ValueError,
            "for 200 rows of q, but the call has 300",
        ),
        (
            {"block_mask": blocks(1, 1, 300, 299)},
            ValueError,
            "for 299 rows of k, but the call has 300",
        ),
        ({"block_mask": blocks(3, 1, 300, 300)}, ValueError, r"the call has \(2, 4\)"),
        ({"mods": print}, TypeError, "must come from flash_ladder.mods.trace"),
        ({"mods": mods.trace("cpu"), **scoring(lambda s, i: s)}, ValueError, "not beside its"),
        (
            {"stage": "sm100_fwd_2cta", **scoring(lambda s, i: s)},
            UnsupportedError,
            "Use sm100_fwd, sm90_fwd, sm80_fwd",
        ),
    ],
)
def test_is_refused(options, error, words):
    qkv = torch.zeros(3, 2, 300, 4, 64, dtype=torch.bfloat16)
    with pytest.raises(error, match=words):
        flash_ladder.attention(*qkv, **options)


@pytest.mark.parametrize(
    "text",
    [
        "erf float 0",
        "add float 0 0",
        "input float x",
        "read float 0 0",
        "result score 0",
        "const a 1",
    ],
)
def test_a_damaged_program_is_refused(text):
    with pytest.raises(ValueError, match="not a line of a traced mod"):
        program.parse(text)
