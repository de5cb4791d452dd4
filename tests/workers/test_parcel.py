"""This module imports no torch, so its children start quickly."""

import multiprocessing
import weakref

import numpy as np
import pytest

from shardloader.workers.parcel import Parcel


def add_up(parcel):
    values, total = parcel.contents
    with total.get_lock():
        total.value = values.sum()


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("length", [10, 3_000_000])
def test_a_child_gets_values_and_locks_and_the_parent_keeps_none(method, length):
    context = multiprocessing.get_context(method)
    values, total = np.arange(length, dtype=np.int64), context.Value("q")
    parcel, kept = Parcel((values, total)), weakref.ref(values)
    process = context.Process(target=add_up, args=(parcel,))
    parcel.start_child(context, process)
    del values
    process.join()
    assert (process.exitcode, total.value) == (0, length * (length - 1) // 2)
    assert kept() is None
