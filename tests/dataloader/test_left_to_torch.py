"""A loader that cannot be served runs as it always did, with one warning."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

from shardloader import patch_dataloader
from shardloader.workers import pool
from tests.scenarios.running import linux_only, run

pytestmark = linux_only


def assert_left_to_torch(make, reason, breaking=lambda: None):
    def two_epochs():
        torch.manual_seed(0)
        loader = make(range(8), batch_size=2, shuffle=True, num_workers=1)
        return [batch.tolist() for _ in range(2) for batch in loader], torch.rand(()).item()

    stock = two_epochs()
    breaking()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch = patch_dataloader()
        try:
            assert two_epochs() == stock
        finally:
            patch.undo()
    (said,) = [str(one.message) for one in caught if "shardloader leaves" in str(one.message)]
    assert reason in said


def test_a_subclass_with_an_iterator_of_its_own():
    class Own(DataLoader):
        def _get_iterator(self):
            return dataloader._MultiProcessingDataLoaderIter(self)

    assert_left_to_torch(Own, "this Own to torch")


def test_workers_that_are_threads(patched, monkeypatch):
    monai, threads = pytest.importorskip("monai"), torch.get_num_threads()
    # torch's worker loop would leave its marks on this process.
    inside = torch.utils.data._utils
    monkeypatch.setattr(inside.worker, "_worker_info", None)
    monkeypatch.setattr(inside.signal_handling, "_set_worker_signal_handlers", lambda: None)
    loader = monai.data.ThreadDataLoader(range(3), use_thread_workers=True, num_workers=1)
    with pytest.warns(RuntimeWarning, match="its workers are not processes"):
        assert [batch.item() for batch in loader] == [0, 1, 2]
    torch.set_num_threads(threads)


def test_workers_that_loky_starts(tmp_path):
    pytest.importorskip("joblib")
    body = """
        import warnings
        from joblib.externals.loky.backend.context import get_context
        from shardloader import WorkerError, patch_dataloader
        warnings.showwarning = lambda message, *_: say(message)
        options = {"num_workers": 1, "multiprocessing_context": get_context("loky")}
        patch_dataloader()
        say(list(torch.utils.data.DataLoader(range(3), collate_fn=lambda b: b[0], **options)))
        try:
            list(ShardLoader(range(3), **options))
        except WorkerError as error:
            say(error)
    """
    *_, warning, batches, refusal = run(body, None, tmp_path).splitlines()
    assert "leaves this DataLoader to torch" in warning
    assert batches == "[0, 1, 2]"
    assert "cannot be started by 'loky'" in refusal


def test_workers_that_cannot_be_started(monkeypatch):
    def use_up_descriptors():
        monkeypatch.setattr(pool, "spare_descriptors", lambda: 9)

    assert_left_to_torch(DataLoader, "only 9 are left", use_up_descriptors)


def test_a_torch_that_has_lost_a_private_name(monkeypatch):
    def remove():
        monkeypatch.delattr(dataloader, "_sharding_worker_init_fn")

    assert_left_to_torch(DataLoader, "Upgrade shardloader", remove)


def test_a_torch_whose_iterator_has_lost_an_attribute(monkeypatch):
    initialise = dataloader._BaseDataLoaderIter.__init__

    def without_rank(iterator, loader):
        initialise(iterator, loader)
        del iterator._rank

    def rename():
        monkeypatch.setattr(dataloader._BaseDataLoaderIter, "__init__", without_rank)

    assert_left_to_torch(DataLoader, "_rank", rename)


@pytest.mark.filterwarnings("error")
def test_without_workers_there_is_nothing_to_say(patched):
    assert patch_dataloader() is patched
    assert [batch.item() for batch in DataLoader(range(2))] == [0, 1]
