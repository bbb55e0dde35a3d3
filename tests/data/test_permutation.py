import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from onward.data.permutation import permute


def whole(size, seed=0, epoch=0):
    return permute(np.arange(size), size, seed, epoch)


@given(st.integers(1, 5000), st.integers(0, 2**70), st.integers(0, 1000))
def test_it_is_a_permutation_and_any_part_can_be_had_alone(size, seed, epoch):
    order = whole(size, seed, epoch)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(permute(np.arange(size)[::7], size, seed, epoch), order[::7])


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_order_of_a_tiny_set_is_equally_likely(size):
    seen = collections.Counter(tuple(whole(size, epoch=epoch)) for epoch in range(4000))
    assert (
        stats.chisquare([seen[order] for order in itertools.permutations(range(size))]).pvalue
        > 1e-3
    )


@pytest.mark.parametrize("size", [1000, 1025, 60_000, 10**10])
def test_neighbours_land_independently_and_anywhere(size):
    pairs = np.array([permute(np.arange(2), size, 1, epoch) for epoch in range(1500)]) * 6 // size
    assert stats.chisquare(np.bincount(pairs[:, 0] * 6 + pairs[:, 1], minlength=36)).pvalue > 1e-3


def test_batches_of_a_sorted_set_mix_their_classes_as_chance_would():
    batches = (whole(60_000) // 6000).reshape(-1, 100)
    counts = np.array([np.bincount(batch, minlength=10) for batch in batches])
    assert 1e-3 < stats.chi2_contingency(counts).pvalue < 1 - 1e-3
