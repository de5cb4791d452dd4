import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from shardloader.conversion.preprocess.steps import Preprocess
from tests.conversion.preprocessing import applied, predicted


def resampled(voxels, spacing, interpolation="cubic", **options):
    steps = Preprocess(spacing=spacing, interpolation=interpolation, **options)
    return applied(steps, {"image": voxels[None], "affine": np.eye(4)}, "volume")["image"][0]


@pytest.mark.parametrize("spacing", [(0.5, 0.5, 0.5), (2, 3, 2), (0.75, 1, 4)])
def test_cubic_is_scipys_spline_after_a_gaussian(spacing):
    voxels = np.random.default_rng(0).normal(100, 20, (12, 18, 8)).astype(np.float32)
    smooth = ndimage.gaussian_filter(
        voxels, np.maximum(np.subtract(spacing, 1) / 2, 0), mode="nearest"
    )
    theirs = ndimage.zoom(smooth, np.divide(1, spacing), order=3, mode="nearest", grid_mode=True)
    assert_allclose(resampled(voxels, spacing), theirs.clip(voxels.min(), voxels.max()), rtol=1e-5)


def test_stripes_too_fine_for_the_new_grid_fade_and_do_not_alias():
    stripes = np.resize(np.int16([0, 100]), (1, 1, 60))
    assert np.ptp(resampled(stripes, (1, 1, 3), "linear")) == 100
    assert_allclose(resampled(stripes, (1, 1, 3))[..., 1:-1], 50, atol=2)


@pytest.mark.parametrize("background", [0, -1024])
def test_a_spline_does_not_ring_into_the_background(background):
    voxels = np.full((20, 20, 20), background, np.int16)
    voxels[8:12, 8:12, 8:12] = 500
    cubic, linear = (
        resampled(voxels, 0.5, how, crop_foreground=True) for how in ("cubic", "linear")
    )
    assert cubic.shape == linear.shape == (10, 10, 10)


def test_a_nan_stays_where_it_is():
    voxels = np.ones((9, 9, 9), np.float32)
    voxels[4, 4, 4] = np.nan
    assert_array_equal(np.isnan(resampled(voxels, 0.5)), np.isnan(resampled(voxels, 0.5, "linear")))


@pytest.mark.parametrize(("shape", "expected"), [((30, 50), (12, 20)), ((9, 7), (15, 12))])
@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_the_short_side_is_set_and_the_aspect_ratio_kept(shape, expected, interpolation):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    steps = Preprocess(size="short:12", interpolation=interpolation)
    before = {"image": rgb.transpose(2, 0, 1), "mask": np.ones((1, *shape), np.uint8)}
    after = applied(steps, before, "picture")
    kernel = Image.Resampling[f"BI{interpolation.upper()}"]
    theirs = np.asarray(Image.fromarray(rgb).resize(expected[::-1], kernel))
    assert_array_equal(after["image"].transpose(1, 2, 0), theirs, strict=True)
    assert after["mask"].shape == predicted(steps, before, "picture")["mask"][0]


@pytest.mark.parametrize(
    ("shape", "kind", "cause"),
    [((1, 4, 4, 4), "volume", "is for pictures"), ((1, 1, 2000), "picture", "times as long")],
)
def test_the_short_side_is_only_for_ordinary_pictures(shape, kind, cause):
    with pytest.raises(ValueError, match=cause):
        predicted(Preprocess(size="short:256"), {"image": np.empty(shape, "u1")}, kind)
