"""A Path or a BytesIO in a Python source is a file."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import ShardDataset, ShardLoader, SourceError, convert
from tests.conversion.trees import AFFINE, by_key, save, stored, voxels
from tests.sources.formats.scanner import write_series

SHAPE = (4, 5, 6)
MIRRORED = AFFINE @ np.array([[-1, 0, 0, 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def photo(seed=0, size=(96, 64)):
    noise = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(noise).resize(size)


def encoded(picture, format="JPEG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file


def in_memory(path):
    return io.BytesIO(path.read_bytes())


@pytest.mark.parametrize("as_value", [lambda path: path, in_memory], ids=["path", "buffer"])
@pytest.mark.parametrize("kind", ["pictures", "volumes"])
def test_files_give_what_they_give_in_a_tree(tmp_path, as_value, kind):
    case = tmp_path / "tree/a"
    case.mkdir(parents=True)
    if kind == "pictures":
        exif = Image.Exif()
        exif[274] = 6
        photo().save(case / "image.jpg", exif=exif)
        photo(1, (64, 96)).quantize(4).save(case / "gtv.png")
        options = {"size": 32}
    else:
        save(case / "image.nii.gz", voxels("image", SHAPE))
        save(case / "gtv.nii.gz", voxels("gtv", SHAPE), MIRRORED)
        options = {"spacing": 2}
    files = {path.name.partition(".")[0]: path for path in case.iterdir()}
    options["roles"] = {"gtv": "mask"}
    patterns = {name: f"{{id}}/{path.name}" for name, path in files.items()}
    convert(case.parent, tmp_path / "expected", fields=patterns, jobs=1, **options)
    sample = {"key": "a"} | {name: as_value(path) for name, path in files.items()}
    convert([sample], tmp_path / "out", **options)
    (found,), (expected,) = stored(tmp_path / "out"), stored(tmp_path / "expected")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_array_equal(found[name], value, strict=True)


@pytest.mark.parametrize("compress", [False, True])
def test_a_stream_of_mixed_colours_gives_rgb_batches(tmp_path, compress):
    files = [encoded(photo().convert(mode)) for mode in ("L", "RGB", "CMYK")]
    files += [encoded(photo().convert(mode), "PNG") for mode in ("1", "P", "LA", "RGBA")]
    convert(((file, 0) for file in files), tmp_path / "out", compress=compress)
    (batch,) = ShardLoader(tmp_path / "out", batch_size=len(files), shuffle=False, num_workers=0)
    expected = [np.asarray(Image.open(file).convert("RGB")).transpose(2, 0, 1) for file in files]
    assert_array_equal(batch["image"], expected)


def test_deep_pictures_and_targets_keep_their_channels_and_lost_alpha_is_told(tmp_path, caplog):
    deep = Image.fromarray(np.full((64, 96), 4000, np.uint16))
    sample = {
        "image": encoded(deep, "PNG"),
        "depth": encoded(photo().convert("L"), "PNG"),
        "logo": encoded(photo().convert("RGBA"), "PNG"),
        "raw": b"\xff\xd8\xff",
    }
    convert([sample], tmp_path / "out", roles={"depth": "target"})
    (found,) = stored(tmp_path / "out")
    assert [len(found[name]) for name in ("image", "depth", "logo")] == [1, 1, 3]
    assert found["image"].max() == 4000 and found["raw"] == sample["raw"]
    assert "'logo' has pictures with an alpha channel" in caplog.text


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_compress_keeps_the_bytes_of_unchanged_pictures_only(tmp_path, to):
    files = [encoded(photo(seed)) for seed in range(2)]

    def transform(sample):
        image = sample["image"]
        return {"image": image, "negative": 255 - image, "second": files[1]}

    options = {"compress": True, "dtype": "uint8", "transform": transform}
    convert([{"image": files[0]}], tmp_path / "out", to, **options)
    shards = b"".join(path.read_bytes() for path in (tmp_path / "out").glob("*.*"))
    assert all(file.getvalue() in shards for file in files)
    (found,) = stored(tmp_path / "out")
    assert_array_equal(found["negative"], 255 - found["image"])


def test_a_mask_file_is_turned_onto_an_array_or_refused(tmp_path):
    mask = voxels("mask", SHAPE)
    sample = {"image": voxels("image", SHAPE)[None], "affine": AFFINE}
    convert([sample | {"mask": save(tmp_path / "m.nii", mask, MIRRORED)}], tmp_path / "out")
    assert_array_equal(stored(tmp_path / "out")[0]["mask"][0], mask[::-1])
    elsewhere = save(tmp_path / "far.nii", mask, np.eye(4))
    with pytest.raises(SourceError, match=r"Sample 0: Field 'mask': .*far.nii does not lie on"):
        convert([sample | {"mask": elsewhere}], tmp_path / "refused")


def test_a_samples_own_affine_stays(tmp_path):
    path = save(tmp_path / "a.nii", voxels("a", SHAPE))
    convert([{"image": path, "affine": np.eye(4)}], tmp_path / "out")
    assert_array_equal(stored(tmp_path / "out")[0]["affine"], np.eye(4))


def test_files_are_measured_for_the_median_spacing(tmp_path):
    samples = [{"image": save(tmp_path / "a.nii", voxels("a", SHAPE))}] * 2
    convert(samples, tmp_path / "out", spacing="median")
    assert ShardDataset(tmp_path / "out")[1]["image"].shape == (1, *SHAPE)


def test_a_folder_is_one_dicom_series(tmp_path):
    (series := tmp_path / "tree/scan").mkdir(parents=True)
    write_series(series, [0, 2, 4])
    convert(series.parent, tmp_path / "expected", jobs=1)
    convert([{"image": series}], tmp_path / "out")
    for name in ("image", "affine"):
        assert_array_equal(*(stored(tmp_path / folder)[0][name] for folder in ("out", "expected")))
    with pytest.raises(SourceError, match="is a folder with no image"):
        convert([{"image": series.parent}], tmp_path / "refused")


@pytest.mark.parametrize("as_source", [list, iter])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encoded(photo()).getvalue()[:-400], "<scan> is damaged"),
        (b"words", r"<scan> cannot be read \(not an image or array\)"),
        (b"\x93NUMPY\1", "<scan> is damaged, or is not NumPy"),
        (encoded(photo(size=(900, 900))).getvalue(), "<scan> claims .* more than the limit"),
        (None, ".*gone.jpg cannot be opened"),
    ],
    ids=["truncated", "text", "array", "huge", "missing"],
)
def test_a_bad_file_is_named_or_skipped(tmp_path, as_source, content, cause):
    bad = tmp_path / "gone.jpg" if content is None else io.BytesIO(content)
    samples = [{"key": "good", "scan": encoded(photo())}, {"key": "bad", "scan": bad}]
    with pytest.raises(SourceError, match=f"Sample 1: Field 'scan': {cause}"):
        convert(as_source(samples), tmp_path / "refused", max_sample_size="1MB")
    convert(as_source(samples), tmp_path / "out", max_sample_size="1MB", on_error="skip")
    assert list(by_key(tmp_path / "out")) == ["good"]


def test_a_transform_may_open_a_path_itself(tmp_path):
    samples = [{"image": save(tmp_path / "a.npy", voxels("a", SHAPE))}]
    made = convert(samples, tmp_path / "opened", transform=lambda one: {"x": np.load(one["image"])})
    assert_array_equal(stored(made)[0]["x"], voxels("a", SHAPE))
    samples = [{"image": np.ones((3, 4, 4)), "name": tmp_path / "a.npy"}]
    made = convert(
        samples, tmp_path / "named", size=2, transform=lambda one: one | {"name": one["name"].name}
    )
    assert stored(made)[0]["name"] == "a.npy"
    with pytest.raises(SourceError, match="all its fields as files, or all as arrays"):
        convert(samples, tmp_path / "half", size=2, transform=dict)
