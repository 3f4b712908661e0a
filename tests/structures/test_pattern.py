import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stratformer.ops import AttentionPattern

t = torch.tensor


def listed(pattern):
    return list(zip(*(rows.tolist() for rows in pattern.pairs()), strict=True))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_groups_list_pairs_by_group_query_key_and_ignore_spare_entries(dtype):
    lists = [0, 2, 2, 3], [3, 0, 1, 99], [0, 2, 3, 4], [4, 1, 2, 4, -7]
    pattern = AttentionPattern.from_groups(*(t(values, dtype=dtype) for values in lists), 4, 5)
    assert listed(pattern) == [(3, 4), (3, 1), (0, 4), (0, 1), (1, 4)]
    assert pattern.num_pairs == 5


def test_sets_attend_to_their_like():
    pattern = AttentionPattern.from_offsets(t([0, 1, 1, 3]), t([0, 2, 3, 4]))
    assert listed(pattern) == [(0, 0), (0, 1), (1, 3), (2, 3)]
    assert (pattern.num_queries, pattern.num_keys, pattern.num_groups) == (3, 4, 3)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3))))
def test_pairs_keep_the_callers_order_and_repeats(pairs):
    pattern = AttentionPattern.from_pairs(*t(pairs, dtype=torch.int64).view(-1, 2).unbind(1), 6, 4)
    assert listed(pattern) == listed(pickle.loads(pickle.dumps(pattern)).to("cpu")) == pairs


def test_later_edits_of_the_arguments_do_not_reach_the_pattern():
    offsets, index = t([0, 2]), t([0, 1])
    pattern = AttentionPattern.from_groups(offsets, index, offsets, index, 2, 2)
    index += 100
    assert listed(pattern) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_offsets": t([1, 2])}, "query_offsets must start at 0"),
        ({"key_offsets": t([], dtype=torch.int64)}, "key_offsets must start at 0"),
        ({"query_offsets": t([0, 2, 1])}, "never fall"),
        ({"key_offsets": t([0, 1, 2])}, "1 groups but key_offsets 2"),
        ({"key_offsets": t([0, 3])}, "ends at 3 but key_index has only 2"),
        ({"key_index": t([0, 2])}, "key_index holds 2"),
        ({"query_index": t([-1, 0])}, "query_index holds -1"),
        ({"query_index": t([1, 1])}, "query 1 more than once"),
        ({"query_index": t([0.0, 1.0])}, "int32 or int64"),
        ({"query_index": [0, 1]}, "torch.Tensor"),
        ({"key_index": t([[0, 1]])}, "one dimension"),
        ({"key_index": t([0, 1], device="meta")}, "device"),
        ({"num_keys": -1}, "negative"),
        ({"num_queries": 2.0}, "integer"),
    ],
)
def test_bad_groups_are_refused(change, message):
    good = {f"{side}_offsets": t([0, 2]) for side in ("query", "key")}
    good |= {"query_index": t([0, 1]), "key_index": t([0, 1]), "num_queries": 2, "num_keys": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        AttentionPattern.from_groups(**good | change)


def test_bad_pairs_and_ranks_are_refused():
    with pytest.raises(ValueError, match="2 entries but key_index has 1"):
        AttentionPattern.from_pairs(t([0, 1]), t([0]), 2, 2)
    with pytest.raises(ValueError, match="key_index holds 0, which is out of range for 0 rows"):
        AttentionPattern.from_pairs(t([0]), t([0]), 2, 0)
    with pytest.raises(ValueError, match="one entry for each of 2 queries"):
        AttentionPattern.from_offsets(t([0, 2]), t([0, 1])).with_ranks(t([0]), t([0]))
