"""A few extreme voxels are flagged, before or after normalising. Bright anatomy is not."""

import numpy as np
import pytest

from shardloader import convert
from tests.builders import write_shards
from tests.report.cases import kinds_by_key, report, sound_case, with_value

SQUARED_DISTANCE = ((np.indices((1, 40, 40, 40))[1:] - 20) ** 2).sum(axis=0)


def flagged(folder):
    return [key for key, kinds in kinds_by_key(report(folder)).items() if "extreme voxels" in kinds]


def dots(rng, count):
    image = np.zeros(SQUARED_DISTANCE.shape)
    image.flat[rng.integers(image.size, size=count)] = rng.uniform(100, 1000, count)
    return image


def pet(rng):
    body = rng.gamma(2, 0.25, SQUARED_DISTANCE.shape) * (SQUARED_DISTANCE < 100)
    return body + 500 * np.exp(-SQUARED_DISTANCE / 4.5)


SOUND = {
    "hot spot": pet,
    "small hot spot": lambda rng: rng.random((1, 40, 40, 40)) + 500 * np.exp(-SQUARED_DISTANCE),
    "metal": lambda rng: rng.normal(40, 20, (1, 40, 40, 40)) + 3000 * (SQUARED_DISTANCE < 9),
    "vessels": lambda rng: dots(rng, 300),
    "a few dots": lambda rng: dots(rng, rng.integers(1, 100)),
    "heat map": lambda rng: np.exp(-SQUARED_DISTANCE / rng.uniform(1, 2)),
}


@pytest.mark.parametrize("normalize", [None, "zscore", "zscore:nonzero", "minmax"])
def test_extreme_voxels_of_either_sign_are_found_in_any_channel(tmp_path, normalize):
    cases = [sound_case(number) for number in range(5)]
    for case in cases:
        case["image"] = case["image"].repeat(10, axis=0)
    cases[1]["image"][0, 1, 1, 1] = 1e12
    cases[3]["image"][9, 1, 1, :4] = -1e12, -1e12, -1e9, 1e6
    folder = convert(cases, tmp_path / "s", normalize=normalize).path
    assert flagged(folder) == ["case1", "case3"]


def test_the_finding_gives_the_place_the_count_and_the_values(tmp_path):
    image = np.tile(np.arange(20, dtype=np.float32), (2, 20, 20, 1))
    image[1, 0, 0, :3] = 1e12, -1e6, np.nan
    (row,) = report(write_shards(tmp_path / "s", [{"image": image}]))
    assert row["problems"].endswith(
        "extreme voxels: 2 in channel 1 of image, as far out as 1e+12, "
        "where the others are from 0 to 19"
    )


@pytest.mark.parametrize("normalize", [None, "zscore"])
@pytest.mark.parametrize("kind", SOUND)
def test_sparse_and_bright_images_are_left_alone(tmp_path, kind, normalize):
    cases = [{"image": SOUND[kind](np.random.default_rng(number))} for number in range(5)]
    assert flagged(convert(cases, tmp_path / "s", normalize=normalize).path) == []


@pytest.mark.parametrize(("kind", "normalize"), [("vessels", None), ("hot spot", "zscore")])
def test_an_extreme_voxel_is_found_among_such_images(tmp_path, kind, normalize):
    cases = [{"image": SOUND[kind](np.random.default_rng(number))} for number in range(3)]
    with_value(cases[1]["image"], 1e12)
    assert flagged(convert(cases, tmp_path / "s", normalize=normalize).path) == ["1"]


def test_an_extreme_voxel_is_found_after_resampling_has_spread_it(tmp_path):
    image = np.random.default_rng(0).random((1, 30, 30, 30))
    image[0, 9, 9, 9] = 1e12
    cases = [{"image": image, "affine": np.eye(4)}]
    assert flagged(convert(cases, tmp_path / "s", spacing=0.6, normalize="zscore").path) == ["0"]


def test_a_fault_that_every_scan_has_is_flagged_in_all(tmp_path):
    cases = [{"image": with_value(sound_case(number)["image"], -3e38)} for number in range(3)]
    assert flagged(write_shards(tmp_path / "s", cases)) == ["0", "1", "2"]
