import shutil
import struct

import imagecodecs
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, encaps, uid
from pydicom.pixels import pixel_array
from scipy.spatial.transform import Rotation

from shardloader import SourceError
from shardloader.sources.formats import read_header, read_tags
from tests.sources.formats.reading import LIMIT, found_in, header_refusal, load, only_item, refusal
from tests.sources.formats.scanner import (
    AXIAL,
    compress,
    dataset,
    group,
    plane,
    save,
    write_series,
    write_slice,
)


def test_an_oblique_series_matches_itk_whatever_its_files_are_called(tmp_path):
    axes = Rotation.from_euler("xz", [70, 25], degrees=True).as_matrix().round(8)
    for name, z in zip("abcd", (2, 0, 3, 1), strict=True):
        tags = {
            "ImageOrientationPatient": axes[:, :2].T.ravel().tolist(),
            "ImagePositionPatient": (axes[:, 2] * z * 2.5 + 10).round(6).tolist(),
        }
        write_slice(tmp_path / name, plane(100 * z), InstanceNumber=ord(name), **tags)
    image, header = load(tmp_path)
    itk = SimpleITK.ReadImage([str(tmp_path / name) for name in "bdac"])
    assert_array_equal(image[0], SimpleITK.GetArrayFromImage(itk).T, strict=True)
    lps = itk.TransformIndexToPhysicalPoint((5, 2, 3))
    assert_allclose((header.affine @ [5, 2, 3, 1])[:3] * [-1, -1, 1], lps, atol=1e-4)
    assert not header.warnings


def test_each_slice_has_its_own_rescale(tmp_path):
    write_slice(tmp_path / "a", plane(), 0)
    write_slice(tmp_path / "b", plane(), 1, RescaleSlope=0.5, RescaleIntercept=-1024)
    expected = np.stack([plane(), plane() * 0.5 - 1024]).T.astype(np.float32)
    assert_array_equal(load(tmp_path)[0][0], expected, strict=True)


def test_gantry_tilt_gives_a_true_affine(tmp_path):
    write_series(tmp_path, [0, 2, 4], ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    _, header = load(tmp_path)
    assert_allclose(header.affine @ [0, 2, 2, 1], [-10, -20.96, 4 - 0.28, 1])
    assert "gantry tilt of 16.3" in header.warnings[0]


def test_rounded_positions_are_even_enough(tmp_path):
    write_series(tmp_path, [round(0.625 * index, 2) for index in range(9)])
    _, header = load(tmp_path)
    assert header.affine[2, 2] == 0.625 and not header.warnings


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"z": 8}, "uneven slice gaps, from 2 to 4 mm (4 mm between s2.dcm and odd.dcm)"),
        ({"z": 6.5}, "uneven slice gaps"),
        ({"z": 4}, "incomplete or mixes stacks"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "different orientations"),
        ({"PixelSpacing": [1, 1]}, "different pixel spacings"),
        ({"pixels": plane(shape=(4, 4))}, "different sizes"),
        ({"ImagePositionPatient": [15, 20, 6]}, "shifted against each other"),
        ({"ImagePositionPatient": [15, 20, 4]}, "side by side"),
        ({"ImagePositionPatient": None}, "without a position"),
    ],
)
def test_what_is_not_one_regular_volume_is_refused_by_name(tmp_path, odd, cause):
    write_series(tmp_path, [0, 2, 4])
    write_slice(tmp_path / "odd.dcm", **{"pixels": plane(), "z": 6, **odd})
    message = header_refusal(tmp_path)
    assert cause in message and str(tmp_path) in message


def test_copies_of_slices_are_not_taken_for_time_points(tmp_path):
    write_series(tmp_path, [0, 2])
    for path in list(tmp_path.iterdir()):
        shutil.copy(path, tmp_path / f"copy of {path.name}")
    image, header = load(tmp_path)
    assert image.shape[0] == 1 and image.shape[-1] == 2
    assert "the copies are left out (" in header.warnings[0]


@pytest.mark.parametrize("tag", ["InstanceNumber", "TemporalPositionIdentifier", "EchoTime"])
def test_repeats_become_channels_in_order(tmp_path, tag):
    for name, (time, z) in zip("fbdace", np.ndindex(3, 2), strict=True):
        write_slice(tmp_path / name, plane(100 * time + z), z, **{tag: 9 + time})
    assert_array_equal(load(tmp_path)[0][:, 0, 0], [[0, 1], [100, 101], [200, 201]])


def test_series_are_named_after_their_folder(tmp_path):
    folder = tmp_path / "scan"
    folder.mkdir()
    write_series(folder, [0, 1])
    assert [found_in(folder, root).items[0].name for root in (tmp_path, folder)] == ["scan"] * 2
    write_series(folder, [0, 1], "t", SeriesInstanceUID="1.2.4", SeriesNumber=4)
    write_slice(folder / "single.dcm", plane(), SeriesInstanceUID="1.2.5")
    names = [item.name for item in found_in(folder, tmp_path).items]
    assert names == ["scan/series-3", "scan/series-4", "scan/single"]


