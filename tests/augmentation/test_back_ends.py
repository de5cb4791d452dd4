"""One suite for the compiled back end, the one without Numba, and the one for devices."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from shardloader import Augment
from tests.augmentation.scans import (
    ON_A_GPU,
    as_batch,
    drawn,
    oblique,
    on_device,
    plan_for,
    ramp,
    read,
    scan,
    source_voxels,
    stacked,
)

SHAPES = pytest.mark.parametrize("shape", [(14, 12, 10), (23, 17)], ids=["3D", "2D"])
SPATIAL = Augment(rotate=40, scale=(0.7, 1.4), flip=True)
EVERYTHING = Augment.nnunet(elastic=2, bias_field=0.3, noise=5, p=0.6)


def expected_at(sample, at, pad):
    """SciPy's image and mask at these positions, and where rounding cannot decide the voxel."""
    ends = np.reshape(sample["mask"].shape[1:], (-1, *[1] * len(at))) - 0.5
    inside = ((at >= -0.5) & (at < ends)).all(0)
    image, mask = (
        [ndimage.map_coordinates(one, at, order=order, mode="nearest") for one in channels]
        for channels, order in [(sample["image"].astype(float), 1), (sample["mask"], 0)]
    )
    is_clear = (np.abs(at % 1 - 0.5) > 1e-3).all(0)
    return np.where(inside, image, pad), np.where(inside, mask, pad), is_clear


def assert_resampled(result, sample, at, pad=0):
    image, mask, is_clear = expected_at(sample, at, pad)
    assert is_clear.mean() > 0.7
    np.testing.assert_allclose(result["image"][:, is_clear], image[:, is_clear], atol=2e-3)
    np.testing.assert_array_equal(result["mask"][:, is_clear], mask[:, is_clear])


@SHAPES
@pytest.mark.parametrize(
    "augment",
    [SPATIAL, Augment(resized_crop=11, rotate=20, p=0.6), Augment(scale=(0.5, 2), flip=True)],
    ids=repr,
)
def test_voxels_are_scipys_at_the_positions_that_the_affine_gives(apply, augment, shape):
    sample = scan(shape)
    for draw in range(6):
        result = apply(augment, sample, draw, pad=9)
        at = source_voxels(result["affine"], result["mask"].shape[1:], sample["affine"])
        assert_resampled(result, sample, at[: len(shape)], pad=9)
        assert set(np.unique(result["mask"])) <= {0, 3, 7, 9}


@pytest.mark.parametrize("shape", [(1, 9, 8), (9, 1, 8), (9, 8, 1), (20, 40, 35), (140, 130)])
def test_flat_volumes_and_those_of_several_blocks_are_resampled_too(apply, shape):
    sample = scan(shape, channels=1)
    result = apply(Augment(rotate=10), sample, 1)
    at = source_voxels(result["affine"], shape, sample["affine"])
    assert_resampled(result, sample, at[: len(shape)])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "float16", "float64"])
def test_every_type_and_layout_gives_what_float32_gives(apply, dtype):
    sample = scan(dtype=dtype)
    expected = apply(SPATIAL, {**sample, "image": sample["image"].astype(np.float32)}, 2)
    for image in (sample["image"], np.asfortranarray(sample["image"])):
        result = apply(SPATIAL, {**sample, "image": image}, 2)
        np.testing.assert_allclose(result["image"], expected["image"], atol=1e-4)
        assert np.asarray(result["image"]).dtype == np.asarray(expected["image"]).dtype


def test_a_ramp_in_world_space_shows_the_positions_that_the_affine_gives(apply):
    sample = scan(shape := (20, 18, 16), channels=1)
    sample["image"] = ramp(sample["affine"], shape)[None].astype(np.float32)
    for draw in range(5):
        result = apply(SPATIAL, sample, draw)
        at = source_voxels(result["affine"], shape, sample["affine"])
        inside = ((at >= 0) & (at <= np.reshape(shape, (3, 1, 1, 1)) - 1)).all(0)
        assert inside.mean() > 0.2
        predicted = ramp(result["affine"], shape)
        np.testing.assert_allclose(result["image"][0][inside], predicted[inside], atol=1e-3)


