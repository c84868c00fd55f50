import random

import torch

from flash_ladder.runtime import overlap, tensors


def random_view(rng, memory):
    dtype, rank = rng.choice([torch.uint8, torch.int16, torch.int32]), rng.randint(1, 3)
    shape = [rng.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(rank)]
    return memory.view(dtype).as_strided(shape, rng.choices(range(13), k=rank), rng.randrange(9))


def bytes_of(view):
    places = torch.arange(256).as_strided(view.shape, view.stride(), view.storage_offset())
    return (places.flatten()[:, None] * view.itemsize + torch.arange(view.itemsize)).flatten()


def test_agrees_with_listing_every_byte():
    rng, memory, answers = random.Random(0), torch.zeros(1024, dtype=torch.uint8), set()
    for _ in range(2000):
        a, b = random_view(rng, memory), random_view(rng, memory)
        found = overlap.overlaps(a, b), overlap.overlaps_itself(a)
        mine = bytes_of(a)
        assert found == (torch.isin(mine, bytes_of(b)).any(), len(mine.unique()) < len(mine))
        answers.add(found)
    assert len(answers) == 4


def test_a_small_tensor_is_given_room_and_a_large_one_is_left():
    pool = torch.randn(tensors.ROOM)
    assert tensors.with_room(pool[5:50]).data_ptr() == pool[5:].data_ptr()
    for small in (pool[-64:].view(8, 8)[1::2].T, torch.ones(3).expand(10**6, 3)):
        roomy = tensors.with_room(small)
        assert torch.equal(roomy, small)
        assert (roomy.storage_offset(), roomy.untyped_storage().nbytes()) == (0, tensors.ROOM)
