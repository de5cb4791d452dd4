"""On a real accelerator: pytest -m gpu, which fails if there is none."""

import pytest
import torch

from shardloader import ShardLoader
from shardloader.bench.selftest import Selftest
from shardloader.loading.device import backend as devices
from tests.builders import checked_labels, numbered_shards

DEVICE = devices.pinning_device()
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def _needs_a_device(request):
    if DEVICE is None:
        asked_for = request.config.getoption("markexpr") == "gpu"
        (pytest.fail if asked_for else pytest.skip)(f"torch {torch.__version__} finds no device")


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


def test_the_selftest_passes():
    with Selftest(DEVICE) as test:
        assert [check for check in test.checks() if check.fault] == []