def test_an_anisotropic_scan_is_turned_about_its_centre_and_not_sheared(apply):
    sample = scan(spacing=(0.5, 1, 4))
    affine = apply(Augment(rotate=45), sample, 3)["affine"]
    assert not np.allclose(affine, sample["affine"], atol=0.1)
    np.testing.assert_allclose(affine[:3, :3].T @ affine[:3, :3], np.diag([0.25, 1, 16]), atol=1e-5)
    centre = [6.5, 5.5, 4.5, 1]
    np.testing.assert_allclose(affine @ centre, sample["affine"] @ centre, atol=1e-5)


@pytest.mark.parametrize("axis", range(3))
def test_thick_slices_are_never_mixed(apply, axis):
    sample = scan(spacing=np.where(np.arange(3) == axis, 5, 1), channels=1)
    numbers = np.indices(sample["image"].shape)[1 + axis]
    sample["image"] = numbers.astype(np.float32) + 1
    steps = {"rotate": 30, "scale": (1.8, 2), "elastic": 1, "low_resolution": (0.5, 0.6)}
    kept = apply(Augment(**steps, keep_thick_slices=True), sample, 1)
    np.testing.assert_allclose(kept["image"], sample["image"], atol=1e-4)
    assert (kept["mask"] != sample["mask"]).any()
    assert not np.allclose(apply(Augment(**steps), sample, 1)["image"], sample["image"], atol=0.5)


@SHAPES
def test_mirroring_moves_values_exactly_even_next_to_nan(apply, shape):
    sample, seen = scan(shape), set()
    sample["image"][0, 3, 4] = np.nan
    for draw in range(16):
        result = apply(Augment(flip=(0, 1)), sample, draw)
        moved = np.linalg.inv(sample["affine"]) @ result["affine"]
        axes = tuple(1 + np.flatnonzero(np.diag(moved) < 0))
        seen.add(axes)
        for name in ("image", "mask"):
            np.testing.assert_array_equal(result[name], np.flip(sample[name], axes), strict=True)
    assert seen == {(), (1,), (2,), (1, 2)}


@SHAPES
def test_elastic_shifts_are_a_cubic_spline_in_millimetres(apply, shape):
    sample, augment, rank = scan(shape), Augment(elastic=(3, 3)), len(shape)
    knots = plan_for(augment, sample, [4]).spatial.knots[0, -rank:].squeeze()
    assert 2.5 < np.abs(knots).max() <= 3
    among_knots = np.meshgrid(*(np.linspace(1, 5, length) for length in shape), indexing="ij")
    shifts = [ndimage.map_coordinates(one, among_knots, order=3, prefilter=False) for one in knots]
    at = np.indices(shape) + shifts / np.reshape((1, 1.5, 2)[:rank], (-1, *[1] * rank))
    assert_resampled(apply(augment, sample, 4), sample, at)


def blurred(x, sigmas):
    sigmas = sigmas[-x.ndim :]
    return ndimage.gaussian_filter(
        x, sigmas, mode="mirror", radius=[int(3 * s + 0.25) for s in sigmas]
    )


def coarsened(x, shares):
    size = [round(length * shares[-1]) for length in x.shape]
    small = functional.interpolate(torch.tensor(x)[None, None], size, mode="nearest-exact")
    mode = "trilinear" if x.ndim == 3 else "bilinear"
    return functional.interpolate(small, x.shape, mode=mode)[0, 0].numpy()


def with_gamma(x, exponent):
    curved = ((x - x.min()) / np.ptp(x)) ** exponent
    return (curved - curved.mean()) / curved.std() * x.std() + x.mean()


def shaded(x, knots):
    among_knots = np.meshgrid(*(np.linspace(1, 2, length) for length in x.shape), indexing="ij")
    knots = knots if x.ndim == 3 else knots[0]
    return x * np.exp(ndimage.map_coordinates(knots, among_knots, order=3, prefilter=False))


