import json
import os

import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from shardloader import SourceError, convert
from shardloader.cli.convert import main
from shardloader.sources.walk import MOST_LEVELS
from tests.conversion.trees import (
    AFFINE,
    by_key,
    class_names,
    save,
    tree,
    voxels,
    without_spawning,  # noqa: F401
)
from tests.sources.layout_checks import assert_made_of


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("cat/a dog/a dog/b", {"cat/a": "cat", "dog/a": "dog", "dog/b": "dog"}),
        ("x/x/cat/a x/x/dog/deep/b", {"x/x/cat/a": "cat", "x/x/dog/deep/b": "dog"}),
        ("train/a truck/b", {"train/a": "train", "truck/b": "truck"}),
        ("0/a 1/b", {"0/a": "0", "1/b": "1"}),
        ("class0/scan class1/scan", {"class0/scan": "class0", "class1/scan": "class1"}),
        (
            "with_mask/1 without_mask/1",
            {"with_mask/1": "with_mask", "without_mask/1": "without_mask"},
        ),
        (
            "ad/ct ad/other cn/t1 cn/more",
            {"ad/ct": "ad", "ad/other": "ad", "cn/t1": "cn", "cn/more": "cn"},
        ),
        ("ct/a pet/b", {"ct/a": "ct", "pet/b": "pet"}),
        (
            "pT1/a pT1/b pT2/c pT2/d",
            {"pT1/a": "pT1", "pT1/b": "pT1", "pT2/c": "pT2", "pT2/d": "pT2"},
        ),
        ("fold_0/ad/a fold_1/cn/b", {"fold_0/ad/a": "ad", "fold_1/cn/b": "cn"}),
        ("subset0/a subset0/b subset1/c subset1/d", {}),
        ("images_001/a images_001/b images_002/c images_002/d", {}),
        ("CS_4941/CS_4941_1 CS_4941/CS_4941_2 DU_5849/DU_5849_1 DU_5849/DU_5849_2", {}),
        ("t1/a t2/a", {}),
        ("10004/21057 10004/51033 19/14374 26/333", {}),
        ("a b", {}),
        ("t1 t2 flair", {}),
        ("scans/a scans/b", {}),
        ("patient1/a patient1/b patient2/a", {}),
        ("p01/a p01/b p02/c", {}),
        ("s17/scan s18/scan", {}),
        ("002_S_0295/MPR/I45108/x 002_S_0413/MPR/I45117/x", {}),
    ],
)
def test_folders_become_labels_only_if_they_are_classes(run, names, labels):
    summary = run(names)
    assert sorted(by_key(summary)) == sorted(names.split())
    assert class_names(summary) == labels


def test_classes_are_sorted_and_common_to_all_splits(run):
    summary = run("train/dog/a train/cat/b train/ant/c val/dog/d test/e")
    assert summary.splits == {"train": 3, "val": 1, "test": 1}
    assert summary.classes == ["ant", "cat", "dog"]
    assert by_key(summary, "val")["val/dog/d"]["label"] == 2
    assert "label" not in by_key(summary, "test")["test/e"]


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train/a val/b all/c", {"train": 1, "val": 1, "all-cases": 1}),
        ("Training/a Testing/b", {"training": 1, "testing": 1}),
        ("multicoil_train/a multicoil_val/b", {"train": 1, "val": 1}),
        ("cat/train/a cat/val/b dog/train/c", {"train": 2, "val": 1}),
        ("train/cat/a train/dog/b extra/c", {"train": 2, "extra": 1}),
        ("images/a masks/a test/b", {"train": 1, "test": 1}),
        ("train/a val/b stray", {"train": 1, "val": 1, "other": 1}),
        ("set/train/a set/valid/b set/extra/c", {"train": 1, "valid": 1, "extra": 1}),
    ],
)
def test_split_folders_are_recognised_at_any_level(run, names, splits):
    assert run(names).splits == splits


def test_a_file_outside_the_class_folders_gets_no_invented_label(run, caplog):
    summary = run("cat/a dog/b stray")
    assert summary.splits == {"train": 2, "unlabelled": 1}
    assert "stray.nii.gz" in caplog.text


def test_a_class_that_is_named_like_a_split_warns(run, caplog):
    assert run("train/a extra/b").classes == ["extra", "train"]
    assert "train is named like a split" in caplog.text


def test_doubtful_classes_warn(run, caplog):
    run("alice/scan bob/scan carol/scan")
    assert "classes of one sample each" in caplog.text


