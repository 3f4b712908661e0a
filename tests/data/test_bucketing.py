from collections import Counter

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from stratformer.data.sampling.bucketing import LengthBucketSampler
from stratformer.errors import InputError

BOUNDARIES, SIZES = [8, 16, 32], [6, 4, 2, 1]
LENGTHS = np.random.default_rng(0).integers(1, 40, 101).tolist()


def test_boundaries_are_inclusive_and_short_batches_are_kept():
    sampler = LengthBucketSampler([8, 9, 3, 16, 17, 8, 99], [8, 16], [2, 3, 1], shuffle=False)
    assert list(sampler) == [[0, 2], [1, 3], [4], [5], [6]]


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(1, 5), st.booleans())
def test_ranks_take_equal_steps_and_drop_nothing(lengths, ranks, shuffle):
    samplers = [
        LengthBucketSampler(lengths, BOUNDARIES, SIZES, shuffle=shuffle, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    assert len({len(sampler) for sampler in samplers} | {len(list(sampler)) for sampler in samplers}) == 1
    batches = [batch for sampler in samplers for batch in sampler]
    for batch in batches:
        (bucket,) = {sum(lengths[example] > boundary for boundary in BOUNDARIES) for example in batch}
        assert 1 <= len(batch) <= SIZES[bucket]
    seen = Counter(example for batch in batches for example in batch)
    assert sorted(seen) == list(range(len(lengths)))
    repeats = seen.total() - len(lengths)
    assert repeats == 0 or (repeats < ranks and all(len(batch) == 1 for batch in batches))


def test_batches_depend_on_seed_and_epoch_alone():
    def batches(seed, epoch):
        sampler = LengthBucketSampler(LENGTHS, BOUNDARIES, SIZES, seed=seed)
        sampler.sampler.set_epoch(epoch)
        return list(sampler)

    assert batches(1, 2) == batches(1, 2)
    assert batches(1, 2) != batches(1, 3)
    assert batches(1, 2) != batches(2, 2)
    assert len(batches(1, 2)) == len(batches(1, 3))


def test_a_process_group_started_later_is_followed(monkeypatch):
    sampler = LengthBucketSampler(LENGTHS, BOUNDARIES, SIZES)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 3}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    assert list(sampler) == list(LengthBucketSampler(LENGTHS, BOUNDARIES, SIZES, rank=1, world_size=3))


@pytest.mark.parametrize(
    ("boundaries", "sizes", "options", "message"),
    [
        ([8, 16], [4, 2], {}, "3 positive entries"),
        ([8], [4, 0], {}, "2 positive entries"),
        ([8, 8], [4, 2, 1], {}, "must rise"),
        ([8], [4, 2], {"rank": 2, "world_size": 2}, "rank below"),
        ([8], [4, 2], {"rank": 0}, "both"),
    ],
)
def test_bad_settings_are_refused(boundaries, sizes, options, message):
    with pytest.raises(InputError, match=message):
        LengthBucketSampler(LENGTHS, boundaries, sizes, **options)
