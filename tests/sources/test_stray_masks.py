import numpy as np
import pytest
from PIL import Image

from shardloader import SourceError
from tests.conversion.trees import by_key, save, without_spawning  # noqa: F401
from tests.sources.layout_checks import assert_made_of, suggested_fields


def two_cases(names):
    return [name.format(case) for case in (1, 2) for name in names.split()]


@pytest.mark.parametrize(
    "further",
    [
        "instances/kidney_instance-1_annotation-1 case_{0}/instances/cyst_instance-1_annotation-2",
        "masks/liver case_{0}/masks/spleen",
        "rater1/seg case_{0}/rater2/seg",
    ],
)
def test_further_masks_in_a_cases_subfolder_are_left_out(run, further, caplog):
    summary = run(two_cases("case_{0}/imaging case_{0}/segmentation case_{0}/" + further))
    assert (summary.splits, summary.classes) == ({None: 2}, [])
    assert_made_of(by_key(summary)["case_2"], "case_2/imaging", mask="case_2/segmentation")
    chosen = by_key(run(fields=suggested_fields(caplog.text)))["case_2"]
    assert chosen["mask"].shape == chosen["image"].shape


@pytest.mark.parametrize(
    ("image", "mask", "others"),
    [
        ("s{0}/ct", "s{0}/segmentations/liver", "s{0}/segmentations/spleen"),
        ("train/s{0}/scan", "train/s{0}/rater1/seg", "train/s{0}/rater2/seg"),
        ("p{0}/PATIENT", "p{0}/MASKS_ALL/bone", "p{0}/MASKS_ALL/skin"),
        ("s{0}/s{0}_t1", "s{0}/s{0}_brainmask", "s{0}/s{0}_t2"),
        ("s{0}/images/scan_a", "s{0}/masks/liver", "s{0}/masks/spleen"),
        ("s{0}/ct", "s{0}/seg_anna", "s{0}/seg_ben"),
        ("a{0}", "a{0}_mask_anna", ""),
        ("JPEGImages/a{0}", "SegmentationClass/a{0}", ""),
    ],
)
def test_masks_that_need_a_choice_are_refused_with_flags_that_work(run, image, mask, others):
    with pytest.raises(SourceError) as error:
        run(two_cases(f"{image} {mask} {others}"))
    samples = list(by_key(run(fields=suggested_fields(error.value))).values())
    assert len(samples) == 2
    assert_made_of(samples[1], image.format(2), mask=mask.format(2))


def test_flags_that_would_take_a_mask_for_an_image_are_not_offered(run):
    with pytest.raises(SourceError, match=r"a1_mask_anna.*Name them with --field\."):
        run("a1 a1_mask_anna a1_mask_ben")


def test_a_lone_mask_is_never_a_sample_unless_the_user_insists(run):
    with pytest.raises(SourceError, match=r"c_mask\.nii\.gz is named like a mask"):
        run("a b c_mask")
    assert list(by_key(run(on_error="skip"))) == ["a", "b"]
    assert run(layout="files").samples == 3


@pytest.mark.parametrize(
    "names",
    [
        "mask/1 no_mask/2",
        "seg_1 seg_2",
        "p1/ct p1/images/x p2/ct p2/images/x",
        "p1/t1 p1/later/t1 p2/t1 p2/later/t1",
    ],
)
def test_images_are_not_mistaken_for_masks(run, names):
    assert run(names).samples == len(names.split())


def test_a_photo_of_a_mask_is_an_image(run, root, caplog):
    root.mkdir()
    for name in ("hat", "carnival_mask"):
        Image.new("RGB", (4, 4)).save(root / f"{name}.jpg")
    assert run().samples == 2
    assert "Named like masks" in caplog.text


def test_a_case_inside_a_case_keeps_its_own_mask(run):
    summary = run(two_cases("p{0}/t1 p{0}/seg p{0}/later/t1 p{0}/later/seg"))
    assert_made_of(by_key(summary)["p2/later"], "p2/later/t1", mask="p2/later/seg")


def scan(seed):
    return np.random.default_rng(seed).integers(-500, 500, (8, 8, 8), np.int16)


def organs(count):
    """Slabs of classes on a background."""
    mask = np.zeros((8, 8, 8), np.uint8)
    mask[1 : 1 + count, 2:6, 2:6] = np.arange(1, count + 1)[:, None, None]
    return mask


@pytest.mark.parametrize(
    "names",
    [
        "hip_{0} segment_{0}",
        "whole/a{0} cut/ROI_{0}",
        "mask/{0} normal/{0}",
        "p{0}/p{0} p{0}/followup/later",
    ],
)
def test_scans_are_images_whatever_their_names_and_places_suggest(run, root, names):
    for seed, name in enumerate(two_cases(names)):
        save(root / f"{name}.nii.gz", scan(seed))
    assert run().samples == 4


