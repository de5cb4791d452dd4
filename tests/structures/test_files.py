"""--segments with Slicer's files, and with a file for each organ."""

import shutil

import numpy as np
import pytest

from shardloader import SourceError, convert
from tests.conversion.trees import by_key, column, save, voxels
from tests.structures.drawing import (
    BOTH,
    LIVER,
    OBLIQUE,
    TUMOUR,
    UPRIGHT,
    box,
    flags_in,
    masks,
    nifti,
    slicer,
    typed,
)

SEGMENTS = "liver=1,tumour=2"
ONE_LAYER = {"liver": (0, 1), "tumour": (0, 2)}
CROPPED = np.eye(4)
CROPPED[:3, 3] = 2, 1, 1


@pytest.fixture
def run(tmp_path):
    return lambda **options: convert(tmp_path / "in", tmp_path / "out", jobs=1, **options)


def are_all(summary, wanted, count):
    return [np.array_equal(mask, wanted) for mask in masks(summary).values()] == [True] * count


@pytest.mark.parametrize("affine", [UPRIGHT, OBLIQUE])
def test_slicers_files_are_read_by_name_whatever_their_layers_and_extent(tmp_path, run, affine):
    forms = {
        "plain": (BOTH, ONE_LAYER, affine),
        "swapped": (np.choose(BOTH, [0, 2, 1]), {"Tumour": (0, 1), "liver": (0, 2)}, affine),
        "layered": (np.stack([TUMOUR, 5 * LIVER]), {"liver": (1, 5), "tumour": (0, 1)}, affine),
        "old": (np.stack([LIVER, TUMOUR]), {"liver": None, "tumour": None}, affine),
        "cropped": (BOTH[2:11, 1:8, 1:5], ONE_LAYER, affine @ CROPPED),
    }
    for name, form in forms.items():
        nifti(tmp_path / f"in/{name}/ct.nii.gz", affine=affine)
        slicer(tmp_path / f"in/{name}/Segmentation.seg.nrrd", *form)
    assert are_all(run(segments=SEGMENTS), BOTH, 5)


def test_a_segments_name_keeps_its_letters(tmp_path, run):
    nifti(tmp_path / "in/a/ct.nii.gz")
    slicer(tmp_path / "in/a/seg.nrrd", BOTH, {"肝": (0, 1), "Läsion": (0, 2)})
    assert are_all(run(segments="肝=1,LÄSION=2"), BOTH, 1)


def test_a_cropped_segmentation_needs_no_flag_but_another_cropped_mask_does(tmp_path, run):
    nifti(tmp_path / "in/a/ct.nii.gz")
    slicer(tmp_path / "in/a/seg.nrrd", BOTH[2:11, 1:8, 1:5], ONE_LAYER, UPRIGHT @ CROPPED)
    assert are_all(run(), BOTH, 1)
    (tmp_path / "in/a/seg.nrrd").unlink()
    nifti(tmp_path / "in/a/seg.nii.gz", BOTH[2:11, 1:8, 1:5], UPRIGHT @ CROPPED)
    with pytest.raises(SourceError, match="pass --resample-to image"):
        run(overwrite=True)
    assert are_all(run(overwrite=True, resample_to="image"), BOTH, 1)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((np.choose(BOTH, [0, 2, 1]), {"tumour": (0, 1), "liver": (0, 2)}), "'tumour' is 2 in"),
        ((np.stack([LIVER, TUMOUR]), {"liver": (0, 1), "tumour": (1, 1)}), "segments that overlap"),
    ],
)
def test_segments_that_are_no_one_label_map_get_a_flag_that_works(tmp_path, second, words):
    for name, form in ("a", (BOTH, ONE_LAYER)), ("b", second):
        nifti(tmp_path / f"in/{name}/ct.nii.gz")
        slicer(tmp_path / f"in/{name}/Segmentation.seg.nrrd", *form)
    said = typed(tmp_path / "in", tmp_path / "plain").stderr
    assert words in said
    assert (
        typed(tmp_path / "in", tmp_path / "out", *flags_in(said, "--segments")[:2]).exit_code == 0
    )
    assert are_all(tmp_path / "out", BOTH, 2)


ARRANGEMENTS = [
    ("{id}/ct", "{id}/segmentations/{organ}"),
    ("{id}/ct", "{id}/{organ}"),
    ("{id}/abdomen", "{id}/structures/{organ}"),
    ("{id}/image", "{id}/mask_{organ}"),
    ("{id}/{id}_IMG_CT", "{id}/{id}_{organ}_seg"),
    ("{id}/images/ct", "{id}/labels/{organ}"),
    ("{id}", "{id}_{organ}"),
    ("images/{id}", "masks/{organ}/{id}"),
    ("images/{id}", "labels/{id}/{organ}"),
    ("ct/{id}", "{organ}/{id}"),
    ("train/imagesTr/{id}_0000", "train/{organ}_masks/{id}"),
]


