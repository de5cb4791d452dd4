"""The augmentation benchmarks run, on tiny data. No speed is asserted."""

import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import augmentation, augmented_training, gpu_training, pictures
from benchmarks.harness import Effort
from tests.scenarios.running import linux_only


def hide(monkeypatch, package):
    """With its modules, which an earlier test may have imported."""
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def in_this_process(tmp_path, monkeypatch):
    monkeypatch.setattr(augmentation, "DATA", tmp_path)
    monkeypatch.setattr(augmentation, "isolated", lambda function, *values: function(*values))


@linux_only
def test_the_speed_benchmark_reports_ours_and_says_which_peer_is_missing(
    in_this_process, monkeypatch
):
    hide(monkeypatch, "medrs")
    report = augmentation.report(augmentation.run(["noise", "slices"], 0.02, count=2, scale=0.1))
    assert "| ShardLoader |" in report and "not run: medrs" in report and "| axis 2 |" in report


@linux_only
def test_the_picture_benchmark_runs_each_work(tmp_path, monkeypatch):
    hide(monkeypatch, "albumentations")
    monkeypatch.setattr(pictures, "DATA", tmp_path)
    monkeypatch.setattr("benchmarks.harness.isolated", lambda function, *values: function(*values))
    report = pictures.report(pictures.run(Effort(seconds=0.01, repeats=1, scale=0)))
    assert report.count("| ShardLoader |") == report.count("not run: albumentations") == 5


def test_the_training_benchmark_gives_a_dice_for_each_arm(in_this_process, monkeypatch):
    hide(monkeypatch, "batchgeneratorsv2")  # Slow to import.
    source = augmentation.generate(5, 1, (16, 16, 16)) / "nifti"
    sizes = {"classes": 4, "size": 16, "per_volume": 1, "epochs": 2, "seeds": 1}
    results = augmented_training.run(
        SimpleNamespace(source=source, device="cpu", workers=0, **sizes)
    )
    (plain,), (augmented,) = results["none"], results["Augment.nnunet()"]
    assert plain["steps"] == augmented["steps"] == 4 and plain["dice"] != augmented["dice"]
    report = augmented_training.report(results)
    assert "mean held-out Dice" in report and "not run: batchgeneratorsv2" in report


@linux_only
def test_the_gpu_benchmark_trains_from_each_loader(in_this_process, monkeypatch):
    hide(monkeypatch, "batchgeneratorsv2")
    report = gpu_training.run(torch.device("cpu"), [1], 0.01, count=2, scale=0.07, widths=(4, 8))
    assert report.count("% |") == 3 and "not run: batchgeneratorsv2" in report
