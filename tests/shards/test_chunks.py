"""Compressed arrays: exact, read box by box, and never wrong after damage."""

import re
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pyarrow
import pytest
from numpy.testing import assert_array_equal

from shardloader.errors import DamagedSample
from shardloader.kernels import compiling
from shardloader.schema import CODECS
from shardloader.shards.encodings import cache, choice, chunks, codecs
from shardloader.shards.encodings.levels import as_levels
from shardloader.shards.located import LocatedRows
from shardloader.shards.manifest import Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.samples import whole
from tests.builders import write_shards
from tests.conversion.trees import REPOSITORY

CONTAINERS = ["arrow", "hdf5"]


def scan(shape=(2, 40, 70, 33), dtype=np.int16, seed=0):
    """Smooth with a little noise, and empty at one side."""
    rng = np.random.default_rng(seed)
    values = sum(np.indices(shape, sparse=True)) + rng.integers(0, 3, shape)
    values[..., shape[-2] // 2 :, :] = 0
    return values.astype(dtype)


def zscore(image):
    return np.stack([(one - one.mean()) / one.std() for one in image * 1.0]).astype(np.float32)


def stored(folder, *images, container="arrow", codec="zstd"):
    samples = [{"key": f"case{n}", "image": image} for n, image in enumerate(images)]
    return write_shards(folder / f"{container}-{codec}", samples, container, codec=codec)


def select(folder):
    reader = ShardReader(folder, Manifest.load(folder))
    return reader.select(np.arange(len(reader)))


def read_whole(samples, row):
    return samples.read_box("image", row, whole(samples.shapes("image")[row]))


def size_of(folder):
    return sum(shard.nbytes for shard in Manifest.load(folder).shards)


@pytest.fixture
def unpacked(monkeypatch):
    """The voxels of every chunk that is decompressed."""
    sizes, inflate = [], codecs.byte_planes
    monkeypatch.setattr(
        codecs, "byte_planes", lambda *args: sizes.append(args[2]) or inflate(*args)
    )
    return sizes


@pytest.fixture(params=[True, False], ids=["kernel", "NumPy"])
def either_decoder(request, monkeypatch):
    monkeypatch.setattr(compiling, "is_numba_loaded", lambda: request.param)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", ["uint8", "int16", "zscore", "noise"])
def test_any_box_equals_that_slice_of_the_source(tmp_path, container, codec, kind, either_decoder):
    rng = np.random.default_rng(0)
    makers = {"zscore": lambda: zscore(scan()), "noise": lambda: rng.random((1, 40, 70, 33), "f4")}
    image = makers.get(kind, lambda: scan(dtype=kind))()
    samples = select(stored(tmp_path, image[:, :9], image, container=container, codec=codec))
    assert samples.shapes("image")[1] == image.shape
    assert_array_equal(read_whole(samples, 1), image, strict=True)
    for _ in range(20):
        box = tuple(slice(*sorted(rng.integers(0, n + 1, 2).tolist())) for n in image.shape)
        out = np.full(image[box].shape[::-1], np.nan).T  # Another type, and other strides.
        samples.copy_box("image", 1, box, out)
        assert_array_equal(out, image[box])


@pytest.mark.parametrize("shape", [(), (0, 3), (70_000,), (3, 300, 1), (900, 2, 2, 2), (2,) * 9])
def test_odd_shapes_share_a_field(tmp_path, shape):
    odd = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    for container in CONTAINERS:
        samples = select(stored(tmp_path, scan(dtype=np.uint8), odd, container=container))
        assert_array_equal(read_whole(samples, 1), odd, strict=True)


def test_every_chunk_shape_is_one_that_the_reader_accepts():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        shape = tuple((2 ** rng.uniform(0, 9, rng.integers(1, 7))).astype(int).tolist())
        chunk = chunks.choose_chunk_shape(shape)
        assert np.prod(chunk) <= 1.5 * chunks.CHUNK_VOXELS
        assert all(edge <= size for edge, size in zip(chunk, shape, strict=True))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_normalised_integers_are_stored_as_integers_and_keep_every_bit(tmp_path, dtype):
    image = zscore(scan()).astype(dtype)
    image[0, 0, 0, :4] = [np.nan, -np.inf, -0.0, 0.0]
    folder = stored(tmp_path, image, container="hdf5", codec="deflate")
    assert read_whole(select(folder), 0).tobytes() == image.tobytes()
    with h5py.File(folder / Manifest.load(folder).shards[0].file) as file:
        codes, levels = file["image/values/0"][:], file["image/levels/0"][:]
    assert codes.dtype == np.uint8
    assert np.stack([levels[c][codes[c]] for c in range(2)]).tobytes() == image.tobytes()


def test_normalising_costs_almost_no_space(tmp_path):
    image = np.random.default_rng(0).integers(0, 999, (2, 48, 48, 48), np.int16)
    assert size_of(stored(tmp_path / "a", zscore(image))) < 1.05 * size_of(stored(tmp_path, image))


def test_differences_are_stored_only_where_they_are_smaller():
    noise = np.random.default_rng(0).integers(0, 3, (1, 32, 32, 32), np.uint8)
    smooth = noise.cumsum(1, np.uint8)
    assert chunks.encode_chunks(smooth, "zstd", for_hdf5=False).chunking.differences
    assert not chunks.encode_chunks(noise, "zstd", for_hdf5=False).chunking.differences


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_the_documented_recipes_read_the_default_forms(tmp_path, container, dtype):
    names = {"np": np, "pyarrow": pyarrow}
    page = (REPOSITORY / "docs/reference/format.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^def .*\n(?:    .*\n)+", page, re.M)), names)
    walk = np.random.default_rng(0).integers(0, 3, (1, 40, 50, 33)).cumsum(1)  # Has differences.
    images = [one.astype(dtype) for one in (scan(), walk, walk * scan(walk.shape))]
    folder = stored(tmp_path, *images, container=container, codec=choice.DEFAULT_CODECS[container])
    path = folder / Manifest.load(folder).shards[0].file
    for row, image in enumerate(images):
        if container == "arrow":
            found = names["read_arrow"](pyarrow.ipc.open_file(path).read_all(), "image", row)
        else:
            with h5py.File(path) as file:
                found = names["read_hdf5"](file["image"], row)
        assert_array_equal(found, image, strict=True)