FORMULAS = {
    "bias_field": ((0.5, 1), shaded),
    "blur": ((0.5, 5), blurred),
    "brightness": (0.5, np.multiply),
    "contrast": (0.5, lambda x, f: ((x - x.mean()) * f + x.mean()).clip(x.min(), x.max())),
    "low_resolution": ((0.2, 0.9), coarsened),
    "gamma": ((0.5, 2), with_gamma),
    "inverted_gamma": ((0.5, 2), lambda x, exponent: -with_gamma(-x, exponent)),
}


@SHAPES
@pytest.mark.parametrize("name", FORMULAS)
def test_an_intensity_step_follows_its_formula_and_spares_the_mask(apply, name, shape):
    sample, (limits, formula) = scan(shape, channels=3), FORMULAS[name]
    augment = Augment(**{name: limits})
    for draw in range(2):
        result = apply(augment, sample, draw)
        values = drawn(augment, sample, [draw])[name]
        expected = list(map(formula, sample["image"].astype(float), values))
        np.testing.assert_allclose(result["image"], expected, atol=5e-4)
        np.testing.assert_array_equal(result["mask"], sample["mask"])


def test_noise_is_gaussian_and_unrelated_between_voxels_channels_and_draws(apply):
    sample = scan((40, 40, 40))
    sample["image"][:] = 0
    first, second = (apply(Augment(noise=(2, 2)), sample, draw)["image"] for draw in (0, 1))
    assert abs(first.mean()) < 0.02 and abs(first.std() - 2) < 0.02
    assert abs((np.abs(first) > 4).mean() - 0.0455) < 0.003
    others = [first[1], second[0], *(np.roll(first[0], 1, axis) for axis in range(3))]
    for other in others:
        assert abs(np.corrcoef(first[0].ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("value", [0, 1e6])
def test_a_constant_image_survives_gamma_and_contrast(apply, value):
    sample = scan()
    sample["image"][:] = value
    result = apply(Augment(contrast=0.3, gamma=0.3, inverted_gamma=0.3), sample, 0)
    np.testing.assert_allclose(result["image"], value, rtol=1e-6)


def test_a_picture_stays_uint8_and_its_channels_change_alike(apply):
    sample = scan((20, 30), channels=1, dtype=np.uint8)
    sample["image"] = np.repeat(sample["image"] + 150, 3, axis=0)
    image = apply(Augment(brightness=(1.2, 1.4), gamma=0.3, rotate=5), sample, 0)["image"]
    assert image.dtype == np.uint8 and (image == image[0]).all()
    assert (image[:, 5:15, 5:25] > 150).all() and (image == 255).any()  # Clipped, not wrapped.


def test_a_resized_crop_of_a_picture_is_pillows(apply):
    from PIL import Image

    sample, augment = scan((60, 90), channels=3, dtype=np.uint8), Augment(resized_crop=(16, 20))
    for draw in range(4):
        (_, top, left), (_, bottom, right) = plan_for(augment, sample, [draw]).spatial.crops[0]
        crop = sample["image"][:, top:bottom, left:right]
        expected = Image.fromarray(crop.transpose(1, 2, 0)).resize((20, 16), Image.BILINEAR)
        image = apply(augment, sample, draw)["image"].transpose(1, 2, 0)
        assert np.abs(image.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [((14, 12, 10), "int16", 0.02), ((23, 17), "float32", 0.02), ((23, 17), "uint8", 1)],
)
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
def test_a_batch_gets_what_its_samples_get_when_read(shape, dtype, tolerance, device):
    spacings = [(1, 1, 1), (1, 1.5, 2), (5, 1, 1), (1, 1, 4)] * 4
    samples = [scan(shape, one, dtype=dtype, seed=n) for n, one in enumerate(spacings)]
    batch = as_batch(EVERYTHING, stacked(samples, device), range(len(samples)))
    for draw, sample in enumerate(samples):
        for name, expected in read(EVERYTHING, sample, draw).items():
            found = batch[name][draw].cpu().numpy()
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, atol=tolerance * (name == "image") + 1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "changes", "expected"),
    [
        ((14, 12, 10), "float32", {}, [25.4, 53.77, 46.84, 49.87]),
        ((14, 12, 10), "int16", {"resized_crop": 9}, [71.64, 44.47, 46.0, 41.49]),
        ((23, 17), "float32", {}, [51.82, 37.76, 51.12, 61.92]),
        ((23, 17), "uint8", {"resized_crop": 9}, [28, 84, 33, 20]),
    ],
)
def test_a_draw_gives_the_same_values_in_every_release(apply, shape, dtype, changes, expected):
    """A saved state resumes with the samples that it would have had, so these must never change."""
    augment = Augment.nnunet(elastic=2, bias_field=0.3, noise=0.1, p=1, **changes)
    image = apply(augment, scan(shape, dtype=dtype), 2**64 - 1)["image"]
    found = image[(slice(None), *[[3, 5]] * len(shape))].ravel()
    assert found == pytest.approx(expected, abs=0.02)