def test_modality_folders_are_not_classes_and_a_case_stays_in_one_split(run, caplog):
    names = [f"Set-{kind}/{case}-{kind}" for kind in ("T1", "T2") for case in "abcdef"]
    summary = run(names, split="train=0.5,val=0.5")
    assert summary.classes == []
    assert "look like modalities" in caplog.text
    assert len({key[7] for key in by_key(summary, "val")}) == 3
    assert run(layout="classes").classes == ["Set-T1", "Set-T2"]


def test_a_shared_mask_folder_is_not_paired_where_two_images_have_the_id(run):
    with pytest.raises(SourceError, match=r"a\.nii\.gz is named like a mask"):
        run("train_images/a test_images/a segmentations/a")


def test_numbered_folders_of_one_dicom_patient_each_are_not_classes(run, root):
    pytest.importorskip("pydicom")
    from tests.sources.formats.scanner import write_series

    for patient in ("19", "26", "10004"):
        for series in "12":
            (folder := root / patient / (patient + series)).mkdir(parents=True)
            write_series(folder, range(2), PatientID=patient)
    assert (run().samples, run().classes) == (6, [])


def test_layout_overrides_the_guess(run):
    assert run("p101/scan p102/scan", layout="classes").classes == ["p101", "p102"]
    plain = run("p101/seg", layout="files")
    assert (plain.samples, list(plain.fields)) == (3, ["key", "image", "affine"])


def test_decathlon_pairs_by_id_and_keeps_test_cases_apart(run, root):
    tree(root, "imagesTr/la_2 imagesTr/la_10 labelsTr/la_10 labelsTr/la_2 imagesTs/la_1")
    (root / "imagesTr/._la_2.nii.gz").write_bytes(b"resource fork")
    (root / "dataset.json").write_text(
        json.dumps({"modality": {"0": "MRI"}, "labels": {"1": "atrium"}})
    )
    summary = run()
    assert summary.splits == {"train": 2, "test": 1}
    assert summary.source["mask_classes"] == {"1": "atrium"}
    samples = by_key(summary)
    assert_made_of(samples["la_10"], "imagesTr/la_10", mask="labelsTr/la_10")
    assert_made_of(samples["la_1"], "imagesTs/la_1")


@pytest.mark.parametrize("described", [True, False])
def test_nnunet_channels_are_stacked_by_their_numbers(run, root, described):
    tree(root, [f"imagesTr/b_{i}_{c}" for i in ("0001", "0002") for c in ("0001", "0000")])
    if described:
        description = {"channel_names": {"1": "T2", "0": "T1"}, "labels": {"whole": [1, 2]}}
        (root / "dataset.json").write_text(json.dumps(description))
    summary = run("labelsTr/b_0001 labelsTr/b_0002")
    assert summary.source["channels"] == (["T1", "T2"] if described else ["0000", "0001"])
    images = ("imagesTr/b_0002_0000", "imagesTr/b_0002_0001")
    assert_made_of(by_key(summary)["b_0002"], *images, mask="labelsTr/b_0002")


def test_nnunet_classes_may_have_numbers_for_names(run, root):
    description = json.dumps({"labels": {"background": 0, "11": 1}})
    (tree(root, "imagesTr/a_0000 labelsTr/a") / "dataset.json").write_text(description)
    assert run().source["mask_classes"] == {"0": "background", "1": "11"}


