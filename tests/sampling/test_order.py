from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from shardloader.sampling.order import draw, mix, permute


def order(length, seed, count=None):
    return permute(np.arange(count or length), length, mix(seed))


@given(st.integers(1, 40_000), st.integers(0, 2**64))
def test_every_sample_comes_exactly_once(length, seed):
    assert np.array_equal(np.sort(order(length, seed)), np.arange(length))


@pytest.mark.parametrize("length", [10**9, 2**32 + 1, 2**61])
def test_any_stretch_of_a_huge_order_is_distinct_and_spread(length):
    indices = permute(np.arange(length - 20_000, length), length, 1)
    assert len(set(indices.tolist())) == 20_000
    assert chisquare(np.bincount((indices / length * 50).astype(int), minlength=50)).pvalue > 1e-3
    assert indices.min() >= 0 and indices.max() < length


@pytest.mark.parametrize(("length", "permutations"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_all_orders_of_a_small_dataset_are_equally_likely(length, permutations):
    counts = Counter(tuple(order(length, seed)) for seed in range(6000))
    assert len(counts) == permutations
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("length", [4097, 5000, 65_536, 100_003])
def test_neighbours_in_a_large_order_are_independent(length):
    indices = order(length, 0)
    for lag in (1, 2, 64, 256):
        for bins in (indices * 8 // length, indices % 8):
            assert chisquare(np.bincount(bins[:-lag] * 8 + bins[lag:])).pvalue > 1e-4


def test_the_first_pair_is_uniform_over_epochs():
    pairs = np.array([order(5000, seed, 2) for seed in range(5000)])
    for bins in (pairs * 8 // 5000, pairs % 8):
        assert chisquare(np.bincount(bins[:, 0] * 8 + bins[:, 1])).pvalue > 1e-3


def test_draws_follow_the_weights_and_never_pick_a_zero():
    counts = np.bincount(draw(np.arange(60_000), np.cumsum([0, 1, 0, 2, 3, 0]), 7), minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    assert chisquare(counts[[1, 3, 4]], [10_000, 20_000, 30_000]).pvalue > 1e-3
