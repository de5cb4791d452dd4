"""The table of docs/reference/updates.md, without any file."""

import pytest

from shardloader.cohort.cells import SAMPLE_HASH
from shardloader.cohort.reconcile import Action, Found, Reason, Stored, reconcile

FILES, ARRAYS = ("a_t1", "a_seg"), ("image", "mask")


def old(key="a", files=FILES, **more):
    return Stored({"key": key, SAMPLE_HASH: "before"}, files, ARRAYS, **more)


def new(key="a", files=FILES, arrays=ARRAYS, same=False, **more):
    return Found(key, {"key": key}, files=files, arrays=arrays, same_as=["before"] * same, **more)


A = Action
TABLE = {
    "new": (None, new(), A.ADD, A.ADD, A.ADD),
    "unchanged": (old(), new(same=True), A.KEEP, A.KEEP, A.REDO),
    "edited": (old(), new(), A.REDO, A.REDO, A.REDO),
    "longer key": (old(), new("site/a", same=True), A.KEEP, A.KEEP, A.REDO),
    "shard lost": (old(is_lost=True), new(same=True), A.REDO, A.REDO, A.REDO),
    "gone": (old(), None, A.GONE, A.ERASE, A.ERASE),
    "broken": (old(is_unusable=True), None, A.KEEP, A.KEEP, A.ERASE),
    "withdrawn": (None, new(is_withdrawn=True), A.LEAVE_OUT, A.LEAVE_OUT, A.LEAVE_OUT),
    "same key": (old(), new(files=["other/a"]), Reason.SAME_KEY, A.REDO, A.REDO),
    "other patient": (old(is_displaced=True), new(), Reason.DISPLACED, A.REDO, A.REDO),
    "lost mask": (old(), new(arrays=["image"]), Reason.SHRUNK, A.REDO, A.REDO),
    "lost channel": (old(), new(files=FILES[:1]), Reason.SHRUNK, A.REDO, A.REDO),
}


@pytest.mark.parametrize("case", TABLE)
def test_each_case_has_its_action_in_each_mode(case):
    stored, found, *wanted = TABLE[case]
    for mode, outcome in zip(("update", "prune", "overwrite"), wanted, strict=True):
        (verdict,) = reconcile([stored] if stored else [], [found] if found else [], mode)
        assert (verdict.reason or verdict.action) is outcome, mode
        assert (verdict.stored, verdict.found) == (stored, found)


def test_a_remembered_sample_stays_unless_it_would_have_to_be_read():
    outcomes = [reconcile([old()], [new(same=same, is_gone=True)], "update") for same in (1, 0)]
    assert [one.reason or one.action for (one,) in outcomes] == [Action.GONE, Reason.UNREADABLE]


def test_files_that_are_grouped_otherwise_are_refused():
    apart = [new("t1", FILES[:1]), new("seg", FILES[1:])]
    assert reconcile([old()], apart, "prune")[0].reason is Reason.REGROUPED
    together = reconcile([old("t1", FILES[:1]), old("seg", FILES[1:])], [new()], "update")
    assert Reason.REGROUPED in [verdict.reason for verdict in together]