@pytest.mark.parametrize(
    "mask", [organs(6), organs(1) * np.random.default_rng(0).random((8, 8, 8))]
)
def test_an_unpaired_mask_of_classes_or_probabilities_is_still_refused(run, root, mask):
    save(root / "a.nii.gz", scan(0))
    save(root / "b_mask.nii.gz", mask)
    with pytest.raises(SourceError, match="named like a mask"):
        run()


@pytest.mark.parametrize(
    ("image", "mask", "classes"),
    [
        ("s{0}/ct", "s{0}/liver", 1),
        ("s{0}/s{0}_t1", "s{0}/s{0}_organs", 4),
        ("s{0}/image", "s{0}/liver", 1),
        ("s{0}", "s{0}_liver", 1),
    ],
)
def test_a_mask_named_after_its_organ_is_no_channel_and_no_sample(run, root, image, mask, classes):
    for case in (1, 2):
        save(root / f"{image.format(case)}.nii.gz", scan(case))
        save(root / f"{mask.format(case)}.nii.gz", organs(0 if case == 1 else classes))
    with pytest.raises(SourceError, match="hold only classes") as error:
        run()
    sample = by_key(run(fields=suggested_fields(error.value)))["s2"]
    assert (sample["image"] == scan(2)).all() and (sample["mask"] == organs(classes)).all()


def test_masks_in_a_subfolder_need_no_telling_name(run, root):
    for case in (1, 2):
        save(root / f"s{case}/s{case}.nii.gz", scan(case))
        save(root / f"s{case}/organs/s{case}_liver.nii.gz", organs(1))
        save(root / f"s{case}/organs/s{case}_spleen.nii.gz", organs(0))
    with pytest.raises(SourceError, match="look like masks") as error:
        run()
    assert (by_key(run(fields=suggested_fields(error.value)))["s2"]["mask"] == organs(1)).all()

    for case in (1, 2):
        save(root / f"s{case}/seg.nii.gz", organs(2))
    assert run().splits == {None: 2}


@pytest.mark.parametrize(("name", "shape"), [("ford_gt", (8, 8, 3)), ("ROI_1", (8, 8))])
def test_a_png_is_an_image_whatever_its_name_suggests(run, root, name, shape):
    for stem in ("fiat", name):
        save(root / f"{stem}.png", np.random.default_rng(0).integers(0, 256, shape))
    assert run().samples == 2


def test_where_every_file_holds_classes_none_is_taken_for_a_mask(run, root):
    for name in two_cases("s{0}/ct s{0}/phantom"):
        save(root / f"{name}.nii.gz", organs(1))
    assert by_key(run())["s1"]["image"].shape == (2, 8, 8, 8)


def test_a_scan_with_an_unknown_name_is_a_channel(run, root):
    for seed, name in enumerate(two_cases("s{0}/ct s{0}/arterial")):
        save(root / f"{name}.nii.gz", scan(seed))
    assert (by_key(run())["s1"]["image"] == [scan(1), scan(0)]).all()


@pytest.mark.parametrize("background", [0, 7])
def test_the_advice_for_cityscapes_pairs_every_photo_with_its_classes(run, root, background):
    classes = np.full((16, 20), background, np.uint8)
    classes[5:10, 6:13] = 26
    cities = ("train/aachen", "train/bochum", "val/lindau")
    frames = [f"{c}/{c.partition('/')[2]}_{n:06}_000019" for c in cities for n in range(2)]
    photos = np.random.default_rng(0).integers(0, 255, (6, 16, 20, 3), np.uint8)
    for frame, photo in zip(frames, photos, strict=True):
        save(root / f"leftImg8bit/{frame}_leftImg8bit.png", photo)
        save(root / f"gtFine/{frame}_gtFine_labelIds.png", classes)
        save(root / f"gtFine/{frame}_gtFine_instanceIds.png", classes + 100)
        save(root / f"gtFine/{frame}_gtFine_color.png", np.dstack([classes, classes * 2, classes]))
    with pytest.raises(SourceError) as error:
        run()
    summary = run(fields=suggested_fields(error.value))
    assert summary.splits == {"train": 4, "val": 2}
    last = by_key(summary)["lindau_000001_000019"]
    assert np.array_equal(last["image"], photos[-1].transpose(2, 0, 1))
    assert np.array_equal(last["mask"][0], classes)


def test_flags_that_would_keep_only_some_frames_are_not_offered(run):
    names = [f"p{n}/{kind}" for n in (1, 2) for kind in ("x_001", "x_002", "seg_anna", "seg_ben")]
    with pytest.raises(SourceError) as error:
        run(names)
    assert "x_001" not in str(error.value).partition("--field image=")[2].partition("\n")[0]