def test_an_nnunet_rgb_picture_gives_three_of_the_named_channels(run, root):
    colours = voxels("road", (4, 5, 3))
    save(root / "imagesTr/road_0000.png", colours)
    (root / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB"))}))
    summary = run("labelsTr/road.png")
    assert summary.source["channels"] == ["R", "G", "B"]
    assert_array_equal(by_key(summary)["road"]["image"], colours.transpose(2, 0, 1))
    with pytest.raises(SourceError, match="needs road_0000, road_0001, road_0002"):
        run("imagesTr/road_0000.png")  # Grey.


def test_decathlon_ids_that_end_in_four_digits_are_not_channels(run):
    names = [f"{folder}/amos_000{i}" for folder in ("imagesTr", "labelsTr") for i in (0, 1)]
    assert list(by_key(run(names))) == ["amos_0000", "amos_0001"]


def test_every_unpaired_decathlon_file_is_reported(run):
    with pytest.raises(SourceError) as error:
        run(
            "imagesTr/a_0000 imagesTr/a_0001 labelsTr/a imagesTr/half_0000 labelsTr/half "
            "imagesTr/bare_0000 imagesTr/bare_0001 labelsTr/orphan"
        )
    assert all(name in str(error.value) for name in ("half_0001", "bare_0000", "orphan.nii.gz"))
    assert list(by_key(run(on_error="skip"))) == ["a"]


def test_two_decathlon_tasks_are_not_mixed(run):
    with pytest.raises(SourceError, match=r"several datasets.*Task01.*Task02"):
        run("Task01/imagesTr/a Task02/imagesTr/b")


@pytest.mark.parametrize(
    ("pattern", "modalities"),
    [
        ("Data/BraTS20_Training_00{0}/BraTS20_Training_00{0}_{1}", ["flair", "t1", "t1ce", "t2"]),
        ("BraTS-GLI-0000{0}-000/BraTS-GLI-0000{0}-000-{1}", ["t1c", "t1n", "t2f", "t2w"]),
        ("s{0}/{1}", ["t1", "t2"]),
        ("s{0}/{1}", ["post", "pre"]),
        ("s{0}/s{0}_{1}", ["arterial", "venous"]),
        ("folder{0}/P{0}_{1}", ["adc", "t2"]),
        ("case{0}_{1}", ["flair", "t1"]),
        ("{1}/case{0}", ["flair", "t1"]),
    ],
)
def test_modalities_are_stacked_in_a_recorded_order(run, pattern, modalities):
    summary = run([pattern.format(case, end) for case in (1, 2) for end in (*modalities, "seg")])
    assert (summary.samples, summary.classes) == (2, [])
    assert summary.source["channels"] == modalities
    images = [pattern.format(2, modality) for modality in modalities]
    assert_made_of(list(by_key(summary).values())[1], *images, mask=pattern.format(2, "seg"))


def test_subject_folders_keep_their_ids_classes_and_splits(run):
    names = [
        f"TrainingData/{g}/b{i}/b{i}_{e}"
        for g, i in (("HGG", 1), ("LGG", 2))
        for e in ("t1", "t2", "seg")
    ]
    summary = run([*names, "ValidationData/b3/b3_t1", "ValidationData/b3/b3_t2"])
    assert summary.splits == {"train": 2, "val": 1}
    assert class_names(summary) == {"b1": "HGG", "b2": "LGG"}


def test_a_misnamed_mask_in_a_subjects_folder_is_used_with_a_warning(run, caplog):
    summary = run("b1/b1_t1 b1/b1_seg b2/b2_t1 b2/W39_1998.09.19_Segm.nii")
    assert_made_of(by_key(summary)["b2"], "b2/b2_t1", mask="b2/W39_1998.09.19_Segm.nii")
    assert "W39_1998" in caplog.text


def test_a_missing_modality_is_never_filled_by_another(run):
    with pytest.raises(SourceError, match="b2 has no t1 file"):
        run("b1/b1_t1 b1/b1_t1ce b1/b1_seg b2/b2_t1ce b2/b2_seg")


def test_modalities_on_different_grids_stay_separate_samples(run, root, caplog):
    for case in ("IXI002", "IXI012"):
        save(root / f"{case}-T2.nii", voxels(case, (3, 3, 3)))
    assert run("IXI002-T1 IXI012-T1").samples == 4
    assert "different grids" in caplog.text


@pytest.mark.parametrize(
    ("image", "mask", "key"),
    [
        ("c{}_image", "c{}_label", "c10"),
        ("c{}", "c{}_mask", "c10"),
        ("scan_{}", "scan_{}_gt", "scan_10"),
        ("volume-{}", "segmentation-{}", "10"),
        ("images/c{}", "masks/c{}", "c10"),
        ("img/img{}", "label/label{}", "10"),
        ("Brain_Seg/train/c{}", "Brain_Seg/train_masks/c{}_mask", "Brain_Seg/train/c10"),
        ("train_images/c{}", "segmentations/c{}", "train/c10"),
        ("volume_pt{0}/volume-{0}", "segmentations/segmentation-{}", "pt10/10"),
        ("images/val/c{}", "labels/val/c{}", "val/c10"),
        ("c{}/imaging", "c{}/segmentation", "c10"),
        ("c{0}/prostate{0}", "c{}/seg", "c10"),
    ],
)
def test_images_and_masks_pair_by_id(run, image, mask, key):
    summary = run([pattern.format(case) for pattern in (image, mask) for case in (1, 10, 2)])
    assert (summary.samples, summary.classes) == (3, [])
    assert_made_of(by_key(summary)[key], image.format(10), mask=mask.format(10))


def test_an_image_without_a_mask_is_reported_and_gets_none(run, caplog):
    summary = run("a_image a_label b_image c_image c_label")
    assert_made_of(by_key(summary, "unlabelled")["b"], "b_image")
    assert "b_image.nii.gz" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a_image a_label b_label", "b_label.nii.gz is a mask without an image"),
        ("images/a masks/b", "b.nii.gz is a mask without an image"),
        ("a1 a1_mask a1_mask_1", "could each be the mask"),
        ("a.nii a.nii.gz b", "duplicate key 'a'"),
    ],
)
def test_files_that_cannot_be_placed_are_named(run, names, message):
    with pytest.raises(SourceError, match=message):
        run(names)


