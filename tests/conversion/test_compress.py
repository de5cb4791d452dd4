"""--compress changes the size of the shards, and nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import convert
from shardloader.cli.describe import as_text
from tests.conversion.trees import identities, save, stored, without_spawning  # noqa: F401


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assert_same_samples(first, second):
    for ours, theirs in zip(stored(first), stored(second), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            assert_array_equal(ours[name], value, strict=True)


@pytest.fixture
def scans(tmp_path):
    """Noisy heads of two sizes in empty space, with masks."""
    for number in range(3):
        shape = (80, 76 + number, 64)
        radius = sum(axis**2 for axis in np.ogrid[tuple(slice(-1, 1, n * 1j) for n in shape)])
        noise = np.random.default_rng(number).normal(900 * (1 - radius), 20)
        image, mask = ((radius < 0.7) * noise).astype(np.int16), (radius < 0.05).astype(np.uint8)
        save(tmp_path / "scans" / "imagesTr" / f"{number}.nii.gz", image)
        save(tmp_path / "scans" / "labelsTr" / f"{number}.nii.gz", mask)
    return tmp_path / "scans"


@pytest.fixture
def photos(tmp_path):
    for number, name in enumerate(["cat/0.jpg", "cat/1.png", "dog/2.jpg", "dog/3.jpg"]):
        noise = np.random.default_rng(number).integers(0, 256, (40, 50 + number, 3), np.uint8)
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(noise).resize((400, 300 + number))
        picture.convert("L" if number == 3 else "RGB").save(path)
    return tmp_path / "photos"


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
@pytest.mark.parametrize("steps", [{}, {"normalize": "zscore", "size": 80}])
def test_scans_keep_their_values_in_no_more_space_than_their_files(scans, tmp_path, to, steps):
    plain = convert(scans, tmp_path / "plain", to, jobs=1, **steps)
    small = convert(scans, tmp_path / "small", to, jobs=1, compress=True, **steps)
    assert_same_samples(small, plain)
    assert small.nbytes <= size_of(scans)
    assert "--compress saves space" in as_text(plain)
    assert "--compress" not in as_text(small)
    assert {"arrow": "as zstd chunks", "hdf5": "as deflate chunks"}[to] in as_text(small)


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_photos_keep_their_pixels_and_their_size(photos, tmp_path, to):
    small = convert(photos, tmp_path / "small", to, jobs=1, compress=True)
    assert_same_samples(small, convert(photos, tmp_path / "plain", to, jobs=1))
    assert small.nbytes < 1.05 * size_of(photos)


def darken_dogs(sample):
    return {**sample, "image": sample["image"] // 2} if "dog" in sample["key"] else sample


@pytest.mark.parametrize("steps", [{"size": 64}, {"transform": darken_dogs}])
def test_a_photo_that_was_changed_is_stored_as_changed(photos, tmp_path, steps):
    small = convert(photos, tmp_path / "small", jobs=1, compress=True, **steps)
    assert_same_samples(small, convert(photos, tmp_path / "plain", jobs=1, **steps))


@pytest.mark.parametrize("kind", [list, iter])
def test_a_codec_alone_compresses_a_python_source(tmp_path, kind):
    samples = [{"image": np.full((50, 50), n, np.float32)} for n in range(3)]
    summary = convert(kind(samples), tmp_path / "s", codec="lz4")
    assert summary.fields["image"].encoding.codec == "lz4"
    assert_array_equal([one["image"] for one in stored(summary)], [s["image"] for s in samples])


def test_an_unknown_codec_is_refused(scans, tmp_path):
    with pytest.raises(ValueError, match="codec must be one of deflate, zstd, lz4, not 'xz'"):
        convert(scans, tmp_path / "s", codec="xz")


@pytest.mark.parametrize("source", ["scans", "photos"])
def test_a_folder_changes_container_and_compression_and_keeps_its_values(request, tmp_path, source):
    steps = {"normalize": "zscore"} if source == "scans" else {}
    small = convert(request.getfixturevalue(source), tmp_path / "a", compress=True, jobs=1, **steps)
    moved = convert(small.path, tmp_path / "b", "hdf5", compress=True, jobs=1)
    plain = convert(moved.path, tmp_path / "c", jobs=1)
    assert moved.nbytes < 1.15 * small.nbytes < plain.nbytes / 2
    assert not any(field.is_encoded for field in plain.fields.values())
    assert_same_samples(plain, small)


def test_an_update_compresses_a_folder_and_then_adds_to_it(scans, tmp_path):
    (late := tmp_path / "late").mkdir()
    for kind in ("imagesTr", "labelsTr"):
        (scans / kind / "2.nii.gz").rename(late / kind)
    plain = convert(scans, tmp_path / "s", jobs=1)
    small = convert(scans, plain.path, jobs=1, update=True, compress=True)
    assert small.nbytes < plain.nbytes / 3
    before = identities(small)
    for kind in ("imagesTr", "labelsTr"):
        (late / kind).rename(scans / kind / "2.nii.gz")
    grown = convert(scans, plain.path, jobs=1, update=True, compress=True)
    assert before.items() < identities(grown).items()
    assert convert(scans, plain.path, jobs=1, update=True).status == "unchanged"
    assert_same_samples(grown, convert(scans, tmp_path / "fresh", jobs=1))
