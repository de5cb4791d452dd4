"""--resample-to: fields and channels on other grids, placed through world coordinates."""

import shutil

import numpy as np
import pytest
import SimpleITK

from shardloader import SourceError, convert
from tests.conversion.trees import by_key
from tests.structures.drawing import (
    OBLIQUE,
    SHAPE,
    TO_RAS,
    UPRIGHT,
    box,
    flags_in,
    nifti,
    scan,
    seg,
    typed,
    world,
)

# From the voxels of a coarser grid to those of the CT. It covers all but the CT's last slices.
COARSE = np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
SWAPPED = np.array([[0, -1.7, 0, 11], [1.3, 0, 0, -1], [0, 0, 1.1, 0.2], [0, 0, 0, 1]])
PET_SHAPE = (6, 5, 2)


@pytest.fixture
def run(tmp_path):
    return lambda **options: convert(tmp_path / "in", tmp_path / "out", jobs=1, **options)


def by_itk(path, onto, interpolator, outside):
    moving, fixed = (SimpleITK.ReadImage(str(one), SimpleITK.sitkFloat32) for one in (path, onto))
    moved = SimpleITK.Resample(moving, fixed, SimpleITK.Transform(), interpolator, outside)
    return SimpleITK.GetArrayFromImage(moved).T


@pytest.mark.parametrize(
    "affine", [UPRIGHT @ COARSE, UPRIGHT @ SWAPPED, OBLIQUE], ids=["coarse", "swapped", "oblique"]
)
def test_images_targets_and_masks_are_resampled_as_itk_does(tmp_path, run, affine):
    rng, folder = np.random.default_rng(0), tmp_path / "in/a"
    affine = affine.copy()
    affine[:3, 3] += world(UPRIGHT, [5.3, 4.4, 2.6]) - world(affine, [3.5, 3, 1.5])
    ct = nifti(folder / "ct.nii.gz")
    pet = nifti(folder / "pet.nii.gz", rng.integers(5, 900, (8, 7, 4), np.int16), affine)
    dose = nifti(folder / "dose.nii.gz", rng.uniform(0, 60, (8, 7, 4)).astype("f4"), affine)
    mask = nifti(folder / "seg.nii.gz", rng.integers(0, 4, (8, 7, 4), np.uint8) * 3, affine)
    (sample,) = by_key(run(resample_to="image", roles={"dose": "target"})).values()

    def lowest(path):
        return float(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path))).min())

    assert np.allclose(sample["affine"], TO_RAS @ UPRIGHT) and sample["mask"].dtype == np.uint8
    assert np.array_equal(sample["image"][0], by_itk(ct, ct, SimpleITK.sitkLinear, 0))
    for ours, path in (sample["image"][1], pet), (sample["dose"][0], dose):
        theirs = by_itk(path, ct, SimpleITK.sitkLinear, lowest(path))
        assert np.abs(ours - theirs).max() < 2e-3 * np.ptp(theirs)
    assert np.array_equal(sample["mask"][0], by_itk(mask, ct, SimpleITK.sitkNearestNeighbor, 0))


def pet_ct(root, name, pet_affine=UPRIGHT @ COARSE):
    nifti(root / f"in/{name}/ct.nii.gz")
    nifti(root / f"in/{name}/pet.nii.gz", np.arange(60, dtype="f4").reshape(PET_SHAPE), pet_affine)


@pytest.mark.parametrize(
    ("name", "fields", "shape"),
    [
        ("image", None, SHAPE),
        ("PET", None, PET_SHAPE),
        ("pet", {"image": ["{id}/ct.nii.gz", "{id}/pet.nii.gz"]}, PET_SHAPE),
        ("suv", {"image": "{id}/ct.nii.gz", "suv": "{id}/pet.nii.gz"}, PET_SHAPE),
    ],
)
def test_the_grid_is_that_of_a_field_or_a_channel(tmp_path, run, name, fields, shape):
    pet_ct(tmp_path, "a")
    planned, summary = (run(resample_to=name, fields=fields, dry_run=dry) for dry in (True, False))
    assert summary.fields["image"].shape[1:] == shape and planned.fields == summary.fields
    assert {one.grid for one in summary.fields.values() if one.has_voxels} == {0}
    wanted = UPRIGHT if shape == SHAPE else UPRIGHT @ COARSE
    assert np.allclose(by_key(summary)["a"]["affine"], TO_RAS @ wanted)


