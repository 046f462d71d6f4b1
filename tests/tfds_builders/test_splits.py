import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtlcc_keras import InputError
from tfds_builders.splits import assign_splits, hash_blocks, hash_names, parse_shares


@given(st.integers(-50_000, 50_000), st.integers(-50_000, 50_000))
def test_adjacent_blocks_approximate_the_shares(left, top):
    columns, rows = np.indices((8, 8)).reshape(2, -1)
    counts = np.bincount(assign_splits(hash_blocks(columns + left, rows + top), (4, 1, 1), "blocks"))
    np.testing.assert_allclose(counts / 64, [4 / 6, 1 / 6, 1 / 6], atol=0.08)


def test_split_of_a_group_is_independent_of_other_groups():
    names = [f"farm {index}" for index in range(200)]
    all_splits = assign_splits(hash_names(names), (4, 1, 1), "groups")
    np.testing.assert_array_equal(assign_splits(hash_names(names[::-2]), (4, 1, 1), "groups"), all_splits[::-2])


@given(st.sets(st.text(max_size=3), min_size=3, max_size=8))
def test_no_split_is_empty_and_each_group_has_one_split(names):
    splits = assign_splits(hash_names(list(names) * 2), (4, 1, 1), "groups").reshape(2, -1)
    assert set(splits[0]) == {0, 1, 2}
    np.testing.assert_array_equal(*splits)


def test_parse_shares():
    assert parse_shares("8:2") == (8, 2, 0)
    assert parse_shares("10:0:3") == (9, 1, 3)
    for invalid_text in ("4", "4:1:1:1", "0:1:1", "4:-1:1", "a:b:c", "inf:1:1"):
        with pytest.raises(InputError, match="4:1:1"):
            parse_shares(invalid_text)
