"""What particular scanners, modalities and archives write."""

import gzip
import struct

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

from tests.conversion.trees import without_spawning  # noqa: F401
from tests.sources.formats.reading import dry_run_refusal, found_in, header_refusal, load, refusal
from tests.sources.formats.scanner import (
    AXIAL,
    add_private,
    compress,
    dataset,
    group,
    item,
    plane,
    save,
    write_series,
    write_slice,
    write_spect,
    write_united_imaging,
)

UNPLACED = {"ImagePositionPatient": None, "ImageOrientationPatient": None, "PixelSpacing": None}


def place_of(value, folder):
    image, header = load(folder)
    (voxel,) = np.argwhere(image[0] == value)
    return (header.affine @ [*voxel, 1])[:3]


@pytest.mark.parametrize("step", [4, -4])
def test_spect_is_placed_by_its_detector(tmp_path, step):
    write_spect(tmp_path / "a", step)
    assert_allclose(place_of(201, tmp_path), [-10.75, -20, 30 + 2 * step])
    assert not load(tmp_path)[1].warnings


@pytest.mark.parametrize("placed", [True, False])
def test_the_time_slots_of_gated_spect_are_channels(tmp_path, placed):
    slots, slices = [2, 2, 2, 1, 1, 1], [1, 2, 3, 3, 2, 1]
    pixels = np.stack([plane(100 * slot + z) for slot, z in zip(slots, slices, strict=True)])
    tags = {} if placed else {"DetectorInformationSequence": None}
    write_spect(tmp_path / "a", 4, pixels=pixels, TimeSlotVector=slots, SliceVector=slices, **tags)
    image, header = load(tmp_path)
    assert image[:, 0, 0].tolist() == [[101, 102, 103], [201, 202, 203]]
    if not placed:
        assert_array_equal(header.affine, np.diag([0.75, 0.5, 4, 1]))
        assert "no position" in header.warnings[0]


def test_ultrasound_has_the_scale_of_its_tissue_region(tmp_path):
    def region(units, step):
        units = {"PhysicalUnitsXDirection": units, "PhysicalUnitsYDirection": 3}
        return item(PhysicalDeltaX=step, PhysicalDeltaY=2 * step, **units)

    regions = [region(4, 0.5), region(3, 0.02)]  # The first has seconds along X.
    write_slice(tmp_path / "a", plane(), SequenceOfUltrasoundRegions=regions, **UNPLACED)
    assert_allclose(load(tmp_path)[1].affine, np.diag([0.2, 0.4, 1, 1]))


def test_an_unknown_pixel_size_is_told(tmp_path):
    write_slice(tmp_path / "a", plane(), **UNPLACED)
    assert "1 mm is assumed" in load(tmp_path)[1].warnings[1]


def test_the_pixel_size_of_enhanced_angiography_is_found(tmp_path):
    shared = group(FramePixelDataPropertiesSequence={"ImagerPixelSpacing": [0.2, 0.3]})
    write_slice(tmp_path / "a", plane(), SharedFunctionalGroupsSequence=[shared], **UNPLACED)
    assert_allclose(load(tmp_path)[1].affine, np.diag([0.3, 0.2, 1, 1]))


def test_an_ultrasound_volume_is_placed_relative_to_its_probe(tmp_path):
    frames = [
        group(
            PlanePositionVolumeSequence={"ImagePositionVolume": [0.0, 0.0, z]},
            PlaneOrientationVolumeSequence={"ImageOrientationVolume": list(map(float, AXIAL))},
        )
        for z in (2.0, 0.0)
    ]
    pixels = np.stack([plane(100), plane()])
    write_slice(tmp_path / "a", pixels, PerFrameFunctionalGroupsSequence=frames, **UNPLACED)
    assert_allclose(place_of(100, tmp_path), [0, 0, 2])
    assert "probe" in load(tmp_path)[1].warnings[0]


def test_philips_private_positions_stand_in_for_lost_ones(tmp_path):
    for z in range(2):
        ds = dataset(plane(100 * z), ImagePositionPatient=None)
        copy = item(ImagePositionPatient=[1, 2, -3 * z])
        add_private(ds, 0x2005, "Philips MR Imaging DD 005", 0x0F, "SQ", [copy])
        save(tmp_path / str(z), ds)
    assert_allclose(place_of(100, tmp_path), [-1, -2, -3])
    assert "half a voxel" in load(tmp_path)[1].warnings[0]