def test_the_back_ends_agree_on_tiny_samples_and_extreme_steps():
    rng = np.random.default_rng(0)
    extremes = {
        "rotate": 180,
        "scale": (0.05, 20),
        "elastic": 30,
        "blur": 9,
        "low_resolution": 0.02,
    }
    for draw in range(60):
        sample = scan(rng.choice([1, 2, 3, 9], 2 + draw % 2), rng.choice([0.3, 1, 6], 3), seed=draw)
        augment = Augment.nnunet(**extremes, resized_crop=None if draw % 3 else 5, p=0.4)
        ours, theirs = read(augment, sample, draw, 3), on_device(augment, sample, draw, 3)
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=0.05, err_msg=f"{draw}")


def test_a_padded_sample_turns_about_its_own_centre_on_the_device():
    sample = scan((9, 8, 7))
    padded = {name: np.pad(sample[name], [(0, 0), *[(0, 4)] * 3]) for name in ("image", "mask")}
    padded |= {"affine": oblique((1, 1.5, 2)), "image_shape": np.array([2, 9, 8, 7])}
    expected, result = read(SPATIAL, sample, 5), on_device(SPATIAL, padded, 5)
    np.testing.assert_allclose(result["image"][:, :9, :8, :7], expected["image"], atol=2e-3)


def test_padding_stays_padding_on_the_device():
    sample = scan((9, 8, 7))
    padded = {name: np.pad(sample[name], [(0, 0), *[(0, 4)] * 3]) for name in ("image", "mask")}
    padded["image_shape"] = np.array([2, 9, 8, 7])
    result = on_device(Augment(rotate=40, noise=(1, 1)), padded, 5, pad=9)
    for name in ("image", "mask"):
        assert (result[name][:, :9, :8, :7] != 9).mean() > 0.5
        result[name][:, :9, :8, :7] = 9
        assert (result[name] == 9).all()


def test_a_shape_from_before_a_crop_does_not_lead_outside_the_batch():
    sample = scan((9, 8, 7))
    stale = on_device(SPATIAL, {**sample, "image_shape": np.array([2, 30, 30, 30])}, 5)
    np.testing.assert_array_equal(stale["mask"], on_device(SPATIAL, sample, 5)["mask"])


@SHAPES
def test_the_device_path_never_reads_a_value_back(shape):
    """Tensors on the meta device have no values, so whatever would synchronise raises."""
    batch = stacked([scan(shape, dtype=np.uint8)] * 8, "meta")
    batch["image_shape"] = torch.ones(8, len(shape) + 1, dtype=torch.int64, device="meta")
    for name, width in ("points", len(shape)), ("boxes", 2 * len(shape)):
        batch[name] = torch.ones(8, 5, width, device="meta")
    torch.manual_seed(0)
    evaluation = Augment(resize=8, center_crop=6, normalize=(0.5, 0.25))
    for augment in (EVERYTHING, Augment(resized_crop=6, flip=(0, "AP")), evaluation):
        for keys in (batch, batch.keys() - {"image_shape"}):
            result = augment({k: batch[k] for k in keys}, roles={k: k for k in ("points", "boxes")})
            assert all(value.is_meta for value in result.values())
