"""The shards may be the last copy. An update keeps them whole, or changes nothing."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import ShardDataset, ShardLoaderError, convert, remove
from shardloader.cli.convert import main as convert_dataset
from tests.conversion.cohorts import Study, in_one_process, state  # noqa: F401
from tests.conversion.trees import (
    by_key,
    class_names,
    column,
    contents,
    identities,
    save,
    tree,
    voxels,
)
from tests.sources.formats.scanner import write_series


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def replace_all(root, names):
    shutil.rmtree(root)
    return tree(root, names)


def assert_refused(root, out, message, **options):
    before = contents(out)
    with pytest.raises(ShardLoaderError, match=message):
        convert(root, out, update=True, **options)
    assert contents(out) == before


def test_another_sites_case_with_the_same_id_joins_the_stored_one(root, out):
    convert(tree(root, "north/b0_image north/b0_label north/b1_image north/b1_label"), out)
    convert(replace_all(root, "south/b0_image south/b0_label"), out, update=True)
    images = {key: sample["image"][0] for key, sample in by_key(out).items()}
    assert len(images) == 3
    for site in ("north", "south"):
        assert_array_equal(images[f"{site}/b0"], voxels(f"{site}/b0_image"))


def test_masks_whose_folder_is_missing_are_kept(root, out):
    convert(tree(root, "imagesTr/a imagesTr/b labelsTr/a labelsTr/b"), out)
    before = state(out)
    shutil.rmtree(root / "labelsTr")
    assert convert(root, out, update=True).status == "unchanged"
    assert state(out) == before
    save(root / "imagesTr/a.nii.gz", voxels("corrected"))
    assert_refused(root, out, "stored samples a .* their files are gone")


def test_an_arrival_that_lacks_a_modality_is_refused_and_the_cohort_keeps_its_channels(root, out):
    names = [f"sub-0{n}/anat/sub-0{n}_{kind}" for n in (1, 2) for kind in ("T1w", "T2w")]
    convert(tree(root, names), out)
    assert_refused(tree(root, "sub-03/anat/sub-03_T1w"), out, "T2w")
    assert_refused(replace_all(root, "sub-03/anat/sub-03_T1w"), out, "T2w")


def test_another_patient_in_the_same_folder_does_not_replace_the_stored_one(root, out):
    def export(folder, patient):
        (root / folder).mkdir(parents=True, exist_ok=True)
        write_series(root / folder, [0, 1], PatientID=patient, SeriesInstanceUID=f"1.{patient}")

    export("inbox", "11"), export("old", "12")
    convert(root, out)
    export("inbox", "13")
    assert_refused(root, out, "another patient's scan.*--prune, which also erases")


def test_one_class_that_arrives_alone_keeps_its_label(root, out):
    convert(tree(root, "cat/a.png dog/b.png eel/c.png"), out)
    made = convert(replace_all(root, "dog/d.png"), out, update=True)
    assert class_names(made)["dog/d"] == "dog"
    assert made.classes == ["cat", "dog", "eel"]


def test_a_withdrawn_subject_that_returns_alone_stays_out(root, out):
    convert(tree(root, [f"{who}/scan{n}" for who in ("p01", "p02", "p03") for n in (1, 2)]), out)
    remove(out, subjects="p02")
    made = convert(replace_all(root, "p02/scan3"), out, update=True)
    assert set(column(made, "subject").values()) == {"p01", "p03"}


def test_blank_scans_with_one_date_are_not_taken_for_a_renamed_one(root, out):
    def write(name, corner):
        volume = np.zeros((40, 40, 40), np.int16)
        volume[0, 0, 0] = corner
        os.utime(save(root / f"{name}.npy", volume), (1e9, 1e9))

    write("a", 1)
    convert(root, out)
    (root / "a.npy").unlink()
    write("b", 2)
    assert convert(root, out, update=True).samples == 2


def test_prune_does_not_erase_what_lies_on_a_disk_that_is_not_mounted(root, out, tmp_path):
    tree(root, "a b")
    (root / "more").symlink_to(tree(tmp_path / "disk", "c d"))
    convert(root, out, layout="files")
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    assert_refused(root, out, "not mounted", prune=True)
    (root / "more").unlink()
    assert convert(root, out, update=True, prune=True).samples == 2


def test_an_update_needs_no_settings_and_corrects_a_label_without_any_original(tmp_path):
    study = Study(tmp_path, {"split": "train=0.5,test=0.5", "columns": "site", "to": "hdf5"})
    first = study.add(range(4)).convert(normalize="zscore")
    shards, table = identities(first), tmp_path / "visits.csv"
    shutil.rmtree(study.root)
    table.write_text(table.read_text().replace("sub-000,CN", "sub-000,AD"))
    for source in (study.root, study.out):
        result = CliRunner().invoke(
            convert_dataset, [str(source), "-o", str(study.out), "--update"]
        )
        assert result.exit_code == 0, result.output
    assert column(study.out, "label")["sub-000_v1"] == "AD"
    assert identities(study.out) == shards
    assert study.add([4]).convert(update=True).settings == first.settings


def test_equal_settings_compare_equal(tmp_path):
    study = Study(tmp_path).add(range(10))
    study.convert(
        split="train=0.7,val=0.1,test=0.2", columns=["site", "age"], stratify=["site", "age"]
    )
    before = state(study.out)
    again = {"split": {"test": 0.2, "val": 0.1, "train": 0.7}, "stratify": ["age", "site"]}
    for mode in ({}, {"update": True}):
        assert study.convert(**again, **mode, columns=["site", "age"]).status == "unchanged"
    assert state(study.out) == before


@pytest.mark.parametrize("mode", [{"update": True, "prune": True}, {"overwrite": True}])
def test_a_subjects_split_outlives_its_samples(tmp_path, mode):
    study = Study(tmp_path, {"split": "train=0.5,test=0.5", "folds": 2}).add(range(8))
    made = study.convert()
    before = {name: column(made, name) for name in ("split", "fold")}
    leaving = [key for key, split in before["split"].items() if split == "train"][:3]
    for key in leaving:
        study.path(key).unlink()
    study.convert(**mode)
    study.add(range(8, 14)).convert(update=True)
    made = study.add([int(key[4:7]) for key in leaving], visit=2).convert(update=True)
    for name, cells in before.items():
        assert [column(made, name)[key[:-1] + "2"] for key in leaving] == [
            cells[key] for key in leaving
        ]


def test_overwrite_keeps_the_class_numbers(root, out):
    convert(tree(root, "dog/a.png eel/b.png"), out)
    convert(tree(root, "cat/c.png"), out, update=True)
    assert convert(root, out, overwrite=True, size=2).classes == ["dog", "eel", "cat"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.int32(2**24 + 1), np.float32(0.5)),
        (np.uint16(65535), np.int16(-1)),
        (np.int16(2049), np.float16(0.5)),
    ],
)
def test_a_wider_type_holds_every_stored_value(root, out, first, second):
    convert(save(root / "a.npy", np.full((2, 3), first)).parent, out)
    (root / "a.npy").unlink()
    convert(save(root / "b.npy", np.full((2, 3), second)).parent, out, update=True)
    assert [one["image"][0, 0].item() for one in by_key(out).values()] == [
        first.item(),
        second.item(),
    ]


def test_values_that_no_type_holds_together_are_refused(root, out):
    convert(save(root / "a.npy", np.full((2, 3), 2**53 + 1)).parent, out)
    (root / "a.npy").unlink()
    assert_refused(save(root / "b.npy", np.full((2, 3), 0.5)).parent, out, "image")


def test_remove_finds_a_subject_by_its_patient_id(root, out):
    for number, patient in enumerate(["P-17", "P-18", "P-17"]):
        (folder := root / f"export{number}").mkdir(parents=True)
        write_series(folder, [0, 1], PatientID=patient, SeriesInstanceUID=f"1.{number}")
    convert(root, out)
    assert len(remove(out, subjects="P-17").changes.removed) == 2
    assert remove(out, subjects="P-17").status == "unchanged"
    assert convert(root, out, update=True).samples == 1
    assert not any(b"P-1" in data for data in contents(out).values())


def test_preprocess_like_repeats_every_stage(root, out, tmp_path):
    first = convert(tree(root, "a b"), tmp_path / "first", spacing=2.0)
    second = convert(ShardDataset(first), tmp_path / "second", normalize="zscore", size=(3, 4, 5))
    convert(root, out, preprocess_like=second)
    for key, sample in by_key(second).items():
        for name in ("image", "affine"):
            assert_array_equal(by_key(out)[key][name], sample[name])


def test_a_copy_merges_the_shards_of_many_small_updates(tmp_path):
    study = Study(tmp_path, {"split": "train=0.5,test=0.5"}).add(range(2))
    study.convert()
    for number in range(2, 8):
        grown = study.add([number]).convert(update=True)
    merged = convert(study.out, tmp_path / "merged", shard_size="1MB")
    assert merged.shards <= 2 < grown.shards
    assert {key: repr(one) for key, one in by_key(merged).items()} == {
        key: repr(one) for key, one in by_key(grown).items()
    }
    assert column(merged, "split") == column(grown, "split")
    assert study.convert(update=True, output=merged.path).changes.redone == []


def test_new_folders_do_not_take_the_place_of_a_table_that_was_found(root, out):
    table = "id,label\na,AD\nb,CN\nc,AD\nd,CN\n"
    (tree(root, "north/a north/b") / "labels.csv").write_text(table)
    convert(root, out)
    (replace_all(root, "south/c south/d") / "labels.csv").write_text(table)
    assert list(class_names(convert(root, out, update=True)).values()) == ["AD", "CN", "AD", "CN"]


@pytest.mark.parametrize("first", ["jan/cat/a.png jan/dog/b.png", "cat/a.png dog/b.png"])
def test_the_folder_of_a_delivery_is_no_class(root, out, first):
    convert(tree(root, first), out)
    made = convert(replace_all(root, "feb/cat/c.png feb/eel/d.png"), out, update=True)
    assert sorted(class_names(made).values()) == ["cat", "cat", "dog", "eel"]


def test_another_extension_does_not_replace_a_stored_case(root, out):
    convert(tree(root, "a.nii b.nii"), out)
    assert_refused(replace_all(root, "a.nii.gz"), out, "stored samples a would be replaced")


def test_a_grey_picture_joins_colour_ones_whose_files_are_gone(root, out):
    root.mkdir()
    Image.new("RGB", (5, 4), "red").save(root / "a.png")
    convert(root, out)
    made = convert(replace_all(root, "b.png"), out, update=True)
    assert (made.samples, made.fields["image"].shape) == (2, (3, 4, 5))


def test_new_masks_may_not_give_stored_classes_other_names(root, out):
    def deliver(case, name):
        replace_all(root, f"imagesTr/{case} labelsTr/{case}")
        (root / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": name}}))
        return root

    root.mkdir()
    convert(deliver("a", "tumour"), out)
    assert_refused(deliver("b", "oedema"), out, "1 is 'tumour', but dataset.json now calls it")


def test_rows_from_another_place_do_not_replace_stored_ones(tmp_path, out):
    north, south = (save(tmp_path / site / "data.npy", voxels(site)) for site in ("north", "south"))
    convert(north, out, rows=True)
    assert_refused(south, out, "stored samples data/0, .* would be replaced")


@pytest.mark.parametrize("lost", ["mask", "label"])
def test_a_python_source_loses_a_field_only_if_it_is_pruned(out, lost):
    sample = {"key": "a", "image": voxels("a"), "mask": voxels("b"), "label": 1}
    convert([sample], out)
    del sample[lost]
    assert_refused([sample], out, "would lose a mask, a channel or another field")
    assert lost not in by_key(convert([sample], out, update=True, prune=True))["a"]


def without_the_record_of_files(monkeypatch):
    """As releases before format 3 wrote their tables."""
    monkeypatch.setattr("shardloader.conversion.plan.tree.record_of", lambda *_: None)


@pytest.mark.parametrize("missing", ["fail", "zeros"])
def test_a_folder_of_an_earlier_release_keeps_its_channels(root, out, monkeypatch, missing):
    tree(root, [f"imagesTr/{case}_000{channel}" for case in "ab" for channel in (0, 1)])
    with monkeypatch.context() as patch:
        without_the_record_of_files(patch)
        convert(root, out, missing_modality=missing)
    for case in "ab" if missing == "fail" else "a":
        (root / f"imagesTr/{case}_0001.nii.gz").unlink()
    assert_refused(root, out, "would lose a mask, a channel")
