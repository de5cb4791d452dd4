"""The standard picture recipe against Pillow: on every back end, and from kept JPEGs."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

import shardloader
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader, Slices
from tests.augmentation.scans import drawn, plan_for, scan, source_voxels
from tests.builders import assert_same, write_shards

MEAN, STD = IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 2, width // 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def pixels(picture):
    return np.atleast_3d(np.array(picture)).transpose(2, 0, 1).copy()


def evaluated(picture, resize, crop, filter=Image.BILINEAR):
    """By torchvision's rules for sizes, and for the place of a crop."""
    if resize:
        by_side = [resize * side // min(picture.size) for side in picture.size]
        picture = picture.resize(by_side if np.isscalar(resize) else resize[::-1], filter)
    if crop:
        spare = [side - crop for side in picture.size]
        left, top = (round(n / 2) if n > 0 else -(-n // 2) for n in spare)
        picture = picture.crop((left, top, left + crop, top + crop))
    return pixels(picture)


def distance(found, expected):
    assert found.shape == expected.shape
    return np.abs(np.asarray(found, float) - expected).max()


@pytest.mark.parametrize("shape", [(61, 90), (90, 37), (12, 15)])
@pytest.mark.parametrize(("resize", "crop"), [(32, 27), (19, None), (20, 25), (None, 30)])
def test_resize_and_center_crop_are_pillows(apply, shape, resize, crop):
    picture = photo(*shape)
    result = apply(Augment(resize=resize, center_crop=crop), {"image": pixels(picture)}, 0)
    assert result["image"].dtype == np.uint8
    assert distance(result["image"], evaluated(picture, resize, crop)) <= (1 if resize else 0)


def test_a_size_for_each_axis_changes_the_proportions_and_a_flip_comes_last(apply):
    picture, mirrors = photo(40, 50), set()
    expected = pixels(picture.resize((13, 70), Image.BILINEAR).crop((2, 30, 12, 40)))
    for draw in range(6):
        augment = Augment(resize=(70, 13), center_crop=10, flip=(1,))
        image = apply(augment, {"image": pixels(picture)}, draw)["image"]
        errors = [distance(image, expected[..., ::way]) for way in (1, -1)]
        mirrors.add(np.argmin(errors))
        assert min(errors) <= 1
    assert mirrors == {0, 1}


def test_masks_boxes_and_the_affine_follow_a_resize(apply):
    sample = scan((42, 63), dtype=np.uint8) | {"box": np.float32([[21, 21, 42, 30]])}
    result = apply(Augment(resize=14, center_crop=12), sample, 0, roles={"box": "boxes"})
    expected = evaluated(Image.fromarray(sample["mask"][0]), 14, 12, Image.NEAREST)
    np.testing.assert_array_equal(result["mask"], expected)
    np.testing.assert_allclose(result["box"], [[6, 3, 12, 6]], atol=1e-4)
    at = source_voxels(result["affine"], (12, 12), sample["affine"])
    np.testing.assert_allclose(at[:2, 0, 0], [4, 13], atol=1e-4)


def test_a_center_crop_of_a_volume_is_exact_and_pads_both_sides(apply):
    sample = scan((9, 4, 8))
    sample["image"][0, 4, 2, 4] = np.nan
    result = apply(Augment(center_crop=(4, 7, 8)), sample, 0, pad=9)
    for name in ("image", "mask"):
        padded = np.pad(sample[name][:, 2:6], [(0, 0), (0, 0), (1, 2), (0, 0)], constant_values=9)
        np.testing.assert_array_equal(result[name], padded, strict=True)


@pytest.mark.parametrize("factor", [0, 0.6, 1.7])
def test_saturation_is_pillows(apply, factor):
    picture = photo(20, 30)
    image = apply(Augment(saturation=(factor, factor)), {"image": pixels(picture)}, 0)["image"]
    assert distance(image, pixels(ImageEnhance.Color(picture).enhance(factor))) <= 1


@pytest.mark.parametrize("turn", [-127, -20, 0, 51, 127])
def test_hue_is_pillows_but_for_its_8_bit_hues(apply, turn):
    picture = photo(20, 30)
    picture.putpixel((0, 0), (7, 7, 7))
    hue, *others = picture.convert("HSV").split()
    turned = Image.merge("HSV", (hue.point(lambda h: (h + turn) % 255), *others)).convert("RGB")
    image = apply(Augment(hue=(turn / 255, turn / 255)), {"image": pixels(picture)}, 0)["image"]
    assert distance(image, pixels(turned)) <= 7
    assert np.abs(image.astype(int) - pixels(turned)).mean() < 1.2
    assert image[:, 0, 0].tolist() == [7, 7, 7]


def test_a_third_of_the_wheel_makes_red_green_also_in_floats(apply):
    image = np.random.default_rng(0).random((3, 5, 6), np.float32)
    turned = apply(Augment(hue=(1 / 3, 1 / 3), saturation=(1, 1)), {"image": image}, 0)["image"]
    np.testing.assert_allclose(turned, np.roll(image, 1, 0), atol=1e-5)


def test_colour_steps_pass_over_a_grey_picture(apply):
    image = pixels(ImageOps.grayscale(photo(8, 8)))
    result = apply(Augment(saturation=0.4, hue=0.1), {"image": image}, 0)
    np.testing.assert_array_equal(result["image"], image)


def test_one_number_gives_the_usual_ranges_of_colours():
    values = drawn(Augment(saturation=0.4, hue=0.1), {"image": pixels(photo(8, 8))}, range(900))
    assert np.percentile(values["saturation"], [0, 100]) == pytest.approx([0.6, 1.4], abs=0.01)
    assert np.percentile(values["hue"] / 6, [0, 100]) == pytest.approx([-0.1, 0.1], abs=0.002)


def test_normalize_takes_the_rounded_picture_in_shares_of_255_and_only_images(apply):
    sample = scan((20, 30), channels=3, dtype=np.uint8)
    sample["dose"], roles = sample["image"].copy(), {"dose": "target"}
    steps = {"rotate": 20, "brightness": (2, 4), "p": 0.6}
    for draw in range(5):
        plain = apply(Augment(**steps), sample, draw, roles=roles)
        result = apply(Augment(**steps, normalize=IMAGENET), sample, draw, roles=roles)
        expected = ((plain.pop("image").T / 255 - MEAN) / STD).T.astype(np.float32)
        assert (result["image"].shape, result["image"].dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result["image"], expected, atol=1e-5)
        for name, values in plain.items():
            np.testing.assert_array_equal(result[name], values, strict=True)


def test_normalize_takes_other_images_in_their_own_units(apply):
    sample = scan(dtype=np.int16)
    result = apply(Augment(normalize=(50, [10, 20])), sample, 0)
    np.testing.assert_allclose(result["image"].T, (sample["image"].T - 50) / [10, 20], atol=1e-5)


@pytest.mark.parametrize("shape", [(400, 400), (60, 60, 60)])
def test_crop_area_sets_the_share_that_is_cropped(shape):
    augment = Augment(resized_crop=8, crop_area=(0.5, 0.7))
    crops = plan_for(augment, scan(shape), range(300)).spatial.crops
    shares = (crops[:, 1] - crops[:, 0]).prod(1) / np.prod(shape)
    assert [shares.min(), shares.max()] == pytest.approx([0.5, 0.7], abs=0.02)


def test_torchvisions_scale_is_warned_of_once_and_its_advice_works():
    with pytest.warns(UserWarning, match=r"give crop_area=\(0.08, 1\) in its place") as caught:
        augment = Augment(resized_crop=224, scale=(0.08, 1))
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pickle.loads(pickle.dumps(augment)) == augment
        assert Augment(resized_crop=224, scale=(0.08, 1), crop_area=(0.08, 1)) == augment
        assert Augment(resized_crop=224, crop_area=(0.08, 1)) == Augment(resized_crop=224)
        Augment(resized_crop=224, scale=0.1)


@pytest.fixture(scope="module")
def files():
    """JPEGs of several sizes. The third is large, the fourth grey, and the last turned by EXIF."""
    found = []
    for n, shape in enumerate([(75, 100), (101, 64), (300, 400), (50, 50), (60, 90)]):
        picture, file, exif = photo(*shape, seed=n), io.BytesIO(), Image.Exif()
        exif[0x0112] = 6 if n == 4 else 1
        (ImageOps.grayscale(picture) if n == 3 else picture).save(file, "JPEG", exif=exif)
        found.append(file.getvalue())
    return found


@pytest.fixture(scope="module", params=[False, True], ids=["raw", "kept"])
def photos(request, files, tmp_path_factory):
    source = tmp_path_factory.mktemp("photos")
    for n, file in enumerate(files):
        (source / f"{n}.jpg").write_bytes(file)
    return shardloader.convert(source, source.with_suffix(".shards"), compress=request.param).path


@pytest.mark.parametrize("path", ["augment", "device_transform"])
def test_the_evaluation_recipe_gives_pillows_pictures_from_files_of_any_size(files, photos, path):
    augment = Augment(resize=40, center_crop=36, normalize=IMAGENET)
    (batch,) = ShardLoader(photos, 5, num_workers=0, **{path: augment})
    for image, file in zip(batch["image"], files, strict=True):
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        restored = (255 * (image.numpy().T * STD + MEAN)).T
        assert distance(restored, evaluated(picture, 40, 36)) < 1.001


def test_the_training_recipe_is_the_same_for_any_batch_size_and_workers(photos):
    steps = {"crop_area": 0.2, "flip": (1,), "saturation": 0.4, "hue": 0.1, "normalize": IMAGENET}
    options = {"seed": 0, "augment": Augment(resized_crop=24, **steps)}
    (batch,) = ShardLoader(photos, 5, num_workers=0, **options)
    singles = [one["image"] for one in ShardLoader(photos, 1, num_workers=2, **options)]
    assert batch["image"].shape == (5, 3, 24, 24)
    assert_same(batch["image"], torch.cat(singles))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "steps",
    [{}, {"resized_crop": 11}, {"resize": 9}, {"center_crop": (20, 5)}, {"elastic": 2}],
    ids=str,
)
def test_small_samples_that_are_changed_together_come_out_as_they_do_alone(tmp_path, steps, dtype):
    samples = [scan((15, 13), channels=3, dtype=dtype, seed=n) for n in range(24)]
    augment = Augment.nnunet(**steps, saturation=0.4, hue=0.1, p=0.4)
    raw, packed = (write_shards(tmp_path / f"{c}", samples, codec=c) for c in (None, "zstd"))
    (together,) = ShardLoader(raw, 24, seed=0, num_workers=0, augment=augment)
    for path in (raw, packed):
        alone = list(ShardLoader(path, 1, seed=0, num_workers=0, augment=augment))
        assert_same(together, {name: torch.cat([one[name] for one in alone]) for name in together})


def test_a_foreground_patch_still_holds_its_voxel_after_a_center_crop(tmp_path):
    sample = scan((40, 40), channels=1)
    sample["mask"][:] = 0
    sample["mask"][0, 0, 39] = 1
    volumes = ShardDataset(write_shards(tmp_path / "s", [sample]))
    assert RandomPatches(volumes, 20, foreground=1, augment=Augment(center_crop=6))[0]["mask"].any()


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"crop_area": 0.2}, "Add resized_crop=224"),
        ({"resized_crop": 8, "crop_area": (0.2, 2)}, r"crop_area=\(0.2, 1\)"),
        ({"resized_crop": 8, "center_crop": 4}, "a second Augment"),
        ({"resize": 0}, "resize=256"),
        ({"center_crop": 4, "p": {"center_crop": 0.5}}, "no such random step"),
        ({"hue": 20}, r"-0.5 to 0.5"),
        ({"normalize": MEAN}, r"Give \(mean, std\)"),
        ({"normalize": (MEAN, STD[:2])}, "lengths differ"),
        ({"normalize": (0.5, 0)}, "std 0"),
    ],
    ids=str,
)
def test_a_wrong_keyword_is_refused_with_what_to_type(keywords, advice):
    with pytest.raises(ValueError, match=advice):
        Augment(**keywords)


