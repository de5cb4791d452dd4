"""On a real accelerator: pytest -m gpu, which fails if there is none."""

import subprocess
import sys

import pytest
import torch

from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader
from shardloader.bench.selftest import Selftest
from shardloader.loading.device import backend as devices
from tests.augmentation.scans import scan
from tests.builders import checked_labels, numbered_shards, write_shards

DEVICE = devices.pinning_device()
pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("large") / "s", 64, 1 << 21)


def keep_busy():
    """Queue slow work, so that the host runs far ahead of the device."""
    matrix = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(5):
        matrix = matrix @ matrix / 4096


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("staged", [False, True])
def test_batches_are_right_when_the_copies_lag(large, monkeypatch, workers, staged):
    if staged:
        monkeypatch.setattr(devices.Backend, "can_register", False)
    loader = ShardLoader(large, 4, True, num_workers=workers, device=DEVICE)
    errors = torch.zeros((), device=DEVICE)
    with devices.delayed_copies(keep_busy):
        for _ in range(3):
            for batch in loader:
                for key, image in zip(batch["key"], batch["image"], strict=True):
                    errors += (image != int(key.removeprefix("case"))).sum()
    assert errors.item() == 0
    assert DEVICE.type != "cuda" or loader.stats().pinned != staged


def test_a_users_dataset_arrives_on_the_device(source):
    batches = list(ShardLoader(source, 4, num_workers=2, device=DEVICE.type))
    assert {batch["image"].device for batch in batches} == {DEVICE}
    assert checked_labels(batches) == [*range(40)]


def test_casts_and_device_transform_run_there(shards):
    options = {"dtype": {"image": torch.bfloat16}, "device_transform": lambda b: b["image"] + 1}
    image = next(iter(ShardLoader(shards, 2, device=DEVICE, **options)))
    assert (image.device, image.dtype, image[:, 0].tolist()) == (DEVICE, torch.bfloat16, [1, 2])


def test_pinned_batches_are_safe_on_the_users_own_stream(large):
    module = torch.get_device_module(DEVICE)
    moved = []
    with module.stream(module.Stream()):
        for batch in ShardLoader(large, 4, num_workers=4, pin_memory=True):
            assert batch["image"].is_pinned()
            keep_busy()
            tensors = {
                name: batch[name].to(DEVICE, non_blocking=True) for name in ("image", "label")
            }
            moved.append({"key": batch["key"], **tensors})
    module.synchronize()
    assert checked_labels(moved) == [*range(64)]


def test_loaders_can_come_and_go(shards):
    for _ in range(5):
        with ShardLoader(shards, 4, num_workers=1, device=DEVICE) as loader:
            batch = next(iter(loader))
        assert checked_labels([batch]) == [0, 1, 2, 3]


class Growing:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((int(20_000 * 1.3**index),), index)


def test_slots_that_grow_are_pinned_again_while_copies_lag():
    with devices.delayed_copies(keep_busy):
        loader = ShardLoader(Growing(), num_workers=2, device=DEVICE)
        batches = list(loader)
    assert [batch.unique().tolist() for batch in batches] == [[index] for index in range(24)]
    assert DEVICE.type != "cuda" or loader.stats().pinned


def test_a_loop_that_never_waits_takes_a_bounded_amount_of_device_memory(large):
    module = torch.get_device_module(DEVICE)
    keep_busy()
    module.empty_cache()
    keep_busy()
    before = module.memory_reserved()
    for batch in ShardLoader(large, 2, num_workers=2, device=DEVICE):
        keep_busy()
        batch_bytes = batch["image"].nbytes
    assert module.memory_reserved() - before <= 8 * batch_bytes  # Of 32 batches.


def test_augmenting_on_the_device_never_makes_the_host_wait(tmp_path):
    if DEVICE.type != "cuda":
        pytest.skip("only CUDA reports when it makes the host wait")
    samples = [{"key": str(n), **scan((40, 40, 40), seed=n)} for n in range(8)]
    patches = RandomPatches(ShardDataset(write_shards(tmp_path / "s", samples)), 32, per_volume=4)
    everything = Augment.nnunet(elastic=2, bias_field=0.3, p=0.7)

    def watched(batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return everything(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    batches = list(ShardLoader(patches, 4, device=DEVICE, device_transform=watched))
    assert torch.cat([batch["mask"] for batch in batches]).unique().tolist() == [0, 3, 7]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_python_exits_quietly_with_copies_underway(large, method):
    options = f"num_workers=2, device='{DEVICE}', multiprocessing_context='{method}'"
    program = (
        "from shardloader import ShardLoader\n"
        f"batches = iter(ShardLoader({str(large)!r}, 4, {options}))\n"
        "print(next(batches)['label'].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0, 1, 2, 3]\n", "")


def test_the_selftest_passes():
    with Selftest(DEVICE) as test:
        assert [check for check in test.checks() if check.fault] == []
