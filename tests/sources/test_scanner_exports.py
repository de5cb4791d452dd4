"""Whole DICOM trees, converted with no option."""

import numpy as np
import pytest

from shardloader import SourceError, convert
from tests.conversion.trees import by_key, without_spawning  # noqa: F401

pytest.importorskip("pydicom")
from tests.sources.formats.scanner import AXIAL, plane, write_series, write_slice

PLANES = [AXIAL, [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1]]


@pytest.fixture
def folder(tmp_path):
    def folder(name):
        (path := tmp_path / "source" / name).mkdir(parents=True, exist_ok=True)
        return path

    return folder


@pytest.fixture
def run(tmp_path):
    return lambda **options: convert(tmp_path / "source", tmp_path / "out", jobs=1, **options)


def write_planes(folder, **tags):
    for index, cosines in enumerate(PLANES):
        tags |= {"ImageOrientationPatient": cosines, "SeriesInstanceUID": "1.9"}
        write_slice(folder / f"plane{index}.dcm", plane(), **tags)


@pytest.mark.parametrize("place", ["scan", "other"])
@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"ImageType": ["DERIVED", "SECONDARY", "PROJECTION IMAGE"]},
        {"SeriesDescription": "localizer"},
        {"SeriesDescription": "3-Plane Loc"},
        {"ProtocolName": "SURVEY"},
    ],
)
def test_a_localizer_is_left_out_by_name(folder, run, caplog, place, tags):
    write_series(folder("scan"), range(3))
    write_planes(folder(place), **tags)
    summary = run()
    assert list(by_key(summary)) == ["scan"]
    assert f"{folder(place)}: left out plane0.dcm, plane1.dcm, plane2.dcm" in caplog.text
    assert len(summary.ignored) == 3


def test_a_name_alone_or_mixed_planes_alone_make_no_localizer(folder, run):
    write_series(folder("scan"), range(3), SeriesDescription="pilot study")
    write_planes(folder("discs"), SeriesDescription="t2_tse")
    with pytest.raises(SourceError, match=r"discs .*different orientations"):
        run()
    assert list(by_key(run(on_error="skip"))) == ["scan"]


def test_localizers_are_samples_where_there_is_nothing_else(folder, run):
    write_planes(folder("scouts"), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert run().samples == 3


def test_a_series_that_is_spread_over_folders_warns(folder, run, caplog):
    write_series(folder("first"), [0, 1])
    write_series(folder("second"), [2, 3])
    run()
    assert f"{folder('first')}, {folder('second')} hold slices of one DICOM series" in caplog.text


@pytest.mark.parametrize(
    ("series", "classes"),
    [
        ("mprage/DICOM:a:1 tse/DICOM:a:1", []),
        ("before/head:a:1 before/neck:a:1 after/head:a:2 after/neck:a:2", []),
        ("Smith/head:a:1 Smith/neck:a:2 Jones/head:b:3", []),
        ("ad/x:a:1 cn/y:b:2", ["ad", "cn"]),
        ("ad/x:anon:1 ad/y:anon:2 cn/z:anon:3 cn/w:anon:4", ["ad", "cn"]),
        (
            "train/ad/p:a:1 train/ad/q:b:2 train/cn/r:c:3 train/cn/s:d:4 "
            "val/ad/t:e:5 val/ad/u:e:5 val/cn/v:f:6",
            ["ad", "cn"],
        ),
    ],
)
def test_folders_of_one_patient_or_study_are_not_classes(folder, run, caplog, series, classes):
    for index, entry in enumerate(series.split()):
        name, patient, study = entry.split(":")
        uids = {"StudyInstanceUID": f"1.{study}", "SeriesInstanceUID": f"2.{index}"}
        write_series(folder(name), range(2), PatientID=patient, **uids)
    summary = run()
    assert summary.classes == classes
    assert all(("label" in sample) == bool(classes) for sample in by_key(summary).values())
    assert ("--layout classes" in caplog.text) != bool(classes)


def _slices_with(folder, **ids_by_slice):
    folder.mkdir(parents=True)
    for z in range(4):
        ids = {keyword: text.format(z) for keyword, text in ids_by_slice.items()}
        write_slice(folder / f"{z}.dcm", plane(z), 2 * z, **ids)


@pytest.mark.parametrize("also", [{}, {"SeriesNumber": "{}"}])
def test_slices_with_a_study_each_are_one_volume(tmp_path, caplog, also):
    _slices_with(tmp_path / "in/ct", StudyInstanceUID="1.5.{}", **also)
    summary = convert(tmp_path / "in", tmp_path / "out", jobs=1)
    assert (summary.samples, summary.fields["image"].shape) == (1, (1, 6, 4, 4))
    assert "another StudyInstanceUID at each position" in caplog.text


@pytest.mark.parametrize(
    "ids", [{"PatientID": "p{}"}, {"StudyInstanceUID": "1.5.{}", "SeriesInstanceUID": "1.6.{}"}]
)
def test_slices_that_share_no_id_stay_apart_with_a_warning(tmp_path, caplog, ids):
    _slices_with(tmp_path / "in/ct", **ids)
    assert convert(tmp_path / "in", tmp_path / "out", jobs=1).samples == 4
    assert "4 slices that line up like one volume" in caplog.text


def test_the_tiles_of_a_slide_are_not_taken_for_slices(tmp_path):
    (tmp_path / "in").mkdir()
    sizes = {"TotalPixelMatrixRows": 8, "TotalPixelMatrixColumns": 18}
    write_slice(tmp_path / "in/a.dcm", np.zeros((6, 4, 6), "u1"), Modality="SM", **sizes)
    with pytest.raises(SourceError, match=r"a.dcm is a slide of 8 x 18 pixels in 6 tiles"):
        convert(tmp_path / "in", tmp_path / "out", jobs=1)