def test_patients_who_share_series_ids_stay_apart_and_unnamed(tmp_path):
    write_series(tmp_path, [0, 1])
    write_series(tmp_path, [0, 1], "t", PatientID="patient-18")
    one, other = found_in(tmp_path).items
    assert one.name != other.name and one.subject != other.subject
    assert "patient-1" not in repr((one.name, one.subject, read_header(one, LIMIT)))


def test_localizers_reports_and_segmentations_are_set_aside(tmp_path):
    write_series(tmp_path, [0, 1])
    write_slice(tmp_path / "scout", plane(), 9, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_slice(tmp_path / "seg.dcm", plane(), Modality="SEG")
    report = dataset(plane(), SOPClassUID=uid.BasicTextSRStorage)
    del report.Rows, report.PixelData
    save(tmp_path / "report.dcm", report)
    assert load(tmp_path)[0].shape == (1, 6, 4, 2)
    found = found_in(tmp_path)
    assert {path.name for path, _ in found.ignored} == {"report.dcm"}
    assert [(item.format, item.name) for item in found.structure_sets] == [("seg", "seg.dcm")]
    assert [item.name for item in found.localizers] == ["scout"]


def test_radiographs_stand_alone_and_say_what_they_lack(tmp_path):
    for name in ("front", "side"):
        tags = {"Modality": "CR", "ImagePositionPatient": None, "photometric": "MONOCHROME1"}
        write_slice(tmp_path / f"{name}.dcm", plane(), **tags)
    items = found_in(tmp_path).items
    assert [item.name for item in items] == ["front", "side"]
    header = read_header(items[0], LIMIT)
    assert_array_equal(header.affine, np.diag([0.75, 0.5, 1, 1]))
    assert "no position" in header.warnings[0] and "MONOCHROME1" in header.warnings[1]


def test_slices_without_positions_follow_their_numbers_with_a_warning(tmp_path):
    for name, number in (("a", 10), ("b", 9)):
        write_slice(
            tmp_path / name, plane(number), InstanceNumber=number, ImagePositionPatient=None
        )
    image, header = load(tmp_path)
    assert image[0, 0, 0].tolist() == [9, 10] and "instance number" in header.warnings[1]


def test_enhanced_frames_are_placed_and_scaled_by_their_groups(tmp_path):
    shared = group(
        PlaneOrientationSequence={"ImageOrientationPatient": AXIAL},
        PixelMeasuresSequence={"PixelSpacing": [2, 3]},
    )
    frames = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [1, 2, z]},
            PixelValueTransformationSequence={"RescaleSlope": z, "RescaleIntercept": 0},
        )
        for z in (15, 5, 10)
    ]
    tags = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    write_slice(tmp_path / "a", np.ones((3, 4, 6), np.uint16), ImagePositionPatient=None, **tags)
    image, header = load(tmp_path)
    assert image[0, 0, 0].tolist() == [5, 10, 15]
    assert_allclose(header.affine @ [1, 1, 1, 1], [-4, -4, 10, 1])


def siemens_header(**tags):
    header = b"SV10\4\3\2\1" + struct.pack("<2I", len(tags), 77)
    for name, (vr, values) in tags.items():
        header += struct.pack("<64si4s3i", name.encode(), len(values), vr, 0, len(values), 77)
        for value in values:
            header += struct.pack("<4i8s", 8, 8, 77, 8, str(value).encode())
    return header