def organ_files(root, image, organ, ids):
    """Each case has a tumour of its own, so that a mask on another case's image shows."""
    wanted = []
    for case_id in ids:
        number = int(case_id[-1]) if case_id[-1].isdigit() else len(case_id)
        tumour = box((number, number + 2), (3, 5), (2, 4))
        nifti(root / f"{image.format(id=case_id)}.nii.gz", voxels(case_id, BOTH.shape))
        organs = {
            "liver": LIVER,
            "tumour": tumour * 255,
            "rib_1": ~LIVER,
            "vertebrae_T1": LIVER & False,
        }
        for name, inside in organs.items():
            nifti(root / f"{organ.format(id=case_id, organ=name)}.nii.gz", inside.astype(np.uint8))
        wanted.append((voxels(case_id, BOTH.shape), np.where(tumour, 2, LIVER)))
    return wanted


def pairs_in(summary):
    return [(one["image"][0], one["mask"][0]) for one in by_key(summary).values()]


@pytest.mark.parametrize("ids", [("s01", "s02"), ("1", "2"), ("anna", "bruno")])
@pytest.mark.parametrize(("image", "organ"), ARRANGEMENTS)
def test_a_file_for_each_organ_is_merged(tmp_path, run, image, organ, ids):
    wanted = organ_files(tmp_path / "in", image, organ, ids)
    summary = run(segments=SEGMENTS)
    np.testing.assert_equal(pairs_in(summary), wanted)
    assert summary.structures == dict.fromkeys(["liver", "rib_1", "tumour", "vertebrae_T1"], 2)


@pytest.mark.parametrize(("image", "organ"), ARRANGEMENTS[:4] + ARRANGEMENTS[6:9])
def test_organs_without_the_flag_are_listed_with_a_flag_that_works(tmp_path, image, organ):
    organ_files(tmp_path / "in", image, organ, ["s01", "s02"])
    said = typed(tmp_path / "in", tmp_path / "plain").stderr
    assert "'liver' (2)" in said
    result = typed(tmp_path / "in", tmp_path / "out", *flags_in(said, "--segments"))
    assert result.exit_code == 0 and len(masks(tmp_path / "out")) == 2


@pytest.mark.parametrize(("image", "organ"), ARRANGEMENTS)
def test_organs_whose_image_is_missing_join_no_other(tmp_path, run, caplog, image, organ):
    wanted = organ_files(tmp_path / "in", image, organ, ["s01", "s02"])
    (tmp_path / f"in/{image.format(id='s02')}.nii.gz").unlink()
    np.testing.assert_equal(pairs_in(run(segments="*liver=1,*tumour=2")), wanted[:1])
    assert "their scan is missing" in caplog.text


@pytest.mark.parametrize(("image", "organ"), ARRANGEMENTS)
def test_organs_may_arrive_after_the_first_originals_are_gone(tmp_path, run, image, organ):
    wanted = organ_files(tmp_path / "in", image, organ, ["s01", "s02"])
    run(segments=SEGMENTS)
    shutil.rmtree(tmp_path / "in")
    wanted += organ_files(tmp_path / "in", image, organ, ["s03"])
    np.testing.assert_equal(pairs_in(run(update=True)), wanted)


def test_patterns_and_fields_of_their_own_go_together_with_organs(tmp_path, run):
    organ_files(tmp_path / "in", "{id}/ct", "{id}/{organ}", ["s01", "s02"])
    fields = {"image": "{id}/ct.nii.gz", "ribs": "{id}/rib_1.nii.gz"}
    summary = run(segments="liver=1", fields=fields, roles={"ribs": "mask"})
    assert are_all(summary, LIVER, 2) and "rib_1" not in summary.structures
    assert np.array_equal(by_key(summary)["s01"]["ribs"][0], ~LIVER)


def test_the_advice_against_a_leak_works_with_organs(tmp_path):
    ids = [f"T{person}_{visit}" for person in (701, 702, 703, 704) for visit in (1, 2)]
    organ_files(tmp_path / "in", "{id}/ct", "{id}/segmentations/{organ}", ids)
    flags = "--segments", SEGMENTS, "--split", "train=0.5,val=0.5"
    said = typed(tmp_path / "in", tmp_path / "plain", *flags).stderr
    advice = flags_in(said.replace(", or", " or"), "--field")
    assert typed(tmp_path / "in", tmp_path / "out", *flags, *advice).exit_code == 0
    assert len(masks(tmp_path / "out")) == 8
    assert len(set(column(tmp_path / "out", "subject").values())) == 4


def test_a_picture_for_each_organ_is_merged(tmp_path, run):
    for name in "x1", "x2":
        save(tmp_path / f"in/images/{name}.png", voxels(name, BOTH.shape[:2]))
        save(tmp_path / f"in/masks/liver/{name}.png", LIVER[..., 2] * 255)
        save(tmp_path / f"in/masks/tumour/{name}.png", TUMOUR[..., 2] * 255)
    assert are_all(run(segments=SEGMENTS), BOTH[..., 2], 2)


def test_a_label_map_is_no_organ(tmp_path, run):
    nifti(tmp_path / "in/a/ct.nii.gz")
    nifti(tmp_path / "in/a/segmentations/liver.nii.gz", BOTH)
    with pytest.raises(SourceError, match=r"liver.nii.gz holds the values 1, 2, so it is not one"):
        run(segments="liver=1")


