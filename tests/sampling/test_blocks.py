import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader.sampling.blocks import BlockOrder


@settings(max_examples=40)
@given(st.integers(1, 700), st.integers(1, 60), st.integers(1, 9), st.integers(0, 2**64 - 1))
def test_each_sample_comes_once_and_in_the_group_that_was_fetched_for_it(length, block, group, key):
    order, positions = BlockOrder(length, min(block, length), group), np.arange(length)
    shuffled, unmixed = order.shuffled(positions, key), order.unmixed(positions, key)
    assert sorted(shuffled) == list(positions)
    assert list(order.shuffled(positions[::7], key)) == list(shuffled[::7])
    span = order.group_around(length // 2)
    assert length // 2 in span and len(span) < order.group_samples + order.block_samples
    assert sorted(shuffled[span]) == sorted(unmixed[span])


def test_a_batch_of_data_sorted_by_class_holds_as_many_classes_as_the_manual_says():
    length, classes = 1_280_000, 1000
    order = BlockOrder.fitting(length, length * 110_000)
    assert (order.block_samples, order.group_blocks) == (38, 128)
    batches = order.shuffled(np.arange(256 * 200), key=1).reshape(-1, 256) * classes // length
    assert 100 < np.mean([len(set(batch)) for batch in batches.tolist()]) < 110


def test_neighbours_change_groups_between_epochs():
    order, positions = BlockOrder(10_000, 50, 10), np.arange(500)
    first, second = (set(order.shuffled(positions, key)) for key in (1, 2))
    assert len(first & second) < 150
    assert min(first) % 50 != min(second) % 50


def test_the_order_that_saved_states_rely_on_has_not_changed():
    assert BlockOrder(100, 7, 3).shuffled(np.arange(8), 5).tolist() == [
        46,
        43,
        6,
        50,
        8,
        48,
        45,
        41,
    ]
