"""Whatever combines data matches channels and classes by name, or says why it cannot."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardloader import (
    RandomPatches,
    ShardDataset,
    ShardLoader,
    ShardLoaderError,
    Slices,
    convert,
)
from tests.builders import assert_same
from tests.roles.studies import cube, nifti, nnunet_task, said, scan

LEVELS = {"flair": 100, "t1": 1100, "t1ce": 2100}
REORDERED = {"T1c": 2100, "T1w": 1100, "t2f": 100}
ORGANS = {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}
RENUMBERED = {"background": 0, "Spleen": 1, "ignore": 2, "Liver": 4}


def organs(labels):
    number = {name.lower(): value for name, value in labels.items()}
    return cube(number["liver"], 0) + cube(number["spleen"], 4) + cube(number["ignore"], 8)


@pytest.fixture
def folder(tmp_path):
    def made(name, channels=LEVELS, labels=ORGANS, mask=None, **options):
        mask = organs(labels) if mask is None else mask
        task = nnunet_task(tmp_path / name, channels, labels, [mask])
        return convert(task, tmp_path / f"{name}.shards", jobs=1, **options).path

    return made


@pytest.mark.parametrize("compress", [False, True])
def test_joined_folders_give_one_order_and_one_numbering(folder, compress):
    first, second = folder("a"), folder("b", REORDERED, RENUMBERED, compress=compress)
    shutil.copytree(first, twin := first.with_name("twin"))
    with said() as texts:
        ours, alike = (ShardDataset([first, other]) for other in (second, twin))
    assert not texts
    for view in (lambda d: d, lambda d: Slices(d, 1, 1)):
        assert_same(*(list(ShardLoader(view(data), 2, num_workers=0)) for data in (ours, alike)))
    for patch in RandomPatches(ours, 1, 50, foreground=1):
        assert patch["mask"].item() in (1, 2)
        assert (patch["image"].flatten() // 1000).tolist() == [0, 1, 2]


def test_a_new_class_gets_a_new_number_if_its_own_is_surely_taken(folder):
    labels = {"background": 0, "kidney": 1, "liver": 2}
    data = ShardDataset([folder("a"), folder("b", labels=labels, mask=cube(1) + cube(2, 7))])
    assert_array_equal(data[1]["mask"][0], cube(4) + cube(1, 7))


def test_a_class_that_may_only_be_spelled_otherwise_keeps_its_number(folder):
    other = folder("b", labels={"background": 0, "Leber": 1}, mask=cube())
    with pytest.warns(UserWarning, match="class 1 is 'liver' in one folder and 'Leber'"):
        assert_array_equal(ShardDataset([folder("a"), other])[1]["mask"][0], cube())


def test_channels_that_cannot_be_matched_are_named(folder):
    first = folder("a")
    with pytest.warns(UserWarning, match=r"cannot be matched by name.*'adc'"):
        ShardDataset([first, folder("b", {"flair": 0, "t1": 1, "adc": 2})])
    odd = folder("c", {"t1": 0, "adc": 1, "flair": 2})
    with pytest.raises(ValueError, match="its channels are"):
        ShardDataset([first, odd])
    assert len(ShardDataset([first, odd], fields=["mask"])) == 2


def test_patterns_name_their_channels(tmp_path):
    for name, level in LEVELS.items():
        nifti(tmp_path / f"in/a/a_{name}.nii", scan(level))
    patterns = [f"{{id}}/{{id}}_{name}.nii" for name in LEVELS]
    first, second = (
        convert(tmp_path / "in", tmp_path / f"{step}", fields={"mri": patterns[::step]}, jobs=1)
        for step in (1, -1)
    )
    assert_same(*ShardDataset([first, second]))


def test_roles_that_differ_are_refused_until_one_is_named(tmp_path):
    sample = {"image": scan()[None], "gtv": cube()[None]}
    both = [
        convert([sample], tmp_path / "a", roles={"gtv": "mask"}),
        convert([sample], tmp_path / "b"),
    ]
    with pytest.raises(ValueError, match="--role gtv=mask"):
        ShardDataset(both)
    assert len(ShardDataset(both, roles={"gtv": "mask"})) == 2


def test_adding_datasets_warns_as_it_matches_nothing(folder):
    first, second = ShardDataset(folder("a")), ShardDataset(folder("b", REORDERED))
    with pytest.warns(UserWarning, match=r"'image'.*ShardDataset\(\["):
        first + second
    with said() as texts:
        first + first
    assert not texts


def test_new_scans_get_the_order_of_channels_that_was_trained_on(folder):
    trained = folder("a", normalize="ct")
    new = folder("b", REORDERED, preprocess_like=trained)
    assert_same(ShardDataset(new)[0], ShardDataset(trained)[0])
    assert_same(*ShardDataset([trained, new]))
    with pytest.raises(ShardLoaderError, match="--preprocess-like does not fit"):
        folder("c", {"t1": 0, "adc": 1, "flair": 2}, preprocess_like=trained)


def test_splits_from_unlike_folders_are_not_stored_side_by_side(folder, tmp_path):
    parts = {"train": ShardDataset(folder("a")), "test": ShardDataset(folder("b", REORDERED))}
    with pytest.raises(ShardLoaderError, match="train and test order the channels"):
        convert(parts, tmp_path / "both")


def test_an_update_does_not_mix_two_numberings(folder, tmp_path):
    shards = folder("a")
    shutil.rmtree(tmp_path / "a")
    later = nnunet_task(tmp_path / "a", LEVELS, RENUMBERED, [organs(RENUMBERED)], first=1)
    with pytest.raises(ShardLoaderError, match="number the classes of 'mask' differently"):
        convert(later, shards, update=True, jobs=1)
    assert np.array_equal(ShardDataset(shards)[0]["mask"][0], organs(ORGANS))