def test_united_imaging_tiles_are_unpacked_or_refused(tmp_path):
    write_united_imaging(tmp_path)
    image, header = load(tmp_path)
    assert image.shape == (2, 4, 4, 5) and not header.warnings
    assert_array_equal(image[1, ..., 3].T, plane(1300, shape=(4, 4)))
    assert_allclose(place_of(401, tmp_path), [-10.75, -20, 12])

    write_united_imaging(tmp_path, with_tiles=False)
    assert "United Imaging mosaic" in header_refusal(tmp_path)


def test_tiled_volumes_of_blank_slices_are_not_taken_for_copies(tmp_path):
    write_united_imaging(tmp_path)
    for path in tmp_path.iterdir():
        ds = pydicom.dcmread(path)
        ds.PixelData = np.kron([[1, 2, 3], [4, 5, 0]], np.ones((4, 4))).astype("<u2").tobytes()
        ds.save_as(path)
    assert_array_equal(load(tmp_path)[0][:, 0, 0], [[1, 2, 3, 4, 5]] * 2)


def test_stacks_within_one_file_are_sent_to_dcm2niix(tmp_path):
    frames = [
        group(PlaneOrientationSequence={"ImageOrientationPatient": cosines})
        for cosines in (AXIAL, [0, 1, 0, 0, 0, -1])
    ]
    write_slice(tmp_path / "a", np.stack([plane()] * 2), PerFrameFunctionalGroupsSequence=frames)
    assert "dcm2niix" in header_refusal(tmp_path)


def line(slope, intercept=0.0):
    return item(RealWorldValueSlope=slope, RealWorldValueIntercept=intercept)


@pytest.mark.parametrize(
    ("mappings", "slope", "value", "warning"),
    [
        ([line(0.5, -200.0)], None, -150, None),
        ([line(0.5, -200.0)], 1, -150, None),
        ([line(2.00001)], 2, 200, None),
        ([line(0.5)], 2, 200, "differs from its rescale"),
        ([line(0.5), line(3.0)], None, 100, "several Real World Value Mappings"),
    ],
)
def test_a_real_world_value_mapping_is_applied_or_told(tmp_path, mappings, slope, value, warning):
    tags = {"RealWorldValueMappingSequence": mappings, "RescaleSlope": slope}
    write_slice(tmp_path / "a", plane(100), **tags)
    image, header = load(tmp_path)
    assert image[0, 0, 0, 0] == value
    assert warning in header.warnings[0] if warning else not header.warnings


def test_each_frame_has_its_own_mapping(tmp_path):
    table = item(RealWorldValueLUTData=[0.25, 7.5])
    table.add_new("RealWorldValueFirstValueMapped", "SS", 999)
    frames = [group(PlanePositionSequence={"ImagePositionPatient": [0, 0, z]}) for z in range(2)]
    for frame, mapping in zip(frames, [line(0.002), table], strict=True):
        frame.RealWorldValueMappingSequence = [mapping]
    pixels = np.stack([plane(1000)] * 2)
    write_slice(tmp_path / "a", pixels, PerFrameFunctionalGroupsSequence=frames)
    assert load(tmp_path)[0][0, 0, 0].tolist() == [2, 7.5]


def test_the_slices_of_a_series_never_get_different_units(tmp_path):
    for z, slope in enumerate([1, 2]):
        tags = {"RescaleSlope": slope, "RealWorldValueMappingSequence": [line(slope / 1000)]}
        write_slice(tmp_path / str(z), plane(100), z, **tags)
    assert load(tmp_path)[0][0, 0, 0].tolist() == [100, 200]


@pytest.mark.parametrize("descriptor", [("SS", -32768), ("US", 32768)])
def test_a_signed_modality_lut_does_not_wrap(tmp_path, descriptor):
    table = item()
    table.add_new("LUTDescriptor", descriptor[0], [0, descriptor[1], 16])
    table.add_new("LUTData", "OW", np.arange(2**16, dtype="<u2").tobytes())
    write_slice(tmp_path / "a", np.int16([[-100, -1, 0, 100]]), ModalityLUTSequence=[table])
    assert load(tmp_path)[0].ravel().tolist() == [32668, 32767, 32768, 32868]


