"""JPEG and PNG files keep their bytes, and give the pixels that conversion read from them."""

import io

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader.errors import DamagedSample
from shardloader.shards.encodings.pictures import Form, Picture, keep_file
from shardloader.shards.manifest import SUFFIXES, Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.samples import whole
from shardloader.shards.writer import ShardWriter
from shardloader.sources.formats import Item, read
from tests.builders import write_shards


def picture_bytes(kind, mode="RGB", size=(67, 45), orientation=1, **options):
    rows, columns = np.indices(size[::-1])
    ramps = np.stack([rows * 255 // size[1], columns * 255 // size[0], rows * columns % 7], -1)
    image = Image.fromarray(ramps.astype(np.uint8))
    image = Image.fromarray(rows.astype(np.uint16) * 999) if mode == "I;16" else image.convert(mode)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    image.save(file, kind, exif=exif, **options)
    return file.getvalue()


@pytest.fixture
def converted(tmp_path):
    """A file's pixels as conversion reads them, and the Picture that stands for them."""

    def convert(data, **colours):
        path = tmp_path / "picture"
        path.write_bytes(data)
        item = Item("jpeg" if data[0] == 0xFF else "png", "picture", path, (path,))
        pixels = read(item, **colours)["image"]
        return pixels, keep_file(data, pixels)

    return convert


def stored(folder, *images, container="arrow"):
    samples = [{"key": f"case{n}", "image": image} for n, image in enumerate(images)]
    write_shards(folder / "s", samples, container, per_shard=2, codec="deflate")
    return ShardReader(folder / "s", Manifest.load(folder / "s"))


@pytest.mark.parametrize("colours", [{}, {"rgb": True}, {"raw_palette": True}])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("L", "RGB", "CMYK")]
    + [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")],
)
def test_every_colour_mode_keeps_its_file(tmp_path, converted, kind, mode, colours):
    data = picture_bytes(kind, mode, orientation=6)
    pixels, picture = converted(data, **colours)
    reader = stored(tmp_path, picture)
    assert reader.storable("image", 0).data == data
    assert_array_equal(reader.value("image", 0), pixels, strict=True)


def test_a_file_that_gives_other_pixels_is_not_kept(converted):
    data = picture_bytes("JPEG")
    pixels, _ = converted(data)
    assert keep_file(data, pixels ^ 1) is None
    assert keep_file(data, pixels[:, 1:]) is None
    deep, _ = converted(data := picture_bytes("PNG", "I;16"))
    assert keep_file(data, deep.astype(np.uint8)) is None


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_files_and_arrays_share_a_field_whose_type_widens(tmp_path, converted, container):
    pixels, picture = converted(picture_bytes("JPEG"))
    deep = pixels.astype(np.uint16) * 200
    reader = stored(tmp_path, pixels, picture, deep, deep, picture, container=container)
    assert reader.fields["image"].encoding.name == "picture"
    samples, box = reader.select(np.arange(5)), np.s_[1:3, 5:20, 7:60]
    assert_array_equal(samples.gather("image"), [pixels, pixels, deep, deep, pixels])
    assert_array_equal(samples.read_box("image", 1, box), pixels[box].astype("u2"), strict=True)
    assert reader.storable("image", 1).data == picture.data


@pytest.mark.parametrize("codec", [None, "lz4"])
def test_a_picture_moves_to_another_container_as_a_file_or_as_pixels(tmp_path, converted, codec):
    pixels, picture = converted(picture_bytes("PNG"))
    with ShardWriter(tmp_path / f"a{SUFFIXES['hdf5']}", codec=codec) as writer:
        writer.add({"image": stored(tmp_path, picture).storable("image", 0)})
        (sample,) = writer.finish().samples(tmp_path)
    assert_array_equal(sample["image"].decode() if codec else sample["image"], pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_shows_the_same_box(tmp_path, converted, orientation):
    pixels, picture = converted(picture_bytes("JPEG", size=(201, 169), orientation=orientation))
    samples, box = stored(tmp_path, picture).select(np.array([0])), np.s_[0:3, 21:150, 40:169]
    for wanted, side in [(100, 129), (60, 64), (30, 32), (9, 16)]:
        reduced = samples.read_reduced("image", 0, box, (wanted, wanted))
        assert all(side <= found <= side + 1 for found in reduced.shape[1:])
        # Two channels are ramps, so their means tell where the box lies: here to half a pixel.
        shift = reduced[:2].mean((1, 2)) - pixels[box][:2].mean((1, 2))
        assert np.abs(shift).max() * 169 / 255 < 0.5 * 129 / side


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_blocks": 3}]
)
def test_stopping_below_the_box_changes_no_pixel(converted, options):
    noise, file = np.random.default_rng(0).integers(0, 256, (160, 48, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", **options)
    pixels, picture = converted(file.getvalue())
    halved = picture.decode_reduced(whole(pixels.shape), (80, 24))
    for bottom in range(8, 160, 6):
        box = np.s_[0:3, 4:bottom, 0:48]
        assert_array_equal(picture.decode_reduced(box, (160, 48)), pixels[box])
        assert_array_equal(picture.decode_reduced(box, (1, 24)), halved[:, 2 : bottom // 2])


def test_stopping_below_the_box_changes_no_pixel_of_an_unfinished_progressive_jpeg(converted):
    blocks = np.random.default_rng(0).integers(0, 256, (10, 3, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks.repeat(16, 0).repeat(16, 1)).save(file, "JPEG", progressive=True)
    first_scan = b"\xff\xda".join(file.getvalue().split(b"\xff\xda")[:2])
    pixels, picture = converted(first_scan + b"\xff\xd9")
    assert picture.form == Form.JPEG
    for bottom in range(8, 160, 4):
        box = np.s_[0:3, 0:bottom, 0:48]
        assert_array_equal(picture.decode_reduced(box, (160, 48)), pixels[box])


@pytest.mark.parametrize(("sampling", "encoded_as"), [(0x14, "420"), (0x41, "420"), (0x12, "422")])
def test_a_jpeg_of_any_colour_sampling_keeps_its_file(tmp_path, converted, sampling, encoded_as):
    data = bytearray(picture_bytes("JPEG", size=(64, 64), subsampling=":".join(encoded_as)))
    data[data.index(b"\xff\xc0") + 11] = sampling  # As many blocks to a unit, laid out otherwise.
    pixels, picture = converted(bytes(data))
    samples, box = stored(tmp_path, picture).select(np.array([0])), np.s_[0:3, 3:20, 5:50]
    assert picture.data == data
    assert_array_equal(samples.gather("image"), [pixels])
    assert_array_equal(samples.read_reduced("image", 0, box, (17, 45)), pixels[box])


def test_a_lossless_jpeg_is_never_reduced(tmp_path, converted):
    grey = np.random.default_rng(0).integers(0, 256, (160, 48), np.uint8)
    _, picture = converted(bytes(imagecodecs.jpeg8_encode(grey, lossless=True)))
    samples, box = stored(tmp_path, picture).select(np.array([0])), np.s_[0:1, 8:72, 0:48]
    assert_array_equal(samples.read_reduced("image", 0, box, (4, 4)), grey[None][box])


def test_a_png_is_never_reduced(tmp_path, converted):
    pixels, picture = converted(picture_bytes("PNG"))
    samples = stored(tmp_path, picture).select(np.array([0]))
    assert_array_equal(samples.read_reduced("image", 0, whole(pixels.shape), (4, 4)), pixels)


def test_a_damaged_picture_names_its_sample(tmp_path, converted):
    pixels, picture = converted(picture_bytes("JPEG"))
    stored(tmp_path, picture, picture)
    path = next((tmp_path / "s").glob("*.arrow"))
    data = bytearray(path.read_bytes())
    data[data.rindex(picture.data) + picture.nbytes - 40] ^= 1
    path.write_bytes(data)
    reader = ShardReader(path.parent, Manifest.load(path.parent))
    assert_array_equal(reader.value("image", 0), pixels)
    with pytest.raises(DamagedSample, match=r"checksum.*'case1'"):
        reader.value("image", 1)


@pytest.mark.parametrize(("kind", "form"), [("JPEG", Form.JPEG), ("PNG", Form.COLOURS)])
def test_a_picture_larger_than_stated_is_not_decoded(tmp_path, kind, form):
    reader = stored(tmp_path, Picture(picture_bytes(kind), (3, 8, 8), np.dtype("u1"), form))
    with pytest.raises(DamagedSample, match=r"size \(45, 67\), not \(8, 8\).*'case0'"):
        reader.value("image", 0)
