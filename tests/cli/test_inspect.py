import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.ndimage import binary_erosion

from shardloader import convert
from shardloader.cli.main import main
from tests.conversion.trees import (
    save,
    tree,
    without_spawning,  # noqa: F401
)
from tests.shards.cohorts import edit_manifest


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(params=["arrow", "hdf5"])
def shards(tmp_path, request):
    names = [
        f"{place}_{role}"
        for place in ("train/x/a", "train/y/b", "val/y/c")
        for role in ("image", "mask")
    ]
    source = tree(tmp_path / "source", names)
    return convert(source, tmp_path / "out", request.param, shard_size=1, jobs=1).path


def test_inspect_prints_fields_classes_splits_and_size(shards):
    text = run("inspect", shards).output
    assert all(fact in text for fact in ("uint8 (1, 4, 5, 6)", "x (1), y (2)", "train 2, val 1"))
    document = json.loads(run("inspect", shards, "--json").output)
    assert list(document["fields"]) == ["key", "image", "affine", "mask", "label"]
    assert (document["samples"], document["splits"]) == (3, {"train": 2, "val": 1})
    assert document["nbytes"] == sum(path.stat().st_size for path in shards.glob("shard-*"))


def test_verify_names_every_bad_shard_and_no_good_one(shards):
    assert run("verify", shards).exit_code == 0
    flipped, good, missing = sorted(shards.glob("shard-*"))
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    missing.unlink()
    result = run("verify", shards)
    assert result.exit_code == 1
    assert [path.name in result.output for path in (flipped, good, missing)] == [True, False, True]
    assert run("inspect", shards).exit_code == 1


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_folder_without_shards_is_explained(tmp_path, command):
    result = run(command, tmp_path)
    assert (result.exit_code, "not a shard folder" in result.output) == (1, True)


def preview(source, tmp_path):
    shards = convert(source, tmp_path / "shards")
    assert run("inspect", shards.path, "--preview", tmp_path / "sheet.png").exit_code == 0
    with Image.open(tmp_path / "sheet.png") as sheet:
        return np.asarray(sheet).astype(int)


def test_the_preview_outlines_what_the_mask_marks_and_leaves_the_rest_visible(tmp_path):
    mask = np.zeros((20, 30, 10), np.uint8)
    mask[2:6, 20:28, 7:9] = 1
    for name in ("a_image.nii", "a_mask.nii"):
        save(tmp_path / "source" / name, mask, np.diag([-1.0, 1, 3, 1]))
    sheet = preview(tmp_path / "source", tmp_path)[:200]
    bright, tinted = sheet[..., 0] > 200, sheet[..., 0] - sheet[..., 2] > 50
    assert np.array_equal(tinted, bright & ~binary_erosion(bright))
    assert all(tinted[:, left : left + 192].any() for left in (10, 202, 394))


@pytest.mark.parametrize("options", [[], ["--augment", "flip=(0,)"]], ids=["stored", "augmented"])
def test_the_preview_shows_a_mask_of_any_name_or_form(tmp_path, options):
    image, mask = np.arange(512.0).reshape(1, 8, 8, 8), np.zeros((1, 8, 8, 8), np.uint8)
    mask[:, 3:6, 3:6, 3:6] = 1
    samples = [
        {"image": image, "mask": mask},
        {"image": image, "label": mask},
        {"seg": mask, "t1": image},
        {"image": image, "mask": np.concatenate([mask, 0 * mask])},
        {"image": image, "mask": np.concatenate([1 - mask, mask])},
    ]
    sheets = []
    for number, sample in enumerate(samples):
        shards, sheet = convert([sample], tmp_path / str(number)), tmp_path / f"{number}.png"
        assert run("inspect", shards.path, "--preview", sheet, *options).exit_code == 0
        sheets.append(sheet.read_bytes())
    assert sheets == [sheets[0]] * len(samples)


@pytest.mark.parametrize("name", ["sheet", "sheet.psd"])
def test_a_preview_needs_a_format_that_can_be_written(tmp_path, name):
    shards = convert([{"image": np.eye(3)}], tmp_path / "shards")
    result = run("inspect", shards.path, "--preview", tmp_path / name)
    assert (result.exit_code, "Use .png" in result.output) == (2, True)


@pytest.mark.parametrize(
    "image",
    [
        np.full((1, 8, 8, 1), np.nan),
        np.ones((2, 3, 8, 8, 8), np.complex64),
        np.ones((3, 8, 9), np.float32),
        np.ones((8, 9, 3), np.uint8),
        np.ones((1, 1, 1, 1), bool),
        np.eye(5),
    ],
)
def test_the_preview_draws_any_array(tmp_path, image):
    assert preview([{"key": "é" * 500, "scan": image}], tmp_path).shape[0] > 192


def test_a_preview_of_nothing_drawable_says_so(tmp_path):
    shards = convert([{"x": [1, 2]}], tmp_path / "shards")
    result = run("inspect", shards.path, "--preview", tmp_path / "sheet.png")
    assert (result.exit_code, "two or more axes" in result.output) == (1, True)


@pytest.mark.parametrize(
    "damage", [{"figures": 3}, {"figures": {"spacing": ["wide"]}}, {"withdrawn": [[1]]}], ids=str
)
def test_a_damaged_description_is_an_error_and_no_traceback(shards, damage):
    edit_manifest(shards, lambda manifest: manifest["source"].update(damage))
    result = run("inspect", shards)
    assert result.exit_code == 1 and "manifest.json" in result.output
