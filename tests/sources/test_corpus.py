"""Real files from many scanners and tools, against values and geometry found by other readers."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardloader import ShardDataset, SourceError, convert
from shardloader.sources.formats import find_items, read, read_header
from tests.sources.formats.second_opinion import assert_as_dcm2niix

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
if not CORPUS.is_dir():
    pytest.skip("the corpus of real files is not beside this checkout", allow_module_level=True)

CASES = json.loads((CORPUS / "expected.json").read_text(encoding="utf-8"))["cases"]
VOLUMES = [
    pytest.param(case, volume, id=f"{case}/{volume['path']}")
    for case, expected in CASES.items()
    for volume in expected["volumes"]
]
PLACED_SERIES = [
    volume
    for volume in VOLUMES
    if volume.values[1]["format"] == "DICOM"
    and volume.values[1]["outcome"].startswith("convert")
    and volume.values[1].get("centroid_ras")
]


def found_in(case, folder):
    return find_items(CORPUS / case, sorted(path for path in folder.iterdir() if path.is_file()))


def item_for(case, expected):
    path = CORPUS / case / expected["path"]
    files = {path / name for name in expected["files"]} if path.is_dir() else {path}
    found = found_in(case, path if path.is_dir() else path.parent)
    if path in dict(found.ignored):
        assert expected["outcome"] == "convert_or_refuse"
        return None
    if files <= {item.path for item in found.localizers}:
        assert expected["outcome"] in ("convert_or_refuse", "split_or_refuse")
        return None
    (item,) = [item for item in found.items if files <= set(item.files)]
    return item


def as_the_reference_orders_it(array, kind):
    return array if kind == "array" else np.moveaxis(array, 0, -1)


def centroid(array, affine):
    weights = np.nan_to_num(array.astype(np.float64) - np.nanmin(array)).sum(axis=0)
    profiles = (weights.sum(axis=(1, 2)), weights.sum(axis=(0, 2)), weights.sum(axis=(0, 1)))
    index = [profile @ np.arange(len(profile)) / profile.sum() for profile in profiles]
    return (affine @ [*index, 1])[:3]


def assert_values(array, expected, kind):
    converted = expected.get("mode") == "CMYK"
    stats = expected["rgb_stats" if converted else "stats"]
    finite = array[np.isfinite(array)].astype(np.float64)
    scaled = (expected["scl_slope"], expected["scl_inter"]) != (1, 0)
    tolerance = 1e-2 if expected["format"] == "JPEG" else 1e-5 if scaled else 1e-9
    assert (array.size, array.size - finite.size) == (stats["count"], stats["nonfinite"])
    assert [finite.sum(), finite.min(), finite.max()] == pytest.approx(
        [stats["sum"], stats["min"], stats["max"]], rel=tolerance
    )
    if not converted:
        assert sorted(set(array.shape) - {1}) == sorted(set(expected["shape"]) - {1})
    if "sha256_f64" in expected and not scaled and not stats["nonfinite"]:
        ordered = np.ascontiguousarray(as_the_reference_orders_it(array, kind), "<f8")
        assert hashlib.sha256(ordered).hexdigest() == expected["sha256_f64"]


def assert_geometry(array, affine, expected):
    if "affine_ras" in expected:
        np.testing.assert_allclose(affine, expected["affine_ras"], atol=1e-4)
    if expected.get("centroid_ras"):
        np.testing.assert_allclose(centroid(array, affine), expected["centroid_ras"], atol=0.05)


def assert_quadrants(rgb, expected):
    top, left = rgb.shape[1] // 2, rgb.shape[2] // 2
    halves = (rgb[:, :top], rgb[:, top:])
    means = [[half[..., :left].mean(), half[..., left:].mean()] for half in halves]
    np.testing.assert_allclose(means, expected["rgb_quadrant_means"], rtol=0.01)


@pytest.mark.parametrize(("case", "expected"), VOLUMES)
def test_values_and_geometry_match_other_readers(case, expected):
    item = item_for(case, expected)
    if item is None:
        return
    if expected["outcome"] in ("refuse_or_warn", "split_or_refuse"):
        with pytest.raises(SourceError, match=f"{item.path.name}.*(uneven|orientations)"):
            read_header(item, 2**30)
        return
    header = read_header(item, 2**30)
    name = expected["key"] if len(header.arrays) > 1 else "image"
    array = read(item)[name]
    assert (array.shape, array.dtype) == (header.arrays[name].shape, header.arrays[name].dtype)

    assert_values(array, expected, header.kind)
    assert_geometry(array, header.affine, expected)
    if "rgb_quadrant_means" in expected:
        assert_quadrants(read(item, rgb=True)["image"], expected)


@pytest.mark.parametrize("case", CASES)
def test_companions_are_not_samples_and_bad_files_are_named(case):
    folders = {path.parent for path in (CORPUS / case).rglob("*") if path.is_file()}
    items = {item.path: item for folder in folders for item in found_in(case, folder).items}
    assert not items.keys() & {CORPUS / case / name for name in CASES[case]["not_samples"]}
    for bad in CASES[case]["bad_files"]:
        path = CORPUS / case / bad["path"]
        with pytest.raises(SourceError, match=f"{path.name}.*{bad['why']}"):
            read_header(items[path], 2**30)


@pytest.mark.parametrize(
    "case", sorted(set(CASES) - {"arrays", "bids_empty", "dicom_missing_slice"})
)
def test_conversion_stores_what_other_readers_find(case, tmp_path):
    convert(CORPUS / case, tmp_path / "out", layout="files", on_error="skip", jobs=1)
    dataset = ShardDataset(tmp_path / "out", split="all")
    stored = {sample["key"]: sample for sample in map(dataset.__getitem__, range(len(dataset)))}
    wanted = [v for v in CASES[case]["volumes"] if v["outcome"].startswith("convert")]
    for expected in wanted:
        if item := item_for(case, expected):
            sample = stored.pop(item.name)
            image = np.asarray(sample["image"])
            if "rgb_quadrant_means" in expected:
                assert_quadrants(image, expected)
                continue
            assert_values(image, expected, "volume")
            assert_geometry(image, np.asarray(sample["affine"]), expected)
    assert not stored


@pytest.mark.parametrize(("case", "expected"), PLACED_SERIES)
def test_dicom_matches_dcm2niix(case, expected, tmp_path):
    item = item_for(case, expected)
    (folder := tmp_path / "series").mkdir()
    for path in item.files:
        shutil.copy(path, folder)
    assert_as_dcm2niix(read(item)["image"], read_header(item, 2**30).affine, folder, tmp_path)
