import pytest

from flash_ladder.sm100 import tmem_map
from flash_ladder.sm100.tmem_map import Region, TmemMap


def test_the_backward_fills_tmem_at_dim_128():
    columns = {
        r.name: (r.columns.start, r.columns.stop) for r in tmem_map.backward(128, 128).regions
    }
    assert columns == {
        "S": (0, 128),
        "P": (0, 64),
        "dP": (128, 256),
        "dQ": (128, 256),
        "dV": (256, 384),
        "dK": (384, 512),
    }


def test_allocations_are_powers_of_two():
    maps = tmem_map.one_tile(64), tmem_map.forward(64), TmemMap((Region("S", 0, 8),))
    assert [each.allocation for each in maps] == [256, 512, 32]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (Region("O", 127, 64), "S and O overlap"),
        (Region("O", 400, 64, count=2), "O does not fit in 512"),
        (Region("P", 128, 128, bits=16, over="S"), "said to share columns, but do not"),
    ],
)
def test_a_wrong_map_is_refused(second, words):
    with pytest.raises(ValueError, match=words):
        TmemMap((Region("S", 0, 128), second))


def test_dim_256_does_not_fit():
    with pytest.raises(ValueError, match="dK does not fit"):
        tmem_map.backward(256, 256)


def test_dim_192_fits_only_with_half_the_queries():
    assert tmem_map.backward(192, 128, queries=64).regions[-1].columns.stop == 512
    with pytest.raises(ValueError, match="dK does not fit"):
        tmem_map.backward(192, 128)
