import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shardloader import FormatError, SourceError, convert
from shardloader.cli.describe import as_text
from tests.conversion.trees import (
    by_key,
    save,
    stored,
    tree,
    without_spawning,  # noqa: F401
)

NNUNET = {"spacing": "median", "normalize": "ct", "jobs": 1}
MASK = np.zeros((8, 8, 8), np.uint8)
MASK[2:6, 2:6, 1:7] = 1
TRAINING = {"train/a": (1, 1, 2), "train/b": (1, 1, 3), "train/c": (0.5, 2, 5)}


def scan(seed):
    return np.random.default_rng(seed).normal(100 * seed, 40, MASK.shape).astype(np.int16)


def add_case(root, name, seed, spacing, masked=True):
    save(root / f"{name}.nii", scan(seed), np.diag([*spacing, 1]))
    if masked:
        save(root / f"{name}_mask.nii", MASK, np.diag([*spacing, 1]))


@pytest.fixture
def root(tmp_path):
    for seed, (name, spacing) in enumerate(TRAINING.items()):
        add_case(tmp_path / "source", name, seed, spacing)
    for name in "de":
        add_case(tmp_path / "source", f"val/{name}", 20, (4, 4, 9))
    return tmp_path / "source"


def assert_measured_on_training(figures):
    labelled = np.concatenate([scan(seed)[MASK > 0] for seed in range(3)])
    (channel,) = figures["foreground"]["image"]
    assert figures["spacing"] == [1, 1, 3]
    assert_allclose([channel["mean"], channel["std"]], [labelled.mean(), labelled.std()])
    bounds = np.percentile(labelled, [0.5, 99.5], method="inverted_cdf")
    assert_allclose([channel["low"], channel["high"]], bounds)


def test_figures_come_from_the_training_split_alone(root, tmp_path):
    summary = convert(root, tmp_path / "out", **NNUNET)
    assert_measured_on_training(summary.source["figures"])
    low, high, mean, std = summary.source["figures"]["foreground"]["image"][0].values()
    samples = by_key(summary)
    assert_allclose(
        samples["train/b"]["image"][0], (scan(1).clip(low, high) - mean) / std, atol=1e-6
    )
    assert samples["val/d"]["image"].shape == (1, 32, 32, 24)
    assert convert(root, tmp_path / "out", **NNUNET).status == "unchanged"


def test_the_split_is_made_before_anything_is_measured(root, tmp_path):
    summary = convert(root / "train", tmp_path / "out", split="train=0.34,val=0.66", **NNUNET)
    (key,) = by_key(summary, "train")
    assert summary.source["figures"]["spacing"] == list(TRAINING[f"train/{key}"])


def test_figures_stay_fixed_under_an_update(root, tmp_path):
    before = by_key(convert(root, tmp_path / "out", **NNUNET))
    add_case(root, "train/twin", 0, TRAINING["train/a"])
    add_case(root, "train/odd", 50, (3, 3, 9))
    summary = convert(root, tmp_path / "out", update=True, **NNUNET)
    assert_measured_on_training(summary.source["figures"])
    assert_array_equal(by_key(summary)["train/twin"]["image"], before["train/a"]["image"])


def test_new_scans_are_preprocessed_like_the_training_data(root, tmp_path):
    options = {**NNUNET, "orient": "LPS", "interpolation": "cubic", "dtype": "float16"}
    trained_on = convert(root, tmp_path / "out", **options)
    add_case(tmp_path / "new", "c", 2, TRAINING["train/c"], masked=False)
    (sample,) = stored(
        convert(tmp_path / "new", tmp_path / "2", preprocess_like=trained_on, jobs=1)
    )
    for name in ("image", "affine"):
        assert_array_equal(sample[name], by_key(trained_on)["train/c"][name], strict=True)
    with pytest.raises(ValueError, match="Leave out size"):
        convert(tmp_path / "new", tmp_path / "3", preprocess_like=trained_on, size=4)

    manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
    manifest["source"]["figures"]["spacing"] = [0]
    path.write_text(json.dumps(manifest))
    with pytest.raises(FormatError, match="does not say how it was preprocessed"):
        convert(tmp_path / "new", tmp_path / "3", preprocess_like=trained_on)


def test_a_dataset_from_python_is_measured_too(tmp_path):
    samples = [
        {"image": scan(seed)[None], "label": MASK[None], "affine": np.diag([*spacing, 1.0])}
        for seed, spacing in enumerate([*TRAINING.values(), (9, 9, 9)])
    ]
    summary = convert({"train": samples[:3], "val": samples[3:]}, tmp_path / "out", **NNUNET)
    assert_measured_on_training(summary.source["figures"])
    with pytest.raises(ValueError, match="preprocess_like"):
        convert(iter(samples), tmp_path / "2", **NNUNET)
    streamed = convert(iter(samples), tmp_path / "2", preprocess_like=summary)
    assert_array_equal(stored(streamed)[0]["image"], stored(summary)[0]["image"])
    assert streamed.source["figures"] == summary.source["figures"]


def test_a_dry_run_plans_with_the_median_but_reads_no_voxels(root, tmp_path):
    summary = convert(root, tmp_path / "out", dry_run=True, **NNUNET)
    assert summary.fields["image"].max_shape == (1, 32, 32, 24)
    assert summary.source["figures"] == {"spacing": [1, 1, 3]}
    assert "median spacing 1 x 1 x 3 mm" in as_text(summary)


@pytest.mark.parametrize(
    ("names", "cause"),
    [("a b", "found no labelled voxel"), ("val/a val/a_seg test/b", "splits are .*Name one train")],
)
def test_figures_need_training_masks(tmp_path, names, cause):
    with pytest.raises(SourceError, match=cause):
        convert(tree(tmp_path / "source", names), tmp_path / "out", **NNUNET)
