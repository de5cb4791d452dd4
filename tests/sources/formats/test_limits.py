"""Small files that claim, or inflate to, far more than they should."""

import bz2
import gzip
import math
import struct
import tracemalloc
import zipfile
import zlib

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from tests.conversion.trees import without_spawning  # noqa: F401
from tests.sources.formats.reading import dry_run, dry_run_refusal, header_refusal, load, refusal

TINY = np.arange(16, dtype=np.uint8).reshape(4, 4)
NO_LIMIT = 2**60
GIGABYTE_OF_ZEROS = gzip.compress(bytes(10**7)) * 100


def overwrite(path, marker, offset, new):
    data = bytearray(path.read_bytes())
    start = data.index(marker) + offset
    data[start : start + len(new)] = new
    path.write_bytes(data)


def write_nrrd(path, data, sizes="4 4", encoding="gzip", more=""):
    text = f"NRRD0004\ntype: uchar\ndimension: 2\nsizes: {sizes}\nencoding: {encoding}\n{more}\n"
    path.write_bytes(text.encode() + data)


def refusal_in_little_memory(folder):
    tracemalloc.start()
    try:
        message = refusal(folder)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    return message


@pytest.mark.parametrize(
    ("name", "marker", "offset", "size"),
    [
        ("a.gif", b"GIF8", 6, struct.pack("<2H", 40_000, 40_000)),
        ("a.j2k", b"\xff\x51", 6, struct.pack(">2I", 40_000, 40_000)),
        ("a.jp2", b"ihdr", 4, struct.pack(">2I", 40_000, 40_000)),
        ("a.webp", b"VP8L", 9, struct.pack("<I", 9_000 | 9_000 << 14)),
        ("a.bmp", b"BM", 18, struct.pack("<2I", 40_000, 40_000)),
        ("a.pgm", b"P5", 3, b"40000 40000 255 "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiny_picture_that_claims_to_be_huge_is_refused(tmp_path, name, marker, offset, size):
    Image.fromarray(TINY).save(tmp_path / name, lossless=True)
    overwrite(tmp_path / name, marker, offset, size)
    message = dry_run_refusal(tmp_path)
    assert name in message and "damaged" in message


@pytest.mark.parametrize("name", ["a.gif", "a.jp2", "a.webp", "a.png"])
def test_a_blank_mask_is_believed(tmp_path, name):
    Image.new("L", (1500, 1000)).save(tmp_path / name, lossless=True)
    assert load(tmp_path)[0].shape[1:] == (1000, 1500)


def write_sparse_hdf5(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan", shape, "u1", chunks=(4, 4))[:4, :4] = TINY


def write_blank_webp(path, shape):
    """A blank lossless WebP file is the same at every size, apart from its header."""
    Image.new("L", (4, 4)).save(path, lossless=True)
    overwrite(path, b"VP8L", 9, struct.pack("<I", shape[1] - 1 | shape[0] - 1 << 14))


def write_blank_tiff(path, shape):
    tile = imagecodecs.zstd_encode(bytes(2048**2))
    tiles = [tile] * (math.prod(shape) // 2048**2)
    tifffile.imwrite(
        path, iter(tiles), shape=shape, dtype="u1", compression="zstd", tile=(2048, 2048)
    )


@pytest.mark.parametrize(
    ("suffix", "write", "side"),
    [
        ("h5", write_sparse_hdf5, 30_000),
        ("webp", write_blank_webp, 9000),
        ("tif", write_blank_tiff, 24_576),
    ],
)
def test_a_huge_blank_mask_is_believed_beside_an_image_of_its_size(tmp_path, suffix, write, side):
    write(tmp_path / f"a_mask.{suffix}", (side, side))
    assert "no other file has its shape" in dry_run_refusal(tmp_path)

    if suffix == "h5":  # The images are holes in their files, and take no room.
        np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u1", (side, side))
    else:
        tifffile.imwrite(tmp_path / "a.tif", shape=(side, side), dtype="u1")
    assert "mask" in dry_run(tmp_path).fields


@pytest.mark.parametrize("compression", ["lzw", "packbits", "zstd", "jpeg"])
@pytest.mark.parametrize("tags", [("ImageWidth", "ImageLength"), ("TileWidth", "TileLength")])
def test_a_tiny_tiff_that_claims_to_be_huge_is_refused(tmp_path, compression, tags):
    tifffile.imwrite(
        tmp_path / "a.tif", TINY, compression=compression, tile=(16, 16), metadata=None
    )
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for tag in tags:
            file.pages[0].tags[tag].overwrite(40_000)
    assert "claims 1.6 GB" in dry_run_refusal(tmp_path)


def test_a_jpeg_inside_a_tiff_cannot_claim_more_than_the_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TINY, compression="jpeg")
    assert load(tmp_path)[0].shape == (1, 4, 4)
    overwrite(tmp_path / "a.tif", b"\xff\xc0", 5, struct.pack(">2H", 40_000, 40_000))
    assert "frame of 40000 x 40000 pixels" in refusal(tmp_path)


def test_ome_metadata_neither_invent_pages_nor_pull_in_other_files(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(
        path, np.stack([TINY, TINY + 1]), photometric="minisblack", metadata={"axes": "CYX"}
    )
    assert load(tmp_path)[0].shape == (2, 4, 4)
    text = tifffile.tiffcomment(path)

    tifffile.tiffcomment(path, text.replace('SizeT="1"', 'SizeT="2000000000"'))
    assert "claims 4,000,000,000" in header_refusal(tmp_path, NO_LIMIT)

    (tmp_path / "other").mkdir()
    tifffile.imwrite(
        tmp_path / "other" / "b.tif", np.stack([TINY, TINY]) * 0, photometric="minisblack"
    )
    link = 'PlaneCount="2"><UUID FileName="other/b.tif">urn:uuid:1</UUID></TiffData>'
    assert 'PlaneCount="2"/>' in text
    tifffile.tiffcomment(path, text.replace('PlaneCount="2"/>', link))
    assert_array_equal(load(tmp_path)[0][0], [TINY, TINY + 1])


def test_an_hdf5_dataset_that_is_hardly_written_is_refused(tmp_path):
    write_sparse_hdf5(tmp_path / "a.h5", (40_000, 40_000))
    assert "claims 1.6 GB" in dry_run_refusal(tmp_path)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "text"])
def test_a_tiny_nrrd_that_claims_to_be_huge_is_refused(tmp_path, encoding):
    write_nrrd(tmp_path / "a.nrrd", bytes(16), "40000 40000", encoding)
    assert "claims 1" in dry_run_refusal(tmp_path)


def test_a_nrrd_cannot_skip_more_lines_than_it_has(tmp_path):
    write_nrrd(tmp_path / "a.nrrd", bytes(16), encoding="raw", more=f"line skip: {10**12}\n")
    assert "skips 1,000,000,000,000 lines" in header_refusal(tmp_path)


@pytest.mark.parametrize("skip", [3, -1])
@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("bz2", bz2.compress)])
def test_a_nrrd_skips_lines_before_inflating_and_bytes_after(tmp_path, encoding, pack, skip):
    data = b"a line\n" + pack(b"abc" + TINY.tobytes())
    write_nrrd(tmp_path / "a.nrrd", data, "4 4", encoding, f"line skip: 1\nbyte skip: {skip}\n")
    assert_array_equal(load(tmp_path)[0][0, ..., 0], TINY.T)


@pytest.mark.parametrize(
    ("name", "kind"), [("a.nii.gz", nibabel.Nifti1Image), ("a.mgz", nibabel.MGHImage)]
)
def test_a_gzip_that_inflates_far_past_its_header_is_refused(tmp_path, name, kind):
    nibabel.save(kind(TINY[..., None], np.eye(4)), tmp_path / name)
    sound = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(sound + GIGABYTE_OF_ZEROS)
    assert "holds more than" in refusal_in_little_memory(tmp_path)


def write_metaimage(path, packed):
    text = "NDims = 2\nDimSize = 4 4\nElementType = MET_UCHAR\nCompressedData = True\n"
    path.write_bytes(f"{text}ElementDataFile = LOCAL\n".encode() + packed)


def write_hdf5(path, packed):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("scan", (4, 4), "u1", compression="gzip")
        try:
            dataset.id.write_direct_chunk((0, 0), packed)
        except OSError:
            pytest.skip(f"HDF5 {h5py.version.hdf5_version} cannot write so long a chunk")


def write_tiff(path, packed):
    tifffile.imwrite(path, iter([packed]), shape=(4, 4), dtype="u1", compression="zlib")


@pytest.fixture(scope="module")
def packed_zeros():
    return zlib.compress(bytes(120_000_000), 1)


@pytest.mark.parametrize("write", [write_nrrd, write_metaimage, write_hdf5, write_tiff])
def test_other_streams_that_inflate_far_past_their_header_are_refused(
    tmp_path, write, packed_zeros
):
    write(tmp_path / "a", packed_zeros)
    assert "holds more than the 16 bytes" in refusal_in_little_memory(tmp_path)


def test_an_npz_member_that_is_longer_than_its_array_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("a.npy", "w") as member:
        np.save(member, TINY)
        member.write(bytes(100_000))
    assert "holds more than the 16 bytes" in header_refusal(tmp_path)