@pytest.mark.parametrize("path", ["augment", "device_transform"])
@pytest.mark.parametrize(
    ("augment", "advice"),
    [
        (Augment(resize=8), r"Add center_crop=8, or .* resize=\(8, 8\)"),
        (Augment(hue=0.1), "red, green and blue"),
        (Augment(normalize=IMAGENET), "values for 3 channels"),
        (Augment(normalize=(127.5, 64)), "Divide the mean and the std by 255"),
    ],
    ids=repr,
)
def test_steps_that_do_not_suit_the_pictures_are_refused(tmp_path, augment, advice, path):
    samples = [{"image": np.zeros((4, 9, 9 + n), np.uint8)} for n in range(2)]
    with pytest.raises(ValueError, match=advice):
        list(ShardLoader(write_shards(tmp_path / "s", samples), 2, **{path: augment}))


def test_normalize_on_a_device_refuses_a_picture_that_was_cast(photos):
    options = {"dtype": {"image": torch.float32}, "device_transform": Augment(normalize=IMAGENET)}
    with pytest.raises(ValueError, match="Leave it out of dtype="):
        list(ShardLoader(photos, 2, **options))


@pytest.mark.parametrize("sampling", [{}, {"sampling": "nnunet"}], ids=str)
@pytest.mark.parametrize("steps", [{"resize": 16}, {"resized_crop": 8, "crop_area": 0.9}], ids=str)
def test_foreground_patches_are_averaged_like_the_others(tmp_path, steps, sampling):
    image, mask = np.zeros((1, 200, 200), np.uint8), np.zeros((1, 200, 200), np.uint8)
    image[..., ::3], mask[0, 101, 97] = 255, 1
    stripes = ShardDataset(write_shards(tmp_path / "s", [{"image": image, "mask": mask}]))
    patches = RandomPatches(stripes, 48, 8, foreground=1, augment=Augment(**steps), **sampling)
    (batch,) = ShardLoader(patches, 8, seed=0, num_workers=0)
    assert (batch["image"][..., 1:-1].int() - 85).abs().max() <= 6
    assert sampling or batch["mask"].flatten(1).any(1).all()


