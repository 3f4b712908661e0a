import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.data.sampling.plan import BatchPlan
from stratformer.errors import InputError


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_ranks_take_equal_steps_over_disjoint_samples_within_the_budget(sizes, ranks, accumulate, epoch):
    plan = BatchPlan(range(len(sizes)), sizes, 100, seed=0, world_size=ranks, accumulate=accumulate)
    per_rank = [plan.batches(epoch, rank) for rank in range(ranks)]
    assert {len(batches) for batches in per_rank} == {len(plan)}
    assert len(plan) % accumulate == 0
    batches = [batch for batches in per_rank for batch in batches]
    assert all(0 < sum(sizes[key.scene] for key in batch) <= 100 for batch in batches)
    keys = [key for batch in batches for key in batch]
    assert len({key.number for key in keys}) == len(keys)
    assert {key.scene for key in keys} == set(range(len(sizes)))


def test_plan_depends_on_seed_and_epoch_alone():
    sizes = np.arange(10, 50)

    def scenes(seed, epoch):
        return [[key.scene for key in batch] for batch in BatchPlan(range(40), sizes, 100, seed).batches(epoch)]

    assert scenes(1, 5) == scenes(1, 5)
    assert scenes(1, 5) != scenes(1, 6)
    assert scenes(1, 5) != scenes(2, 5)


def test_batches_are_filled():
    assert len(BatchPlan(range(40), [25] * 40, 100, seed=0)) == 10


@pytest.mark.parametrize(("ranks", "budget", "batches_per_step"), [(1, 160, 4), (4, 160, 1), (2, 250, 2), (1, 80, 8)])
def test_fixed_steps_hold_the_same_samples_on_any_number_of_ranks(ranks, budget, batches_per_step):
    def steps(plan, ranks):
        per_rank, size = [plan.batches(3, rank) for rank in range(ranks)], plan.batches_per_step
        starts = range(0, len(plan), size)
        return [{key for own in per_rank for batch in own[start : start + size] for key in batch} for start in starts]

    plan = BatchPlan(range(21), [80] * 21, budget, seed=0, world_size=ranks, scenes_per_step=8)
    assert plan.batches_per_step == batches_per_step
    assert [len(step) for step in steps(plan, ranks)] == [8, 8, 8]
    assert steps(plan, ranks) == steps(BatchPlan(range(21), [80] * 21, 640, seed=0, scenes_per_step=8), 1)


def test_scenes_per_step_must_split_evenly():
    with pytest.raises(InputError, match="multiple of 3"):
        BatchPlan(range(9), [1] * 9, 10, seed=0, world_size=3, scenes_per_step=8)