def test_patterns_cover_the_rest(run):
    names = [f"{c}/{i}/{i}{end}" for c, i in (("x", 1), ("y", 2)) for end in ("b", "a", "roi", "z")]
    image = ["{label}/{id}/{id}b.nii.gz", "{label}/{id}/{id}a.*"]
    summary = run(names, fields={"image": image, "mask": "**/{id}roi.nii.gz"})
    assert class_names(summary) == {"1": "x", "2": "y"}
    assert_made_of(by_key(summary)["2"], "y/2/2b", "y/2/2a", mask="y/2/2roi")


def test_a_file_that_fits_two_patterns_goes_to_the_more_specific(run):
    summary = run("a a_roi", fields={"image": "{id}.nii.gz", "mask": "{id}_roi.nii.gz"})
    assert_made_of(by_key(summary)["a"], "a", mask="a_roi")


def test_fields_may_lie_on_different_grids(run, root, caplog):
    save(root / "a/pet.nii", voxels("pet", (2, 2, 2)), AFFINE * [2, 2, 2, 1])
    summary = run("a/ct", fields={"ct": "{id}/ct.nii.gz", "pet": "{id}/pet.nii"})
    assert by_key(summary)["a"]["pet"].shape == (1, 2, 2, 2)
    assert "another grid" in caplog.text


def test_a_pattern_that_matches_nothing_shows_real_paths(run):
    with pytest.raises(SourceError, match=r"matches nothing.*a/t1\.nii\.gz"):
        run("a/t1", fields={"image": "{id}/t1.nii.gz", "mask": "{id}/sge.nii.gz"})


def test_litter_and_earlier_output_are_passed_over(root):
    tree(root, "cat/a dog/b .git/c __MACOSX/cat/a cat/.hidden.nii")
    (root / "notes.txt").write_text("hello")
    convert(root, root / "first", "hdf5")
    summary = convert(root, root / "second")
    assert list(by_key(summary)) == ["cat/a", "dog/b"]
    assert "notes.txt" in [path.name for path, _ in summary.ignored]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_links_are_followed_but_never_in_circles(run, root, tmp_path):
    tree(root, "cat/a")
    (root / "dog").symlink_to(tree(tmp_path / "elsewhere", "b"))
    (root / "cat/up").symlink_to(root)
    (root / "cat/above").symlink_to(tmp_path)
    (root / "alias").symlink_to(root / "cat")
    (root / "self").symlink_to(root / "self")
    os.mkfifo(root / "cat/pipe.nii")
    assert list(by_key(run())) == ["cat/a", "dog/b"]
    (root / "cat/gone.nii.gz").symlink_to(root / "nowhere")
    with pytest.raises(SourceError, match=r"gone\.nii\.gz"):
        run()


def test_an_archive_is_to_be_unpacked(tmp_path):
    (archive := tmp_path / "Task04.tar.gz").touch()
    with pytest.raises(SourceError, match=r"Task04\.tar\.gz is an archive\. Unpack it"):
        convert(archive, tmp_path / "out")
    result = CliRunner().invoke(main, [str(archive), "--to", "arrow"])
    assert result.exit_code == 2 and "Unpack it" in result.output


@pytest.mark.skipif(os.name == "nt", reason="Windows limits a path's length first")
def test_folders_past_the_limit_of_depth_are_refused(run, root):
    deepest = "d/" * MOST_LEVELS
    assert run([f"{deepest}a"]).samples == 1
    with pytest.raises(SourceError, match=f"more than {MOST_LEVELS} folders deep"):
        run([f"{deepest}d/b"])