def test_an_enlarged_foreground_patch_gains_no_padding(tmp_path):
    image, mask = np.full((1, 200, 200), 50, np.uint8), np.zeros((1, 200, 200), np.uint8)
    mask[0, 101, 97] = 1
    plain = ShardDataset(write_shards(tmp_path / "s", [{"image": image, "mask": mask}]))
    patches = RandomPatches(plain, 20, 40, foreground=1, augment=Augment(resized_crop=90))
    (batch,) = ShardLoader(patches, 40, seed=0, num_workers=0)
    assert (batch["image"] == 50).all()


@pytest.mark.parametrize(("side", "size"), [(40, 12), (42, 9), (70, 21), (10, 25)])
def test_a_resized_mask_takes_the_later_of_two_equally_near_pixels(apply, side, size):
    sample = scan((side, side), dtype=np.uint8)
    nearest = (2 * np.arange(size) + 1) * side // (2 * size)
    expected = sample["mask"][:, nearest][:, :, nearest]
    np.testing.assert_array_equal(apply(Augment(resize=size), sample, 0)["mask"], expected)


def test_a_picture_can_be_resized_to_one_pixel(apply):
    image = np.full((3, 9, 7), 40, np.uint8)
    assert apply(Augment(resize=(1, 1)), {"image": image}, 0)["image"].ravel().tolist() == [40] * 3