def test_a_mosaic_is_unpacked_or_refused(tmp_path):
    sheet = np.block([[plane(100), plane(200)], [plane(300), plane() * 0]])
    ds = dataset(sheet, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"], SpacingBetweenSlices=3)
    save(tmp_path / "a", ds)
    assert "mosaic" in header_refusal(tmp_path)

    tags = {"NumberOfImagesInMosaic": (b"US", [3]), "SliceNormalVector": (b"FD", [0, 0, -1])}
    block = ds.private_block(0x29, "SIEMENS CSA HEADER", create=True)
    block.add_new(0x10, "OB", siemens_header(**tags))
    save(tmp_path / "a", ds)
    image, header = load(tmp_path)
    assert_array_equal(image[0].T, [plane(300), plane(200), plane(100)])
    assert_allclose(header.affine[:3, 2:], [[0, -12.25], [0, -21], [3, -6]])


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
        uid.JPEGLosslessSV1,
    ],
    ids=lambda syntax: syntax.keyword,
)
def test_every_lossless_syntax_gives_the_same_values_and_notices_a_cut(tmp_path, syntax, capfd):
    pixels = np.random.default_rng(0).integers(-2000, 2000, (32, 48), dtype=np.int16)
    ds = dataset(pixels, BitsStored=12, HighBit=11)
    if syntax == uid.JPEGLosslessSV1:
        twelve_bits = pixels.view(np.uint16) & 0xFFF
        frame = imagecodecs.jpeg8_encode(twelve_bits, lossless=True, bitspersample=12)
        ds.PixelData = encaps.encapsulate([frame])
    elif syntax.is_compressed:
        compress(ds, syntax)
    ds.file_meta.TransferSyntaxUID = syntax
    save(tmp_path / "a.dcm", ds)
    assert_array_equal(load(tmp_path)[0][0, ..., 0], pixels.T, strict=True)

    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:-500])
    assert "a.dcm" in refusal(tmp_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("dtype", "bits", "photometric", "planar"),
    [
        (np.int16, 12, "MONOCHROME2", None),
        (np.int16, 7, "MONOCHROME2", None),
        (np.uint16, 16, "MONOCHROME2", None),
        (np.uint8, 8, "RGB", 0),
        (np.uint8, 8, "RGB", 1),
        (np.uint8, 8, "YBR_FULL", 0),
    ],
)
def test_jpeg_ls_gives_what_pydicoms_own_plugin_does(tmp_path, dtype, bits, photometric, planar):
    pytest.importorskip("jpeg_ls")
    lowest = -(2 ** (bits - 1)) if dtype == np.int16 else 0
    shape = (32, 48) if planar is None else (32, 48, 3)
    pixels = np.random.default_rng(0).integers(lowest, lowest + 50, shape, dtype)
    ds = dataset(pixels, 0, photometric, BitsStored=bits, HighBit=bits - 1)
    if planar:
        ds.PlanarConfiguration, ds.PixelData = 1, pixels.transpose(2, 0, 1).tobytes()
    ds.compress(uid.JPEGLSLossless)
    save(tmp_path / "a", ds)
    theirs = pixel_array(tmp_path / "a", decoding_plugin="pyjpegls").reshape(32, 48, -1)
    assert_array_equal(load(tmp_path)[0][..., 0], theirs.T, strict=True)


def test_twelve_bit_lossy_jpeg_is_read(tmp_path):
    pixels = plane(3000, np.uint16, (16, 16))
    ds = dataset(pixels, BitsStored=12, HighBit=11)
    ds.PixelData = encaps.encapsulate([imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12)])
    ds.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    save(tmp_path / "a", ds)
    assert_allclose(load(tmp_path)[0][0, ..., 0].astype(int), pixels.T, atol=2)


def test_a_file_without_a_preamble_is_read(tmp_path):
    ds = dataset(plane())
    del ds.file_meta
    ds.save_as(tmp_path / "old", implicit_vr=True, little_endian=True)
    assert_array_equal(load(tmp_path)[0][0, ..., 0], plane().T)


def test_lookup_tables_are_applied(tmp_path):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [24, 0, 16])
    table.add_new("LUTData", "US", list(range(0, 240, 10)))
    write_slice(tmp_path / "a", plane(dtype=np.uint16), ModalityLUTSequence=[table])
    assert_array_equal(load(tmp_path)[0][0, ..., 0], plane().T * 10)

    ds = dataset(plane(dtype=np.uint8), photometric="PALETTE COLOR")
    for step, colour in enumerate(("Red", "Green", "Blue"), 1):
        ds.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [24, 0, 16])
        ds.add_new(f"{colour}PaletteColorLookupTableData", "OW", (plane() * step).tobytes())
    save(tmp_path / "a", ds)
    assert load(tmp_path)[0][:, 5, 0, 0].tolist() == [5, 10, 15]


def test_a_short_slice_is_named_from_the_headers(tmp_path):
    write_series(tmp_path, [0, 1, 2])
    (tmp_path / "s2.dcm").write_bytes((tmp_path / "s2.dcm").read_bytes()[:-2])
    assert "because s2.dcm is truncated" in header_refusal(tmp_path)


def test_tags_are_given_only_by_name(tmp_path):
    write_series(tmp_path, [0, 1])
    item = only_item(tmp_path)
    tags = read_tags(item, ["Modality", "0028,0030", "EchoTime"])
    assert tags == {"Modality": "MR", "0028,0030": "0.5\\0.75", "EchoTime": ""}
    with pytest.raises(SourceError, match="'Modalty', which is not a DICOM keyword"):
        read_tags(item, ["Modalty"])


def test_every_bad_slice_of_a_series_is_named(tmp_path):
    write_series(tmp_path, range(4))
    for name in ("s1.dcm", "s3.dcm"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-10])
    message = header_refusal(tmp_path)
    assert "s1.dcm is truncated" in message
    assert "s3.dcm" in message
