import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shardloader.conversion.preprocess.figures import Figures, Foreground, Sketch, pool_sketches
from shardloader.conversion.preprocess.steps import Preprocess
from tests.conversion.preprocessing import applied


def brain():
    """Two modalities of unlike scale, with the skull stripped."""
    image = np.zeros((2, 12, 11, 10), np.int16)
    image[:, 2:9, 3:9, 2:8] = np.random.default_rng(0).gamma(4, 90, (2, 7, 6, 6)) + 1
    image[1] *= 5
    return image


def processed(image, kind="volume", **options):
    return applied(Preprocess(**options), {"image": image}, kind)["image"]


def test_nonzero_zscore_is_monais():
    transforms = pytest.importorskip("monai.transforms")
    theirs = transforms.NormalizeIntensity(nonzero=True, channel_wise=True)(brain().astype("f4"))
    ours = processed(brain(), normalize="zscore:nonzero")
    assert_allclose(ours, theirs, atol=1e-5)
    assert not ours[brain() == 0].any()


def test_clipping_is_monais():
    transforms = pytest.importorskip("monai.transforms")
    theirs = transforms.ClipIntensityPercentiles(85, 99.5, channel_wise=True)(brain().astype("f4"))
    assert_allclose(processed(brain(), clip="85,99.5"), theirs, rtol=1e-4)


def test_clipping_comes_before_the_statistics_and_spares_a_stripped_background():
    ours = processed(brain(), clip=(10, 90), normalize="zscore:nonzero")[0]
    tissue = brain()[0][brain()[0] != 0]
    tissue = tissue.clip(*np.percentile(tissue, [10, 90]))
    assert_allclose(ours[brain()[0] != 0], (tissue - tissue.mean()) / tissue.std(), atol=1e-6)
    assert not ours[brain()[0] == 0].any()


def test_ct_clips_and_standardises_by_the_figures_and_not_by_the_scan():
    figures = Figures(foreground={"image": [Foreground(low=-50, high=150, mean=50, std=25)]})
    image = np.int16([-1000, 0, 50, 3000]).reshape(1, 4, 1, 1)
    assert processed(image, normalize="ct", figures=figures).ravel().tolist() == [-4, -2, 0, 4]
    with pytest.raises(ValueError, match=r"has 2 channels, but .* figures for 1"):
        processed(brain(), normalize="ct", figures=figures)


def test_pooling_weighs_each_scan_alike():
    random = np.random.default_rng(0)
    small, large = random.normal(0, 10, 1000), random.normal(80, 30, 50_000)
    pooled = pool_sketches([Sketch.of(values, 20_000) for values in (small, large)], (0.5, 99.5))
    alike = np.concatenate([np.repeat(small, 50), large])
    assert_allclose(pooled[:2], np.percentile(alike, (0.5, 99.5)), rtol=2e-3)
    assert_allclose(pooled[2:], [alike.mean(), alike.std()])


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"normalize": "zscore:nonzero"}, [0, 0], [0, 0]),
        ({"normalize": "zscore:nonzero"}, [0, 7, 7], [0, 0, 0]),
        ({"normalize": "zscore:nonzero"}, [0, -1, np.nan, 3], [0, -1, 0, 1]),
        ({"clip": (25, 75)}, [0, 1, np.nan, 2, 3, 4, np.inf], [1, 1, np.nan, 2, 3, 3, 3]),
        ({"clip": (1, 99)}, [np.nan], [np.nan]),
        ({"clip": (25, 75), "dtype": "uint8"}, [0, 10, 20, 30, 900], [10, 10, 20, 30, 30]),
    ],
)
def test_values_are_defined_for_any_input(options, values, expected):
    assert_array_equal(processed(np.array(values), "array", **options), expected)


@pytest.mark.parametrize(
    "entries",
    [{"spacing": [1, 0, 1]}, {"spacing": 3}, {"foreground": {"image": [{"low": 1}]}}, []],
)
def test_damaged_figures_are_refused(entries):
    with pytest.raises(ValueError, match="its figures"):
        Figures.from_json(entries)