def test_a_fractional_pad_does_not_depend_on_the_batch_size(tmp_path):
    path = write_shards(tmp_path / "s", [{"image": pixels(photo(8, 8))}] * 8)
    options = {"pad": {"image": 127.5}, "dtype": {"image": torch.float32}, "seed": 0}
    options["augment"] = Augment(center_crop=12, brightness=0.2, p=0.3)
    alone, together = ([b["image"] for b in ShardLoader(path, n, **options)] for n in (1, 8))
    assert_same(torch.cat(alone), together[0])
    assert (together[0] == 127.5).any()


@pytest.mark.parametrize(("shape", "dtype"), [((1, 9, 9), "uint16"), ((1, 9, 9, 1), "uint8")])
def test_shares_of_255_for_what_is_no_picture_are_warned_of(tmp_path, shape, dtype):
    path = write_shards(tmp_path / "s", [{"image": np.full(shape, 200, dtype)}])
    with pytest.warns(UserWarning, match="in its own units"):
        ShardDataset(path, augment=Augment(normalize=(0.5, 0.25)))


def test_neighbouring_slices_are_not_taken_for_colours(tmp_path):
    volumes = ShardDataset(write_shards(tmp_path / "s", [scan(channels=1)]))
    with pytest.raises(ValueError, match="neighbouring slices"):
        Slices(volumes, context=1, augment=Augment(saturation=0.4))
