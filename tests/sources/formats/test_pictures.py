import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from shardloader.sources.formats import read
from tests.sources.formats.reading import header_refusal, load, only_item, refusal

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
DEEP = np.random.default_rng(0).integers(0, 65536, (6, 9, 4), dtype=np.uint16)


def channels_first(picture):
    return np.moveaxis(np.atleast_3d(picture), 2, 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_stand_upright(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as picture:
        assert_array_equal(load(tmp_path)[0], channels_first(ImageOps.exif_transpose(picture)))


@pytest.mark.parametrize(
    ("mode", "name", "described", "channels"),
    [
        ("1", "a.png", "grey", 1),
        ("1", "a.tif", "grey", 1),
        ("L", "a.jpg", "grey", 1),
        ("LA", "a.png", "grey-alpha", 2),
        ("P", "a.png", "palette", 3),
        ("P", "a.tif", "palette", 3),
        ("P", "a.gif", "palette", 3),
        ("RGBA", "a.png", "rgba", 4),
        ("RGBA", "a.tif", "rgba", 4),
        ("CMYK", "a.jpg", "cmyk", 3),
        ("CMYK", "a.tif", "cmyk", 3),
    ],
)
def test_any_mode_can_be_had_as_rgb(tmp_path, mode, name, described, channels):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name)
    image, header = load(tmp_path)
    assert (header.picture_mode, len(image), image.dtype) == (described, channels, np.uint8)
    with Image.open(tmp_path / name) as picture:
        expected = channels_first(picture.convert("RGB")).astype(int)
    assert_allclose(read(only_item(tmp_path), rgb=True)["image"], expected, atol=1)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
@pytest.mark.parametrize("mode", ["P", "1"])
def test_a_mask_gives_its_indices(tmp_path, name, mode):
    classes = RGB[..., 0] % (3 if mode == "P" else 2)
    picture = Image.fromarray(classes if mode == "P" else classes.astype(bool))
    if mode == "P":
        picture.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    picture.save(tmp_path / name)
    mask = read(only_item(tmp_path), raw_palette=True)["image"]
    assert_array_equal(mask, classes[None], strict=True)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_stay_sixteen_bits(tmp_path, channels, name):
    picture = np.ascontiguousarray(DEEP[..., :channels].squeeze())
    if name == "a.png":
        (tmp_path / name).write_bytes(imagecodecs.png_encode(picture))
    else:
        tifffile.imwrite(tmp_path / name, picture, byteorder=">", compression="lzw")
    assert_array_equal(load(tmp_path)[0], channels_first(picture), strict=True)
    assert read(only_item(tmp_path), rgb=True)["image"].max() > 255


def test_an_animation_is_refused(tmp_path):
    frames = [Image.fromarray(RGB), Image.fromarray(~RGB)]
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    assert "animation" in header_refusal(tmp_path)


def test_a_jpeg_that_claims_too_many_pixels_is_refused(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    data = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(data.replace(b"\x08\0\x06\0\x09", b"\x08\x30\0\x30\0"))
    assert "cannot hold 12288 x 12288" in header_refusal(tmp_path)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_a_png_with_too_few_rows_is_not_taken_for_a_black_one(tmp_path, mode):
    Image.new(mode, (9, 6)).save(tmp_path / "a.png")
    assert not load(tmp_path)[0].any()
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[20:24] = struct.pack(">I", 7)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    assert "truncated" in refusal(tmp_path)


@pytest.mark.parametrize("appended", [False, True])
def test_tiff_pages_are_a_volume(tmp_path, appended):
    pages = DEEP.reshape(6, 4, 9)
    for part in pages if appended else [pages]:
        tifffile.imwrite(tmp_path / "a.tif", part, append=True, photometric="minisblack")
    image, header = load(tmp_path)
    assert_array_equal(image, pages[None])
    assert header.kind == "volume" and "without geometry" in header.warnings[0]


def test_tiff_channels_come_first_however_they_are_stored(tmp_path):
    stack = DEEP.reshape(3, 2, 4, 9)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    assert_array_equal(load(tmp_path)[0], stack.swapaxes(0, 1))
    tifffile.imwrite(tmp_path / "a.tif", channels_first(RGB), photometric="rgb", planarconfig=2)
    assert_array_equal(load(tmp_path)[0], channels_first(RGB))


def test_a_tiff_that_lost_its_last_pages_is_refused(tmp_path):
    pages = [Image.fromarray(np.full((40, 40), value, np.uint8)) for value in range(4)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        third_page = file.pages[2].offset
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:third_page])
    assert "truncated" in refusal(tmp_path)


def test_a_tiff_of_unrelated_images_is_refused(tmp_path):
    for picture in (RGB, RGB[:5, :7, 0]):
        tifffile.imwrite(tmp_path / "a.tif", picture, append=True)
    assert "2 different images" in header_refusal(tmp_path)


@pytest.mark.parametrize("name", ["a.pgm", "a.jp2"])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_values_are_kept_or_their_rescaling_is_told(tmp_path, name, bits):
    grey = (DEEP[..., 0] >> 16 - bits).astype(np.uint8 if bits == 8 else np.uint16)
    data = b"P5 9 6 %d\n" % (2**bits - 1) + grey.astype(grey.dtype.newbyteorder(">")).tobytes()
    if name == "a.jp2":
        data = imagecodecs.jpeg2k_encode(grey, level=0, bitspersample=bits)
    (tmp_path / name).write_bytes(data)
    image, header = load(tmp_path)
    if bits == 12:
        assert "0 to 4095, which is rescaled to 0 to 65535" in header.warnings[0]
    else:
        assert_array_equal(image[0], grey)
        assert not header.warnings
