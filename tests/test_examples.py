import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch

import shardloader
from tests.distributed.launching import torchrun
from tests.scenarios.running import ROOT, linux_only


def python(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@linux_only
def test_the_classifier_trains_alone_and_resumes_under_torchrun(tmp_path):
    python("make_demo_data.py", tmp_path / "mri")
    shardloader.convert(tmp_path / "mri", shards := tmp_path / "mri.shards")
    options = [shards, "--checkpoint", tmp_path / "run.pt", "--epochs"]
    assert "epoch 0: loss" in python("train_classifier.py", *options, "1")
    resumed = torchrun(ROOT / "examples" / "train_classifier.py", *options, "2")
    assert "epoch 0" not in resumed and "4 batches, 16 samples" in resumed
    assert torch.load(tmp_path / "run.pt")["loader"]["epoch"] == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=linux_only)])
def test_the_unet_learns_and_writes_predictions_on_the_source_grid(tmp_path, ranks):
    affine = np.diag([-1.0, 1, 2, 1])
    for case in range(5):
        mask = np.zeros((20, 18 + case, 16), np.uint8)
        mask[4:14, 3 + case : 12 + case, 4:12] = 1
        image = (mask + np.random.default_rng(case).normal(0, 0.1, mask.shape)).astype(np.float32)
        for folder, array in (("imagesTr", image), ("labelsTr", mask)):
            (tmp_path / "task" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(array, affine).to_filename(
                tmp_path / "task" / folder / f"c{case}.nii.gz"
            )
    options = {"split": "train=0.8,val=0.2", "orient": "RAS", "normalize": "zscore"}
    shardloader.convert(tmp_path / "task", tmp_path / "s", **options)
    arguments = [
        tmp_path / "s",
        tmp_path / "out",
        "--classes",
        "2",
        "--size",
        "16",
        "--epochs",
        "4",
    ]
    script = ROOT / "examples" / "train_unet.py"
    output = python(script, *arguments) if ranks == 1 else torchrun(script, *arguments)
    assert float(output.split()[-1]) > 0.9
    (path,) = (tmp_path / "out").iterdir()
    prediction, truth = nibabel.load(path), nibabel.load(tmp_path / "task" / "labelsTr" / path.name)
    assert np.array_equal(prediction.affine, affine)
    assert (prediction.get_fdata() == truth.get_fdata()).mean() > 0.97