def test_a_name_that_is_no_field_lists_those_that_are(tmp_path, run):
    pet_ct(tmp_path, "a")
    with pytest.raises(ValueError, match=r"'mri', but no field or channel.*image, ct, pet"):
        run(resample_to="mri")


def test_fields_that_hardly_overlap_are_refused_by_name(tmp_path, run):
    pet_ct(tmp_path, "a")
    aside = COARSE.copy()
    aside[0, 3] += 10.5
    pet_ct(tmp_path, "b", UPRIGHT @ aside)
    with pytest.raises(SourceError, match=r"b/pet.nii.gz .*b/ct.nii.gz.*overlap by only 12%"):
        run(resample_to="image")


def test_a_class_that_the_new_grid_erases_is_reported(tmp_path, run, caplog):
    pet_ct(tmp_path, "a")
    nifti(
        tmp_path / "in/a/seg.nii.gz",
        box((4, 8), (4, 8), (0, 4)) + np.uint8(2) * box((0, 1), (0, 1), (0, 1)),
    )
    run(resample_to="pet")
    assert "a: 'mask' has lost class 2" in caplog.text


def test_without_the_flag_a_warning_gives_it(tmp_path):
    pet_ct(tmp_path, "a")
    said = typed(tmp_path / "in", tmp_path / "plain").stderr
    flags = flags_in(said.replace(", or", " or"), "--resample-to")
    assert typed(tmp_path / "in", tmp_path / "out", *flags).exit_code == 0
    assert by_key(tmp_path / "out")["a"]["image"].shape == (2, *SHAPE)


def dicom_study(root, number):
    """With a lesion that was drawn on the PET."""
    study, who = root / f"in/PETCT_{number}f3a/study-{number}", f"PETCT_{number}f3a"
    uptake = np.full(PET_SHAPE, 10 * number, np.int16)
    scan(study / "4.000000-GK p.v.3-123", f"1.2.{number}.1", patient=who)
    scan(
        study / "7.000000-corr-456", f"1.2.{number}.2", UPRIGHT @ COARSE, uptake, who, Modality="PT"
    )
    lesion = box((1, 3), (2, 3), (1, 2), shape=PET_SHAPE)
    seg(
        study / "300.0-Seg-9/1-1.dcm",
        f"1.2.{number}.2",
        {"Tissue": lesion},
        UPRIGHT @ COARSE,
        SliceThickness=1,
    )


def test_the_pet_and_ct_of_a_dicom_study_become_one_sample(tmp_path, run, caplog):
    for number in 1, 2:
        dicom_study(tmp_path, number)
    assert convert(tmp_path / "in", tmp_path / "plain", jobs=1).samples == 4
    assert "CT and PET of one study" in caplog.text and "--resample-to ct" in caplog.text
    run(resample_to="ct", segments="tissue=1")
    shutil.rmtree(tmp_path / "in")
    dicom_study(tmp_path, 3)
    summary = run(update=True)
    assert summary.fields["image"].channels == ("ct", "pet") and not summary.classes
    for number, sample in enumerate(by_key(summary).values(), 1):
        assert (sample["image"][1] == 10 * number).all()
        assert np.array_equal(sample["mask"][0], box((2, 6), (4, 6), (2, 4)))
    assert summary.samples == 3


def test_series_without_a_study_are_not_joined_across_folders(tmp_path, caplog):
    for folder, series, modality in ("a/1", "1.2.1.1", "CT"), ("b/1", "1.2.2.1", "PT"):
        scan(tmp_path / "in" / folder, series, Modality=modality, StudyInstanceUID="")
    assert convert(tmp_path / "in", tmp_path / "out", jobs=1, resample_to="image").samples == 2


def test_modalities_in_a_decathlon_folder_are_told_to_use_patterns(tmp_path, run):
    for name in "imagesTr/A-1__CT", "imagesTr/A-1__PT", "labelsTr/A-1":
        nifti(tmp_path / f"in/{name}.nii.gz", box((1, 3), (2, 3), (1, 2)))
    with pytest.raises(SourceError, match="If it is a channel of A-1, repeat --field image="):
        run()
    images = ["imagesTr/{id}__CT.nii.gz", "imagesTr/{id}__PT.nii.gz"]
    assert run(fields={"image": images, "mask": "labelsTr/{id}.nii.gz"}).samples == 1


def test_python_sources_cannot_ask_for_it(tmp_path):
    with pytest.raises(
        ValueError, match="resample_to can be used only when the source is a folder"
    ):
        convert([{"image": np.zeros((1, 2, 2, 2))}], tmp_path / "out", resample_to="image")
