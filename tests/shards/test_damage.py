"""In a compressed folder, no changed byte gives a wrong value."""

import json

import numpy as np
import pytest

import shardloader
from shardloader import FormatError, ShardDataset, ShardLoader
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import Manifest
from tests.builders import write_shards
from tests.fixtures import checked
from tests.shards.cohorts import edit_manifest


@pytest.fixture(params=["arrow", "hdf5"])
def folder(request, tmp_path):
    options = {"to": request.param, "compress": True, "jobs": 1}
    return shardloader.convert(list(checked.samples(3)), tmp_path / "s", **options).path


def everything(folder):
    reader = ShardFolder(folder).reader()
    values = {n: [reader.value(n, row) for row in range(len(reader))] for n in reader.fields}
    described = {
        n: [(str(v.dtype), v.tolist()) if isinstance(v, np.ndarray) else v for v in own]
        for n, own in values.items()
    }
    return described, reader.fields, reader.classes, reader.table().to_pylist()


def flip(path, offset, bit=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.unlink()  # It may be mapped.
    path.write_bytes(data)


def test_a_flipped_bit_anywhere_is_an_error_or_changes_nothing(folder):
    sound, manifest, rng = everything(folder), Manifest.load(folder), np.random.default_rng(0)
    (shard,) = manifest.shards
    columns = [extent for field in shard.extents.values() for extent in field.values()]
    places = [(shard.file, rng.integers(at, at + n)) for at, n in columns * 3 if n]
    for name in (manifest.table.file, "manifest.json"):
        places += [(name, at) for at in rng.integers((folder / name).stat().st_size, size=60)]
    places.append(("manifest.json", (folder / "manifest.json").read_bytes().index(b"3,")))
    errors = 0
    for name, offset in places:
        flip(folder / name, offset, bit := 1 << int(rng.integers(3)))
        try:
            assert everything(folder) == sound, (name, offset)
        except FormatError:
            errors += 1
        flip(folder / name, offset, bit)
    assert errors > len(places) / 2


def test_a_damaged_affine_costs_only_its_own_sample(folder):
    (shard,) = Manifest.load(folder).shards
    flip(folder / shard.file, shard.extents["affine"]["values"][0] + 128 + 6)
    with pytest.raises(FormatError, match="fails its checksum in field 'affine' of sample 'case1'"):
        ShardDataset(folder)[1]
    loader = ShardLoader(folder, 3, num_workers=0, on_error="skip")
    assert [batch["key"] for batch in loader] == [["case0", "case2"]]


def test_a_manifest_may_be_laid_out_anew(folder):
    sound, path = everything(folder), folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), newline="\r\n")
    assert everything(folder) == sound


def test_shards_without_checksums_are_read_beside_those_that_have_them(tmp_path):
    """As after an update of a folder that release 0.2.0 wrote."""
    folder = write_shards(tmp_path / "s", list(checked.samples(5)), per_shard=3, codec="zstd")
    sound, (_, new) = everything(folder), Manifest.load(folder).shards
    edit_manifest(
        folder, lambda m: [c.pop("checksum", 0) for c in m["shards"][0]["extents"].values()]
    )
    assert everything(folder) == sound
    flip(folder / new.file, new.extents["affine"]["values"][0])
    with pytest.raises(FormatError, match="case3"):
        next(iter(ShardLoader(folder, 5, num_workers=0)))
