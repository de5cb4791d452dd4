"""`verify` catches a manifest that repeats, drops or contradicts something."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from shardloader.cli.main import main
from shardloader.shards.manifest import Manifest
from tests.builders import write_format_1, write_shards
from tests.shards.cohorts import cohort, edit_manifest


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    samples = [{"key": f"case{n}", "x": np.arange(3), "label": n % 2} for n in range(6)]
    old = write_format_1(root / "1", samples, per_shard=2, classes="ab")
    for shard in old.glob("*.arrow"):
        shard.rename(old / f"data-{shard.name}")
    text = (old / "manifest.json").read_text().replace('"file": "', '"file": "data-')
    (old / "manifest.json").write_text(text)
    edit_manifest(old, lambda m: m["source"].update(class_counts=[3, 3]))
    return {1: old, 3: cohort(root / "3")}


def verify(folder):
    result = CliRunner().invoke(main, ["verify", str(folder)], catch_exceptions=False)
    return result.exit_code, result.output


BOTH = {
    "a shard twice": lambda m: m["shards"].append(m["shards"][0]),
    "a shard left out": lambda m: m["shards"].pop(),
    "no shards": lambda m: m["shards"].clear(),
    "a class left out": lambda m: m["classes"].pop(),
    "a shard without a field": lambda m: m["shards"][1]["extents"].pop("key"),
    "a field that nothing stores": lambda m: m["fields"].update(extra=m["fields"]["key"]),
    "a field left out": lambda m: m["fields"].pop("label"),
    "another type": lambda m: m["fields"]["label"].update(dtype="float64"),
    "another container": lambda m: m.update(container="hdf5"),
    "the other version": lambda m: m.update(version=4 - m["version"]),
    "source is null": lambda m: m.update(source=None),
    "skipped is text": lambda m: m["source"].update(skipped="none"),
    "a size as text": lambda m: m["shards"][0].update(nbytes="1"),
    "an offset as a float": lambda m: m["shards"][0]["extents"]["key"].update(values=[8.5, 10]),
}
WITH_TABLE = {
    "shards swapped": lambda m: m["shards"].reverse(),
    "classes swapped": lambda m: m["classes"].reverse(),
    "a split renamed": lambda m: m["table"]["splits"][0].update(name="val"),
    "other shares": lambda m: [split.update(samples=6) for split in m["table"]["splits"]],
    "a table outside": lambda m: m["table"].update(file="..\\t.feather"),
    "another checksum": lambda m: m["table"].update(checksum="xxh3_64:0"),
    "a table field twice": lambda m: m["table"]["fields"].append("age"),
}


@pytest.mark.parametrize("version", [1, 3])
def test_a_sound_folder_passes(originals, version):
    assert verify(originals[version])[0] == 0


@pytest.mark.parametrize(
    ("version", "edit"), [(1, name) for name in BOTH] + [(3, name) for name in BOTH | WITH_TABLE]
)
def test_an_edited_manifest_fails(originals, tmp_path, version, edit):
    folder = shutil.copytree(originals[version], tmp_path / "s")
    edit_manifest(folder, (BOTH | WITH_TABLE)[edit])
    code, output = verify(folder)
    assert (code, str(folder) in output) == (1, True)


@pytest.mark.parametrize(
    "text", ["", "[]", "[" * 100_000, '{"format": "a", "format": "shardloader"}']
)
def test_a_manifest_that_is_not_one_fails(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    code, output = verify(tmp_path)
    assert (code, "manifest.json is" in output) == (1, True)


def test_a_changed_byte_anywhere_in_the_table_fails(originals, tmp_path):
    name = Manifest.load(originals[3]).table.file
    sound = (originals[3] / name).read_bytes()
    for place in range(0, len(sound), len(sound) // 20):
        folder = shutil.copytree(originals[3], tmp_path / str(place))
        path = folder / name
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x55]) + sound[place + 1 :])
        code, output = verify(folder)
        assert (code, path.name in output) == (1, True)


def test_keys_from_a_later_release_are_ignored(originals, tmp_path):
    folder = shutil.copytree(originals[3], tmp_path / "s")
    edit_manifest(folder, lambda m: [part.update(new=1) for part in (m, m["table"], *m["shards"])])
    assert json.loads((folder / "manifest.json").read_text())["new"] == 1
    assert verify(folder)[0] == 0


def test_inspect_tells_the_version_and_what_the_table_holds(originals):
    def inspect(version, *flags):
        return CliRunner().invoke(main, ["inspect", str(originals[version]), *flags]).output

    assert "format 1" in inspect(1)
    assert all(fact in inspect(3) for fact in ("format 3", "subjects  6", "2, of 4, 4 samples"))
    found = json.loads(inspect(3, "--json"))
    assert (found["version"], found["subjects"], found["folds"]) == (3, 6, {"0": 4, "1": 4})
    assert found["columns"] == ["key", "subject", "split", "fold", "label", "site", "age"]


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_text_described_as_numbers_of_the_same_size_fails(tmp_path, container):
    folder = write_shards(tmp_path / "s", [{"x": b"ab"}] * 2, container)
    edit_manifest(folder, lambda m: m["fields"]["x"].update(dtype="float16"))
    code, output = verify(folder)
    assert (code, "field 'x'" in output) == (1, True)