@pytest.mark.parametrize(
    ("images", "liver", "foreign", "options"),
    [
        (["anna/ct"], "anna/liver", "bob/tumour", {}),
        (["p1/pre/ct"], "p1/pre/liver", "p1/post/tumour", {}),
        (["images/smith"], "masks/liver/smith", "masks/tumour/jones", {}),
        (["smith"], "smith_liver", "jones_tumour", {}),
        (["images/1"], "masks/1_liver", "masks/7_tumour_1", {}),
        (["images/1"], "masks/liver/1", "masks/tumour_1/7", {}),
        (["a/ct", "a/pet", "b/ct"], "a/liver", "b/tumour", {"on_error": "skip"}),
        (
            ["p1/images/ct", "p1/images/post/ct"],
            "p1/labels/liver",
            "p1/images/post/tumour",
            {"fields": {"image": "{id}/images/ct.nii.gz"}},
        ),
        (
            ["p1/venous", "p1/arterial"],
            "p1/venous_liver",
            "p1/arterial_tumour",
            {"fields": {"image": "{id}/venous.nii.gz"}},
        ),
    ],
)
def test_an_organ_joins_no_image_only_because_the_grid_fits(
    tmp_path, run, caplog, images, liver, foreign, options
):
    for name in images:
        nifti(tmp_path / f"in/{name}.nii.gz")
    nifti(tmp_path / f"in/{liver}.nii.gz", LIVER)
    nifti(tmp_path / f"in/{foreign}.nii.gz", TUMOUR)
    assert are_all(run(segments="*=1", **options), LIVER, 1)
    assert f"{foreign}.nii.gz are left out" in caplog.text


@pytest.mark.parametrize("images", [["ct"], ["abdomen"], ["image", "image_contrast"]])
def test_a_folder_with_organs_is_a_case_like_one_with_a_mask(tmp_path, run, caplog, images):
    for case in "anna", "bob", "carl":
        for name in images:
            nifti(tmp_path / f"in/{case}/{name}.nii.gz")
        nifti(tmp_path / f"in/{case}/liver.nii.gz", LIVER)
    samples = by_key(run(segments="liver=1"))
    assert list(samples) == ["anna", "bob", "carl"] and "WARNING" not in caplog.text
    assert len(samples["bob"]["image"]) == len(images) and "label" not in samples["bob"]


def test_many_images_that_are_not_chosen_keep_no_organ_from_the_one_that_is(tmp_path, run):
    for echo in range(12):
        nifti(tmp_path / f"in/a/echo{echo}.nii.gz")
    nifti(tmp_path / "in/a/liver.nii.gz", LIVER)
    assert are_all(run(segments="liver=1", fields={"image": "{id}/echo9.nii.gz"}), LIVER, 1)


def test_an_empty_structure_is_reported(tmp_path, run, caplog):
    nifti(tmp_path / "in/a/ct.nii.gz")
    nifti(tmp_path / "in/a/liver.nii.gz", LIVER)
    nifti(tmp_path / "in/a/tumour.nii.gz", TUMOUR & False)
    nifti(tmp_path / "in/b/ct.nii.gz")
    slicer(tmp_path / "in/b/S.seg.nrrd", 2 * TUMOUR, ONE_LAYER)
    run(segments=SEGMENTS)
    assert "nothing of 'tumour', which is empty" in caplog.text
    assert "nothing of 'liver', which is empty" in caplog.text


def test_one_blank_scan_makes_no_organ_of_its_modality(tmp_path, run):
    for number in 0, 1:
        nifti(tmp_path / f"in/s{number}/ct.nii.gz")
        nifti(tmp_path / f"in/s{number}/pet.nii.gz", number * voxels("pet", BOTH.shape))
        nifti(tmp_path / f"in/s{number}/liver.nii.gz", LIVER)
    assert [len(one["image"]) for one in by_key(run(segments="liver=1")).values()] == [2, 2]


def test_an_organ_that_resampling_cuts_is_reported(tmp_path, run, caplog):
    nifti(tmp_path / "in/a/ct.nii.gz", voxels("ct", BOTH.shape)[..., :3])
    nifti(tmp_path / "in/a/liver.nii.gz", LIVER)
    assert are_all(run(segments="liver=1", resample_to="image"), LIVER[..., :3], 1)
    assert "part of liver.nii.gz lies outside the image" in caplog.text


def test_the_suggested_flag_keeps_every_structure(tmp_path):
    for case in "s1", "s2":
        nifti(tmp_path / f"in/{case}/ct.nii.gz")
        for name, inside in {"liver": LIVER, "skin": LIVER | True, "seg": BOTH}.items():
            nifti(tmp_path / f"in/{case}/{name}.nii.gz", inside)
    flags = flags_in(typed(tmp_path / "in", tmp_path / "plain").stderr, "--segments")
    assert typed(tmp_path / "in", tmp_path / "out", *flags[:2]).exit_code == 0
    assert are_all(tmp_path / "out", 1 + LIVER, 2)
