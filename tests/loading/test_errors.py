import builtins
import multiprocessing
import pickle
import sys
import threading
import time

import pytest

from shardloader import FormatError, ShardLoader, WorkerError
from tests.builders import Numbered, checked_labels, numbered_shards


class Unpicklable(Exception):
    def __init__(self, code, detail):
        super().__init__(f"code {code}: {detail}")
        self.code, self.lock = code, threading.Lock()


class OwnWords(Exception):
    def __str__(self):
        return "in my own words"


def local_error():
    class Local(LookupError):
        pass

    return Local("made inside a function")


ERRORS = {
    "key": lambda: KeyError("flair"),
    "file": lambda: FileNotFoundError(2, "No such file", "scan.nii"),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    "unpicklable": lambda: Unpicklable(7, "scanner offline"),
    "words": OwnWords,
    "local": local_error,
    "stop": StopIteration,
}


class Failing(Numbered):
    def __init__(self, errors):
        super().__init__(width=4)
        self.errors = errors

    def __getitem__(self, index):
        if index in self.errors:
            raise ERRORS[self.errors[index]]()
        return super().__getitem__(index)


class FailingInBulk(Failing):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stuck(Numbered):
    def __getitem__(self, index):
        return self.wait_for_the_scanner() if index == 3 else index

    def wait_for_the_scanner(self):
        time.sleep(600)


def reject_case7(sample):
    if sample["key"] == "case7":
        raise Unpicklable(7, "scanner offline")
    return sample


def fail_to_start(worker):
    raise PermissionError("no licence")


@pytest.mark.parametrize("method", [None, *multiprocessing.get_all_start_methods()])
def test_exceptions_arrive_as_themselves_with_traceback_and_index(method):
    options = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    batches = iter(ShardLoader(Failing(dict(enumerate(ERRORS))), **options))
    expected = [
        (KeyError, "flair"),
        (FileNotFoundError, "scan.nii"),
        (UnicodeDecodeError, "invalid start byte"),
        (Unpicklable, "code 7: scanner offline"),
        (OwnWords, "in my own words"),
        (LookupError, "made inside a function"),
        (RuntimeError, "StopIteration"),
    ]
    caught = []
    for index, (kind, text) in enumerate(expected):
        with pytest.raises(kind, match=text) as raised:
            next(batches)
        caught.append(raised.value)
        assert f"while loading sample {index}" in str(raised.value)
        assert not method or "in __getitem__\n" in str(raised.value)
    assert (caught[1].errno, caught[3].code, type(caught[3])) == (2, 7, Unpicklable)
    assert caught[2].reason == "invalid start byte"
    assert checked_labels(batches) == [*range(7, 40)]  # As under the stock loader, it goes on.


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_failing_transform_names_the_key(shards, method):
    loader = ShardLoader(
        shards, 4, num_workers=1, transform=reject_case7, multiprocessing_context=method
    )
    with pytest.raises(Unpicklable, match=r"(?s)sample 7 \(key 'case7'\).*in reject_case7"):
        list(loader)
    assert loader.state_dict()["delivered"] == 4


def test_a_transform_that_cannot_reach_a_spawned_worker_says_what_to_change(shards):
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = ShardLoader(shards, transform=lambda sample: sample, **options)
    with pytest.raises((AttributeError, pickle.PicklingError), match=r"<lambda>.*top level"):
        list(loader)


def test_a_failing_worker_init_fn_is_reported():
    with pytest.raises(PermissionError, match=r"(?s)no licence.*in fail_to_start"):
        list(ShardLoader(Numbered(), num_workers=1, worker_init_fn=fail_to_start))


def test_a_timeout_shows_where_the_worker_is_stuck():
    with pytest.raises(WorkerError, match=r"(?s)timed out.*sample 3.*in wait_for_the_scanner"):
        list(ShardLoader(Stuck(), num_workers=2, timeout=2))


@pytest.mark.parametrize("kind", [Failing, FailingInBulk])
@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_logged_counted_and_left_out(kind, workers, caplog):
    bad = dict.fromkeys([1, 4, 5, 6, 7, 39], "key")
    loader = ShardLoader(kind(bad), 4, num_workers=workers, on_error="skip")
    batches = list(loader)
    assert [len(batch["key"]) for batch in batches] == [3, *[4] * 7, 3]
    assert checked_labels(batches) == [i for i in range(40) if i not in bad]
    assert loader.stats().skipped == len(caplog.records) == 6
    assert "sample 39: KeyError" in caplog.text


def test_skipping_works_on_shards(shards):
    loader = ShardLoader(shards, 4, num_workers=1, transform=reject_case7, on_error="skip")
    assert checked_labels(loader) == [i for i in range(40) if i != 7]


@pytest.mark.parametrize("sampler", [None, range(20)])
def test_ranks_stay_in_step_when_a_whole_batch_is_skipped(sampler):
    dataset = Failing(dict.fromkeys([0, 1, 8, 9], "key"))
    loader = ShardLoader(dataset, 2, sampler=sampler, rank=0, world_size=2, on_error="skip")
    batches = list(loader)
    assert len(batches) == len(loader) == 10
    assert not set(checked_labels(batches)) & {0, 1, 8, 9}
    assert loader.stats().skipped == 4


def test_a_long_stretch_of_bad_samples_still_has_stand_ins():
    dataset = Failing(dict.fromkeys(range(24), "key"))
    assert len(list(ShardLoader(dataset, 4, rank=0, world_size=2, on_error="skip"))) == 5


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups")
def test_an_exception_group_keeps_its_members(monkeypatch):
    group = builtins.ExceptionGroup
    monkeypatch.setitem(ERRORS, "group", lambda: group("two", [KeyError(), OSError()]))
    with pytest.raises(
        group,
    ) as raised:
        list(ShardLoader(Failing({0: "group"})))
    assert "sample 0" in str(raised.value)
    assert len(raised.value.exceptions) == 2


def test_ten_failed_batches_in_a_row_are_fatal_and_nine_are_not():
    def run(count):
        return list(ShardLoader(Failing(dict.fromkeys(range(count), "key")), on_error="skip"))

    assert len(run(9)) == 31
    with pytest.raises(WorkerError, match=r"10 batches in a row.*sample 9: KeyError"):
        run(10)


@pytest.mark.parametrize("width", [2, 20_000])
@pytest.mark.parametrize("transform", [None, dict])
def test_a_lost_shard_is_never_skipped(tmp_path, width, transform):
    folder = numbered_shards(tmp_path / "s", width=width)
    batches = iter(ShardLoader(folder, 4, num_workers=0, on_error="skip", transform=transform))
    (folder / "00001.arrow").unlink()
    assert checked_labels(next(batches) for _ in range(4)) == [*range(16)]
    with pytest.raises(FormatError, match=r"00001\.arrow"):
        next(batches)
