"""What any release wrote, every later one reads."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import shardloader
from shardloader import RandomPatches, ShardDataset
from shardloader.cli.main import main
from shardloader.loading.order.state import STATE_VERSIONS
from shardloader.shards.manifest import FORMAT_VERSION, Manifest
from tests.fixtures import checked, cohort, plans
from tests.fixtures.generate import HERE, STATES, next_batch, sample, stateful_loaders

VERSION_2 = HERE / "shards-v2"


def open_verified(folder, version):
    assert Manifest.load(folder).version == version
    result = CliRunner().invoke(main, ["verify", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return ShardDataset(folder, split="all")


def assert_resume(path, loaders):
    saved = json.loads(path.read_text())
    assert saved.keys() == loaders.keys()
    for name, (loader, key) in loaders.items():
        loader.load_state_dict(saved[name]["state"])
        assert next_batch(iter(loader), key) == saved[name]["next"], name


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_shards_of_every_version_open_whole(version, container):
    data = open_verified(HERE / f"shards-v{version}" / container, version)
    assert data.table["split"].to_pylist() == ["train"] * 4 + ["val"] * 2
    for index, found in enumerate(data):
        assert list(found) == list(sample(index))
        for name, value in sample(index).items():
            assert np.array_equal(found[name], value)


@pytest.mark.parametrize("name", cohort.VOLUMES)
def test_a_compressed_cohort_of_version_2_opens_whole(name):
    data = open_verified(VERSION_2 / name, 2)
    rows = data.table.to_pylist()
    assert [row.pop("fold") for row in rows] == [0, 0, 1, 1, None, None]
    assert rows == [cohort.visit(number) for number in range(cohort.SUBJECTS)]
    for number, found in enumerate(data):
        image, mask = cohort.volume(number)
        assert np.array_equal(found["image"][0], image) and np.array_equal(found["mask"][0], mask)
        assert (found["label"], found["site"]) == (number % 2, rows[number]["site"])


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_pictures_of_version_2_open_whole(container):
    folder = VERSION_2 / f"pictures-{container}"
    exact, lossy = (found["image"].numpy() for found in open_verified(folder, 2))
    assert Manifest.load(folder).fields["image"].encoding.name == "picture"
    assert np.array_equal(exact, cohort.picture())
    np.testing.assert_allclose(lossy.astype(int), cohort.picture(), atol=12)


def test_the_roles_of_version_3_still_hold():
    data = open_verified(HERE / "shards-v3/plans", 3)
    fields = data.snapshot().fields
    assert {name: fields[name].role for name in plans.ROLES} == plans.ROLES
    assert fields["image"].channels == ("t1", "t2")
    for number, found in enumerate(data, 1):
        found["t1"], found["t2"] = found["image"]
        for name, array in plans.plan(number).items():
            assert np.array_equal(found[name].reshape(array.shape), array)
    assert {patch["gtv"].item() for patch in RandomPatches(data, 1, 20, foreground=1)} == {1}


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_the_checksums_of_version_3_still_hold(container):
    data = open_verified(HERE / f"shards-v3/checked-{container}", 3)
    for found, given in zip(data, checked.samples(3), strict=True):
        assert all(np.array_equal(found[name], value) for name, value in given.items())


def test_version_3_takes_an_update_after_its_originals_are_gone(tmp_path):
    folder = shutil.copytree(HERE / "shards-v3/plans", tmp_path / "plans")
    plans.write_case(tmp_path / "arrivals", 3)
    made = shardloader.convert(tmp_path / "arrivals", folder, update=True, jobs=1)
    assert (made.changes.added, made.changes.gone) == (["p3"], ["p1", "p2"])
    assert made.fields["image"].channels == ("t1", "t2")


@pytest.mark.parametrize("version", STATE_VERSIONS)
def test_states_of_every_version_resume_with_the_same_batch(version):
    assert_resume(HERE / f"states-v{version}.json", STATES[version]())


def test_a_samplers_state_of_version_1_resumes_with_the_same_batch():
    assert_resume(HERE / "states-v1-stateful.json", stateful_loaders())


def test_states_of_folds_and_mixtures_resume_with_the_same_batch():
    assert_resume(VERSION_2 / "states.json", cohort.loaders(VERSION_2))
