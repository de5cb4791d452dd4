"""4D series: each channel must be one volume, in the right order."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydicom import uid

from tests.sources.formats.reading import found_in, header_refusal, load, refusal
from tests.sources.formats.scanner import (
    AXIAL,
    add_private,
    dataset,
    group,
    plane,
    save,
    write_philips_diffusion,
    write_slice,
)

VOLUMES, SLICES = 3, 4
IN_ORDER = 100 * np.arange(VOLUMES)[:, None] + np.arange(SLICES)
BY_VOLUME = np.arange(1, 13).reshape(VOLUMES, SLICES)
BY_POSITION = np.arange(1, 13).reshape(SLICES, VOLUMES).T
SCRAMBLED = np.array([[10, 3, 8, 5], [6, 12, 1, 4], [7, 11, 9, 2]])


def write_4d(folder, numbers, tags_of=lambda volume, z: {}, private=None):
    for (volume, z), number in np.ndenumerate(numbers):
        ds = dataset(plane(100 * volume + z), z, InstanceNumber=int(number), **tags_of(volume, z))
        if private:
            add_private(ds, *private(volume))
        save(folder / f"{(7 * volume + z) % 5}{z}{volume}.dcm", ds)


def corners(folder):
    return load(folder)[0][:, 0, 0]


PUBLIC_TAGS = {
    "time point": lambda v, z: {"TemporalPositionIdentifier": 9 + v},
    "echo": lambda v, z: {"EchoTime": 4.5 * (v + 1)},
    "acquisition": lambda v, z: {"AcquisitionNumber": 9 + v},
    "time": lambda v, z: {"AcquisitionTime": f"1200{10 * v + z:02}.5"},
    "midnight": lambda v, z: {
        "AcquisitionDate": "20200102" if v else "20200101",
        "AcquisitionTime": f"00000{v}" if v else "235959",
    },
    "cine with a changing pulse": lambda v, z: {"TriggerTime": v * (200 + 90 * z)},
    "cine, one slice after another": lambda v, z: {"AcquisitionTime": f"12{z:02}{v:02}"},
    "cardiac CT": lambda v, z: {"NominalPercentageOfCardiacPhase": 30.0 * v},
    "inversion": lambda v, z: {"InversionTime": 90 + 900 * v + z},
    "PET": lambda v, z: {"FrameReferenceTime": 5000 * v},
    "b-value": lambda v, z: {"DiffusionBValue": 500.0 * v or None},
    "direction": lambda v, z: {"DiffusionGradientOrientation": [v / 2, 0.0, 1 - v / 2]},
    "Canon": lambda v, z: {"ImageComments": f"b=1500(0.{v},0.000,0.895)"},
    "two tags": lambda v, z: {"EchoTime": 5 + 5 * (v > 0), "FlipAngle": 5 + 10 * (v == 2)},
}


@pytest.mark.parametrize("kind", PUBLIC_TAGS)
def test_tags_count_for_more_than_scrambled_numbers(tmp_path, kind):
    write_4d(tmp_path, SCRAMBLED, PUBLIC_TAGS[kind])
    assert_array_equal(corners(tmp_path), IN_ORDER)


@pytest.mark.parametrize(
    "private",
    [
        lambda v: (0x19, "SIEMENS MR HEADER", 0x0C, "IS", 500 * v),
        lambda v: (0x43, "GEMS_PARM_01", 0x39, "IS", [500 * v, 8, 0, 0]),
        lambda v: (0x2005, "Philips MR Imaging DD 006", 0x96, "IS", 9 + v),
        lambda v: (0x2005, "Philips MR Imaging DD 006", 0x96, "UN", b"%-2d" % (9 + v)),
    ],
    ids=["Siemens", "GE", "Philips", "Philips without its type"],
)
def test_private_tags_count_too(tmp_path, private):
    write_4d(tmp_path, SCRAMBLED, private=private)
    assert_array_equal(corners(tmp_path), IN_ORDER)


def test_philips_volumes_with_equal_gradients_stay_apart(tmp_path):
    write_philips_diffusion(tmp_path, np.random.default_rng(0).permutation(16) + 1)
    assert_array_equal(corners(tmp_path), 100 * np.arange(4)[:, None] + np.arange(4))


@pytest.mark.parametrize("kind", ["b-value", "cine with a changing pulse"])
def test_numbers_that_are_scrambled_only_within_each_position_are_overruled(tmp_path, kind):
    write_4d(tmp_path, np.random.default_rng(1).permuted(BY_POSITION, axis=0), PUBLIC_TAGS[kind])
    assert_array_equal(corners(tmp_path), IN_ORDER)


def test_a_single_slice_follows_its_clock(tmp_path):
    write_4d(tmp_path, SCRAMBLED[:, :1], PUBLIC_TAGS["cine with a changing pulse"])
    assert_array_equal(corners(tmp_path), IN_ORDER[:, :1])


@pytest.mark.parametrize(
    "numbers",
    [
        BY_VOLUME,
        BY_POSITION,
        BY_VOLUME[:, [0, 2, 1, 3]],
        [[1, 2, 3, 4], [8, 7, 6, 5], [9, 10, 11, 12]],
    ],
    ids=["by volume", "by position", "interleaved", "to and fro"],
)
def test_regular_numbers_are_enough(tmp_path, numbers):
    write_4d(tmp_path, numbers)
    assert_array_equal(corners(tmp_path), IN_ORDER)


@pytest.mark.parametrize(
    "tags_of",
    [
        lambda v, z: {"DiffusionBValue": [1000.0, 0.0, 500.0][v]},
        lambda v, z: {"AcquisitionTime": f"12{z:02}{(v + z) % 3:02}"},
    ],
    ids=["diffusion", "4D CT"],
)
def test_the_scanners_own_order_is_kept_where_nothing_speaks_against_it(tmp_path, tags_of):
    write_4d(tmp_path, BY_VOLUME, tags_of)
    assert_array_equal(corners(tmp_path), IN_ORDER)


@pytest.mark.parametrize("b_values", [[None] * 3, [0.0, 0.0, 1000.0]])
def test_arbitrary_numbers_are_refused_where_no_tag_helps(tmp_path, b_values):
    write_4d(tmp_path, SCRAMBLED, lambda v, z: {"DiffusionBValue": b_values[v]})
    assert "instance numbers look arbitrary" in header_refusal(tmp_path)


@pytest.mark.parametrize(
    ("tag", "name"), [("TemporalPositionIdentifier", "time point"), ("DiffusionBValue", "b-value")]
)
def test_a_spare_slice_does_not_stand_in_for_a_missing_one(tmp_path, tag, name):
    write_4d(tmp_path, BY_VOLUME, lambda v, z: {tag: 100 * (v + ((v, z) == (2, 1)))})
    assert f"would differ in {name}" in header_refusal(tmp_path)


def test_enhanced_frames_are_sorted_by_their_nested_tags(tmp_path):
    order = [divmod(at, SLICES) for at in SCRAMBLED.ravel().argsort().tolist()]
    frames = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, z]},
            PlaneOrientationSequence={"ImageOrientationPatient": AXIAL},
            MRDiffusionSequence={"DiffusionBValue": 500.0 * volume},
        )
        for volume, z in order
    ]
    pixels = np.stack([plane(100 * volume + z) for volume, z in order])
    write_slice(tmp_path / "a", pixels, PerFrameFunctionalGroupsSequence=frames)
    assert_array_equal(corners(tmp_path), IN_ORDER)


@pytest.mark.parametrize("first_number", [1, 5], ids=["same numbers", "renumbered"])
@pytest.mark.parametrize("content_time", ["120000", "130000"])
def test_a_resent_copy_is_no_channel(tmp_path, first_number, content_time):
    for z in range(4):
        write_slice(tmp_path / f"a{z}", plane(z), z, InstanceNumber=1 + z, ContentTime="120000")
        tags = {"InstanceNumber": first_number + z, "ContentTime": content_time}
        write_slice(tmp_path / f"b{z}", plane(z), z, **tags)
    image, header = load(tmp_path)
    assert_array_equal(image[:, 0, 0], [range(4)])
    assert "the copies are left out (b0, b1, b2" in header.warnings[0]


def test_a_renumbered_copy_may_have_its_positions_rounded(tmp_path):
    for z in range(4):
        write_slice(tmp_path / f"a{z}", plane(z), z + 0.001, InstanceNumber=1 + z)
        write_slice(tmp_path / f"b{z}", plane(z), z, InstanceNumber=5 + z)
    assert_array_equal(corners(tmp_path), [range(4)])


def test_a_partly_resent_4d_series_keeps_all_its_volumes(tmp_path):
    write_4d(tmp_path, BY_VOLUME)
    write_slice(tmp_path / "again", plane(102), 2, InstanceNumber=7)
    assert_array_equal(corners(tmp_path), IN_ORDER)


def test_an_image_with_other_pixels_or_another_scale_is_no_copy(tmp_path):
    write_slice(tmp_path / "a", plane(1), 0, InstanceNumber=1)
    write_slice(tmp_path / "b", plane(2), 0, InstanceNumber=1)
    assert "no tag or number tells apart" in refusal(tmp_path)
    write_slice(tmp_path / "b", plane(1), 0, InstanceNumber=2, RescaleSlope=3)
    assert_array_equal(corners(tmp_path), [[1], [3]])


def test_volumes_that_share_only_some_slices_are_no_copies(tmp_path):
    for (volume, z), number in np.ndenumerate(BY_VOLUME):
        pixels = plane(volume if z == 2 else 9)
        write_slice(tmp_path / f"{volume}{z}", pixels, z, InstanceNumber=int(number))
    assert_array_equal(corners(tmp_path)[:, 2], range(VOLUMES))


@pytest.mark.parametrize("per_file", [False, True])
def test_slices_with_a_series_uid_each_are_one_series(tmp_path, per_file):
    write_4d(tmp_path, BY_VOLUME, lambda v, z: {"SeriesInstanceUID": f"1.{z}.{v * per_file}"})
    image, header = load(tmp_path)
    assert_array_equal(image[:, 0, 0], IN_ORDER)
    assert "another SeriesInstanceUID" in header.warnings[0]


@pytest.mark.parametrize("tag", ["SeriesNumber", "StudyInstanceUID", "SeriesDescription"])
def test_single_slices_of_different_series_stay_apart(tmp_path, tag):
    for z in range(3):
        tags = {"SeriesInstanceUID": uid.generate_uid(), tag: str(z + 1)}
        write_slice(tmp_path / f"{z}.dcm", plane(), z, **tags)
    assert len(found_in(tmp_path).items) == 3