@pytest.mark.parametrize(
    ("dtype", "stored", "tags", "expected"),
    [
        (np.int16, -2000, {"PixelPaddingValue": ("SS", -2000)}, -1000),
        (np.int16, -2000, {"PixelPaddingValue": ("US", 63536)}, -1000),
        (np.uint16, 63536, {"PixelPaddingValue": ("US", 63536)}, -1000),
        (
            np.int16,
            -7,
            {"PixelPaddingValue": ("SS", -1), "PixelPaddingRangeLimit": ("SS", -9)},
            -1000,
        ),
        (np.uint16, 0, {"PixelPaddingValue": ("US", 0)}, -1024),
    ],
)
def test_padding_becomes_the_lowest_value_of_the_volume(tmp_path, dtype, stored, tags, expected):
    for z in range(2):
        pixels = plane(23 + 500 * z, dtype)
        pixels[0, 0] = stored
        ds = dataset(pixels, z, RescaleSlope=1, RescaleIntercept=-1024)
        for keyword, (vr, value) in tags.items():
            ds.add_new(keyword, vr, value)
        save(tmp_path / str(z), ds)
    assert load(tmp_path)[0][0, :2, 0].tolist() == [[expected, expected], [-1000, -500]]


def test_padding_stays_dark_where_high_values_are(tmp_path):
    pixels = plane(dtype=np.uint16)
    pixels[0, 0] = 4095
    ds = dataset(pixels, photometric="MONOCHROME1")
    ds.add_new("PixelPaddingValue", "US", 4095)
    save(tmp_path / "a", ds)
    assert load(tmp_path)[0][0, 0, 0, 0] == 23


@pytest.mark.parametrize(
    "kind", ["1.3.46.670589.11.0.0.12.2", uid.RawDataStorage, uid.MRImageStorage]
)
def test_a_file_without_pixels_is_ignored_unless_it_should_have_some(tmp_path, kind):
    write_series(tmp_path, [0, 1])
    ds = dataset(plane(), 2, SOPClassUID=kind)
    del ds.PixelData
    save(tmp_path / "XX_0003", ds)
    if kind == uid.MRImageStorage:
        assert "XX_0003 is truncated" in refusal(tmp_path)
    else:
        assert load(tmp_path)[0].shape == (1, 6, 4, 2)
        assert found_in(tmp_path).ignored == [(tmp_path / "XX_0003", "DICOM without an image")]


@pytest.mark.parametrize("name", ["{}.dcm.gz", "IM{}.gz"])
@pytest.mark.parametrize("kept", [20, -10])
def test_gzipped_slices_are_read_and_a_cut_one_is_named(tmp_path, name, kept):
    write_series(tmp_path, [0, 1, 2])
    expected = load(tmp_path)[0]
    for z, path in enumerate(sorted(tmp_path.iterdir())):
        last = tmp_path / name.format(z)
        last.write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert_array_equal(load(tmp_path)[0], expected, strict=True)
    last.write_bytes(last.read_bytes()[:kept])
    assert last.name in refusal(tmp_path)


@pytest.mark.parametrize("packing", ["gzip", "deflate"])
def test_a_slice_that_inflates_far_past_its_header_is_refused(tmp_path, packing):
    ds = dataset(plane())
    ds.PixelData = bytes(17_000_000)
    if packing == "deflate":
        ds.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    save(tmp_path / "a", ds)
    if packing == "gzip":
        (tmp_path / "a").write_bytes(gzip.compress((tmp_path / "a").read_bytes(), 1))
    assert "holds more than the 48 bytes" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("syntax", "marker", "offset", "size"),
    [
        (uid.JPEG2000Lossless, b"\xff\x4f\xff\x51", 8, struct.pack(">2I", 40_000, 40_000)),
        (uid.JPEGLSLossless, b"\xff\xf7", 5, struct.pack(">2H", 40_000, 40_000)),
    ],
    ids=["JPEG 2000", "JPEG-LS"],
)
def test_neither_header_of_a_compressed_slice_can_claim_gigabytes(
    tmp_path, syntax, marker, offset, size
):
    ds = dataset(plane(shape=(32, 32)))
    compress(ds, syntax)
    sound, at = ds.PixelData, ds.PixelData.index(marker) + offset
    ds.PixelData = sound[:at] + size + sound[at + len(size) :]
    save(tmp_path / "a", ds)
    assert "frame of 40000 x 40000 pixels" in refusal(tmp_path)

    ds.Rows = ds.Columns = 40_000
    save(tmp_path / "a", ds)
    assert "claims 3.2 GB in" in dry_run_refusal(tmp_path)