def test_a_box_decodes_only_its_chunks_and_neighbouring_slices_share_them(tmp_path, unpacked):
    image = np.random.default_rng(0).integers(0, 99, (1, 64, 64, 96), np.int16)
    folder = stored(tmp_path, image)
    reader = ShardReader(folder, Manifest.load(folder))
    for z in range(32, 64):
        box = (*whole(image.shape)[:3], slice(z, z + 1))
        assert_array_equal(reader.select(np.array([0])).read_box("image", 0, box), image[box])
    assert unpacked == [32**3] * 4


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("shape", [(70, 300), (2, 40, 70, 33), (2, 2, 9, 20, 33)])
def test_a_box_can_be_mirrored_and_cast_as_it_is_decoded(tmp_path, dtype, shape, either_decoder):
    image = scan(shape) - 50
    box = tuple(slice(n // 7, n) for n in shape)
    for number, values in enumerate([image, (image / 4).astype(np.float32)]):
        room = np.zeros([n + 1 for n in shape], dtype)
        out = room[box][..., ::-1, ::-1]
        select(stored(tmp_path / str(number), values)).copy_box("image", 0, box, out)
        assert_array_equal(out, values[box].astype(dtype))
        out[...] = 0
        assert not room.any()


def test_a_code_beyond_the_levels_is_refused(tmp_path, monkeypatch, either_decoder):
    def too_few(channels):
        codes, levels = as_levels(channels)
        return codes, levels[:, :-1]

    monkeypatch.setattr(chunks, "as_levels", too_few)
    with pytest.raises(DamagedSample, match="sample 'case0'"):
        read_whole(select(stored(tmp_path, zscore(scan((1, 20, 30, 30))))), 0)


def test_decoding_a_volume_takes_fixed_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "DECODED_BYTES", 200_000)
    image = zscore(np.random.default_rng(0).integers(0, 999, (1, 128, 128, 128)))
    samples, out = select(stored(tmp_path, image)), np.empty_like(image)
    tracemalloc.start()
    samples.gather("image", out=out[np.newaxis])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(out, image)
    assert peak < image.nbytes / 8


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_box_needs_no_byte_that_was_not_announced(tmp_path, monkeypatch, container):
    image, box = zscore(scan()), np.s_[1:2, 5:30, 3:20, 0:33]
    folder = stored(tmp_path, scan(), image, container=container)
    announced = []

    def record(rows, wanted):
        announced.extend(np.broadcast(wanted.starts, wanted.sizes))

    monkeypatch.setattr(LocatedRows, "require", record)
    select(folder).expect("image", {1: box})
    path = folder / Manifest.load(folder).shards[0].file
    data = path.read_bytes()
    sparse = bytearray(len(data))
    for start, size in announced:
        sparse[start : start + size] = data[start : start + size]
    assert sum(size for _, size in announced) < len(data) / 4
    path.write_bytes(sparse)
    assert_array_equal(select(folder).read_box("image", 1, box), image[box])


@pytest.mark.parametrize(("container", "codec"), [("arrow", "lz4"), ("hdf5", "deflate")])
def test_a_flipped_bit_names_the_sample_and_never_gives_wrong_voxels(tmp_path, container, codec):
    images = [zscore(scan((1, 9, 20, 30))), zscore(scan((1, 9, 30, 30)))]
    folder = stored(tmp_path, *images, container=container, codec=codec)
    shard, rng = Manifest.load(folder).shards[0], np.random.default_rng(0)
    path = folder / shard.file
    sound = path.read_bytes()
    for column, (start, size) in shard.extents["image"].items():
        refused = 0
        for position in rng.integers(start, start + size, 12).tolist():
            if column == "values" and any(
                first <= position < first + length
                for first, length in shard.extents["key"].values()
            ):
                continue
            damaged = bytearray(sound)
            damaged[position] ^= 1 << position % 8
            path.unlink()
            path.write_bytes(damaged)
            reader = ShardReader(folder, Manifest.load(folder))
            for row, image in enumerate(images):
                try:
                    assert_array_equal(reader.value("image", row), image)
                except DamagedSample as error:
                    assert f"field 'image' of sample 'case{row}'" in str(error)
                    refused += 1
            del reader  # Windows deletes no mapped file.
        assert refused, column


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("voxels", [100, 1 << 22])
def test_a_chunk_of_another_size_is_refused_despite_its_checksum(
    tmp_path, monkeypatch, codec, voxels
):
    def encode(*args, **options):
        wrong = codecs.pack(np.zeros(voxels, np.int16), codec)
        return replace(chunks.encode_chunks(*args, **options), chunks=[wrong])

    monkeypatch.setattr(choice, "encode_chunks", encode)
    samples = select(stored(tmp_path, scan((1, 16, 16, 16)), codec=codec))
    tracemalloc.start()
    with pytest.raises(DamagedSample, match=r"stated 8192 bytes.*'case0'"):
        read_whole(samples, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_small_fields_stay_raw(tmp_path):
    sample = {"image": scan(), "affine": np.eye(4), "features": np.ones(2048, "f4"), "age": 3}
    fields = Manifest.load(write_shards(tmp_path / "s", [sample], codec="zstd")).fields
    assert [name for name, field in fields.items() if field.is_encoded] == ["image"]
