"""--segments with SEG and RTSTRUCT."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom import dcmread, dcmwrite, uid

from shardloader import ShardLoaderError, SourceError, convert
from shardloader.sources.formats.dicom.rtstruct import fill
from tests.conversion.trees import by_key, contents
from tests.sources.formats import scanner
from tests.structures import drawing
from tests.structures.drawing import (
    BOTH,
    LIVER,
    OBLIQUE,
    TILTED,
    TUMOUR,
    UPRIGHT,
    box,
    flags_in,
    masks,
    outlines,
    rtstruct,
    scan,
    seg,
    typed,
)

REAL = Path(__file__).parents[3] / "shared" / "segmentations"
ORGANS, SEGMENTS = {"Liver": LIVER, "GTV-1": TUMOUR}, {"liver": 1, "gtv*": 2}


@pytest.fixture
def run(tmp_path):
    return lambda **options: convert(tmp_path / "in", tmp_path / "out", jobs=1, **options)


def patient(root, number, write=rtstruct, structures=ORGANS, affine=UPRIGHT, **options):
    """As a download from an archive has it: a folder for the scan, and one for its structures."""
    study, series = root / f"in/LUNG-{number:03}/study", f"1.2.{number}.1"
    scan(study / "1.000000-NA-123", series, affine, patient=f"LUNG-{number:03}")
    if write:
        write(study / "3.000000-NA-456/1-1.dcm", series, structures, affine, **options)
    return study


def only_mask(summary):
    (mask,) = masks(summary).values()
    return mask


@pytest.mark.parametrize("affine", [UPRIGHT, OBLIQUE, TILTED], ids=["upright", "oblique", "tilted"])
@pytest.mark.parametrize(
    ("write", "kind"), [(rtstruct, "CLOSED_PLANAR"), (seg, "BINARY"), (seg, "LABELMAP")]
)
def test_structures_land_on_the_voxels_they_were_drawn_on(
    tmp_path, run, caplog, write, kind, affine
):
    patient(tmp_path, 1, write, affine=affine, kind=kind)
    summary = run(segments=SEGMENTS)
    assert np.array_equal(only_mask(summary), BOTH)
    assert summary.fields["mask"].classes == {1: "liver", 2: "gtv"}
    assert summary.structures.keys() == ORGANS.keys()
    assert not [text for text in caplog.messages if "tilt" not in text]


def test_a_seg_that_highdicom_wrote_gives_its_own_voxels(tmp_path, run):
    highdicom = pytest.importorskip("highdicom")
    study = patient(tmp_path, 1, write=None, affine=OBLIQUE)
    slices = [drawing.scanner_file(path) for path in sorted(study.glob("*/*.dcm"))]
    code = highdicom.sr.CodedConcept("10200004", "SCT", "Liver")
    highdicom.seg.Segmentation(
        slices,
        np.stack([LIVER, TUMOUR], axis=-1).transpose(2, 1, 0, 3),
        "BINARY",
        [
            highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL")
            for n, name in enumerate(ORGANS, 1)
        ],
        *("1.5", 9, "1.6", 1, "none", "none", "1", "1"),
    ).save_as(study / "seg.dcm")
    assert np.array_equal(only_mask(run(segments=SEGMENTS)), BOTH)


def test_frames_of_bits_may_begin_anywhere_in_a_byte(tmp_path, run):
    shape = (5, 3, 9)  # 15 bits a frame.
    noise = np.random.default_rng(0).random(shape) < 0.5
    scan(tmp_path / "in/scan", "1.2.1.1", voxels=np.ones(shape, np.int16))
    seg(tmp_path / "in/seg.dcm", "1.2.1.1", {"liver": noise})
    assert np.array_equal(only_mask(run(segments="liver=1")), noise)


@pytest.mark.parametrize(
    "syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless], ids=lambda s: s.keyword
)
def test_a_compressed_label_map_gives_its_numbers_and_not_its_colours(tmp_path, run, syntax):
    shape = (40, 36, 4)  # JPEG 2000's encoder needs 32 pixels a side.
    noise = np.random.default_rng(0).integers(0, 3, shape)
    scan(tmp_path / "in/scan", "1.2.1.1", voxels=np.ones(shape, np.int16))
    path = tmp_path / "in/seg.dcm"
    seg(path, "1.2.1.1", {"liver": noise == 1, "gtv": noise == 2}, kind="LABELMAP")
    file = dcmread(path)
    scanner.compress(file, syntax)
    file.PhotometricInterpretation = "PALETTE COLOR"
    scanner.save(path, file)
    assert np.array_equal(only_mask(run(segments=SEGMENTS)), noise)


def test_a_big_endian_seg_is_refused(tmp_path, run):
    path = patient(tmp_path, 1, seg) / "3.000000-NA-456/1-1.dcm"
    file = dcmread(path)
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dcmwrite(path, file, implicit_vr=False, little_endian=False, force_encoding=True)
    with pytest.raises(SourceError, match="big-endian segmentation"):
        run(segments=SEGMENTS)


def test_a_seg_is_placed_by_its_geometry_and_not_by_its_rows_and_frames(tmp_path, run):
    # Its first axis runs down the scan's columns, backwards, and it covers only a part of the scan.
    turned = np.array([[0, 1, 0, 1], [-1, 0, 0, 8], [0, 0, -1, 5], [0, 0, 0, 1.0]])
    own = {name: one[1:, 8::-1, ::-1].transpose(1, 0, 2) for name, one in ORGANS.items()}
    seg(patient(tmp_path, 1, None) / "seg.dcm", "1.2.1.1", own, UPRIGHT @ turned)
    assert np.array_equal(only_mask(run(segments=SEGMENTS)), BOTH)


@pytest.mark.parametrize("measures", [{}, {"SliceThickness": 2.5}, {"SpacingBetweenSlices": 2.5}])
def test_frames_that_a_seg_leaves_out_stay_empty(tmp_path, run, caplog, measures):
    striped = box((2, 6), (2, 6), (0, 6, 2))
    patient(tmp_path, 1, seg, {"liver": striped}, **measures)
    assert np.array_equal(only_mask(run(segments="liver=1")), striped)
    assert "'liver' is never drawn on two slices in a row" in caplog.text


def test_a_thickness_beyond_the_gaps_between_frames_does_not_spread_them(tmp_path, run):
    patient(tmp_path, 1, seg, SliceThickness=7.5)
    assert np.array_equal(only_mask(run(segments=SEGMENTS)), BOTH)


@pytest.mark.parametrize(("tag", "slices"), [("SliceThickness", 2), ("SpacingBetweenSlices", 4)])
def test_lone_frames_spread_by_their_spacing_but_not_by_a_thickness(tmp_path, run, tag, slices):
    patient(tmp_path, 1, seg, {"liver": box((2, 6), (2, 6), (1, 5, 3))}, **{tag: 5})
    assert only_mask(run(segments="liver=1")).sum() == 16 * slices


def test_open_contours_among_closed_ones_are_reported(tmp_path, run, caplog):
    path = patient(tmp_path, 1) / "3.000000-NA-456/1-1.dcm"
    file = dcmread(path)
    file.ROIContourSequence[1].ContourSequence[0].ContourGeometricType = "OPEN_PLANAR"
    file.save_as(path)
    run(segments=SEGMENTS)
    (warning,) = [text for text in caplog.messages if "open contours" in text]
    assert warning == f"{path} has open contours of 'Liver', which fill nothing. Close them."


def test_a_fractional_seg_counts_from_one_half(tmp_path, run):
    patient(tmp_path, 1, seg, {"liver": np.where(TUMOUR, 100, LIVER * 99)}, kind="FRACTIONAL")
    assert np.array_equal(only_mask(run(segments="liver=1")), TUMOUR)


@pytest.mark.parametrize("affine", [UPRIGHT, OBLIQUE])
def test_an_inner_contour_is_a_hole_and_one_in_that_an_island(tmp_path, run, affine):
    hole, island = box((3, 9), (2, 7), (2, 4)), box((5, 6), (4, 5), (2, 3))
    twice = outlines(LIVER)[:1]
    polygons = outlines(LIVER) + outlines(hole) + outlines(island) + twice
    patient(tmp_path, 1, rtstruct, {"liver": polygons}, affine)
    assert np.array_equal(only_mask(run(segments="liver=1")), LIVER & ~hole | island)


def test_contours_between_the_slices_do_not_cancel_those_on_them(tmp_path, run):
    between = [[(x, y, z + 0.4) for x, y, z in polygon] for polygon in outlines(TUMOUR)]
    patient(tmp_path, 1, rtstruct, {"liver": outlines(LIVER) + between})
    assert np.array_equal(only_mask(run(segments="liver=1")), LIVER)


@given(st.integers(0, 10_000), st.integers(3, 12))
def test_a_polygon_is_filled_as_matplotlib_fills_it(seed, corners):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, corners))
    polygon = 8 + rng.uniform(1, 14, (corners, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    centres = np.indices((17, 15)).reshape(2, -1).T
    wanted = Polygon(polygon).contains_points(centres).reshape(17, 15)
    assert np.array_equal(fill([polygon], (17, 15)), wanted)


def test_contours_across_the_slices_are_refused(tmp_path, run):
    patient(tmp_path, 1, rtstruct, {"liver": [[(1, 1, 0), (8, 1, 4), (8, 8, 4), (1, 8, 0)]]})
    with pytest.raises(SourceError, match=r"1-1.dcm has contours of 'liver' that do not lie in"):
        run(segments="liver=1")


@pytest.mark.parametrize(
    ("segments", "wanted"),
    [
        ("liver=1,GTV*=2", BOTH),
        ("GTV*=2, liver=1", np.where(LIVER, 1, 2 * TUMOUR)),
        ("*=300,gtv-1=0", 300 * (LIVER & ~TUMOUR)),
    ],
)
def test_the_later_name_wins(tmp_path, run, segments, wanted):
    patient(tmp_path, 1)
    assert np.array_equal(only_mask(run(segments=segments)), wanted)


def test_numbers_follow_names_in_every_case_and_format(tmp_path, run):
    patient(tmp_path, 1)
    patient(tmp_path, 2, seg, {"gtv-7": TUMOUR, "Herz": ~LIVER, " LIVER ": LIVER})
    summary = run(segments=SEGMENTS)
    assert [np.array_equal(mask, BOTH) for mask in masks(summary).values()] == [True, True]
    assert summary.structures == {"GTV-1": 1, "Liver": 2, "gtv-7": 1, "Herz": 1}


def test_names_keep_their_letters_and_signs(tmp_path):
    patient(tmp_path, 1, rtstruct, {"Rückenmark [cm3]?": LIVER, "Neoplasm, Primary": TUMOUR})
    segments = "RÜCKENMARK [cm3]?=1,Neoplasm, Primary=2"
    result = typed(tmp_path / "in", tmp_path / "out", "--segments", segments)
    assert "1 RÜCKENMARK [cm3]?, 2 Neoplasm, Primary" in result.output
    assert np.array_equal(only_mask(tmp_path / "out"), BOTH)


def test_structures_go_to_their_series_and_not_to_their_neighbour(tmp_path, run):
    first, second = patient(tmp_path, 1, None), patient(tmp_path, 2, None)
    rtstruct(first / "1.000000-NA-123/rs.dcm", "1.2.2.1", {"liver": LIVER})
    seg(second / "seg.dcm", "1.2.1.1", {"liver": TUMOUR})
    found = masks(run(segments="liver=1"))
    assert np.array_equal(found["LUNG-001/study/1.000000-NA-123"], TUMOUR)
    assert np.array_equal(found["LUNG-002/study/1.000000-NA-123"], LIVER)


def test_without_the_flag_the_structures_are_listed_with_a_flag_that_works(tmp_path, caplog):
    patient(tmp_path, 1, seg)
    patient(tmp_path, 2, seg, {"Liver": LIVER})
    result = typed(tmp_path / "in", tmp_path / "plain")
    assert result.exit_code == 0 and masks(tmp_path / "plain") == {}
    assert "Liver (2), GTV-1 (1)" in result.stdout and "No mask is made from" in result.stderr
    assert (
        typed(tmp_path / "in", tmp_path / "out", *flags_in(result.stdout, "--segments")).exit_code
        == 0
    )
    assert np.array_equal(next(iter(masks(tmp_path / "out").values())), BOTH)


def test_a_structure_that_a_case_lacks_is_reported(tmp_path, run, caplog):
    patient(tmp_path, 1)
    patient(tmp_path, 2, rtstruct, {"Liver": LIVER, "GTV-1": []})
    patient(tmp_path, 3, rtstruct, {"Leber": LIVER})
    patient(tmp_path, 4, None)
    summary = run(segments=SEGMENTS)
    assert summary.splits == {"train": 2, "unlabelled": 2}
    assert (
        "called 'gtv*' in 1 of 2 cases, so it is missing from their masks: LUNG-002" in caplog.text
    )
    assert [text for text in caplog.messages if "No mask for" in text and "LUNG-003" in text]


def test_a_name_that_matches_nothing_is_an_error_that_lists_the_others(tmp_path, run):
    patient(tmp_path, 1)
    with pytest.raises(SourceError, match=r"is called 'livre'. There are .*'Liver' \(1\)"):
        run(segments="livre=1,GTV*=2")


def test_a_structure_that_leaves_no_voxel_is_reported(tmp_path, run, caplog):
    speck = [[(3.2, 3.2, 1), (3.4, 3.2, 1), (3.4, 3.4, 1)]]
    tall = box((2, 4), (2, 4), (3, 9), shape=(12, 10, 9))
    patient(tmp_path, 1, rtstruct, {"speck": speck, "under": TUMOUR, "over": TUMOUR, "tall": tall})
    run(segments="speck=1,under=2,over=3,tall=4")
    assert "LUNG-001/study/1.000000-NA-123: its mask has nothing of 'speck', 'under'" in caplog.text
    assert "part of 'tall' lies outside the image" in caplog.text


def test_structures_wholly_outside_their_scan_are_refused(tmp_path, run):
    far = UPRIGHT.copy()
    far[2, 3] += 500
    seg(patient(tmp_path, 1, None) / "seg.dcm", "1.2.1.1", ORGANS, far)
    with pytest.raises(SourceError, match=r"GTV-1, Liver lie outside their image \(.*seg.dcm"):
        run(segments=SEGMENTS)


def test_several_sets_for_one_series_are_merged(tmp_path, run):
    seg(patient(tmp_path, 1, rtstruct, {"liver": LIVER}) / "seg.dcm", "1.2.1.1", {"gtv": TUMOUR})
    assert np.array_equal(only_mask(run(segments=SEGMENTS)), BOTH)


@pytest.mark.parametrize("names", [("anna.dcm", "ben.dcm"), ("3-RT-{}/1.dcm", "4-Seg-{}/1.dcm")])
def test_two_opinions_of_a_structure_are_refused_with_a_flag_that_chooses(tmp_path, names):
    for number in 1, 2:
        study, series = patient(tmp_path, number, None), f"1.2.{number}.1"
        rtstruct(study / names[0].format(number), series, {"liver": LIVER})
        seg(study / names[1].format(number), series, {"Liver": TUMOUR})
    arguments = tmp_path / "in", tmp_path / "out", "--segments", "liver=1"
    refused = typed(*arguments)
    assert refused.exit_code == 1 and "both hold 'Liver' of case LUNG-001" in refused.stderr
    assert typed(*arguments, *flags_in(refused.stderr, "--field")[:2]).exit_code == 0
    assert [np.array_equal(m, LIVER) for m in masks(tmp_path / "out").values()] == [True, True]


def test_a_set_whose_series_is_missing_is_paired_only_when_asked(tmp_path, run, caplog):
    for name in "ab":
        drawing.nifti(tmp_path / f"in/{name}/ct.nii.gz")
        rtstruct(tmp_path / f"in/{name}/rs.dcm", "1.2.9.9", ORGANS)
    with pytest.raises(SourceError, match=r"rs.dcm are left out.*--field mask=PATTERN"):
        run(segments=SEGMENTS)
    found = masks(run(segments=SEGMENTS, fields={"mask": "{id}/rs.dcm"}))
    assert [np.array_equal(mask, BOTH) for mask in found.values()] == [True, True]


@pytest.mark.parametrize("write", [rtstruct, seg])
def test_a_damaged_set_matters_only_where_it_is_needed(tmp_path, run, write):
    patient(tmp_path, 1)
    path = patient(tmp_path, 2, write) / "3.000000-NA-456/1-1.dcm"
    path.write_bytes(path.read_bytes()[:-40])
    assert convert(tmp_path / "in", tmp_path / "plain", jobs=1).samples == 2
    with pytest.raises(SourceError, match=r"LUNG-002/study/3.000000-NA-456/1-1.dcm"):
        run(segments=SEGMENTS)


def test_tags_are_the_scans(tmp_path, run):
    patient(tmp_path, 1)
    (sample,) = by_key(run(segments=SEGMENTS, dicom_tags="Modality")).values()
    assert sample["Modality"] == "CT"


@pytest.mark.parametrize("write", [rtstruct, seg])
def test_a_cohort_that_arrives_in_pieces_is_like_one_that_came_at_once(tmp_path, run, write):
    for number in 1, 2:
        patient(tmp_path / "whole", number, write)
    wanted = by_key(convert(tmp_path / "whole/in", tmp_path / "all", segments=SEGMENTS, jobs=1))
    patient(tmp_path, 1, write)
    run(segments=SEGMENTS)
    assert run(segments={"LIVER": 1, "GTV*": 2}, update=True).changes.redone == []
    shutil.rmtree(tmp_path / "in")
    patient(tmp_path, 2, write)
    summary = run(update=True)
    assert len(summary.changes.added) == len(summary.changes.gone) == 1
    np.testing.assert_equal(by_key(summary), wanted)


def test_an_update_takes_corrected_contours_and_keeps_deleted_ones(tmp_path, run):
    study = patient(tmp_path, 1)
    run(segments=SEGMENTS)
    assert run(segments=SEGMENTS).status == "unchanged"
    with pytest.raises(ShardLoaderError, match="segments was"):
        run(segments={"gtv*": 2, "liver": 1}, update=True)
    path = study / "3.000000-NA-456/1-1.dcm"
    rtstruct(path, "1.2.1.1", {"Liver": TUMOUR, "GTV": box((0, 1), (0, 1), (0, 1))})
    assert only_mask(run(update=True)).sum() == TUMOUR.sum() + 2
    before = contents(tmp_path / "out")
    path.unlink()
    run(update=True)
    assert contents(tmp_path / "out") == before
    rtstruct(study / "exported-again.dcm", "1.2.1.1", {"Liver": LIVER})
    with pytest.raises(SourceError, match="both hold 'Liver'"):  # It would lose the GTV.
        run(update=True)
    rtstruct(study / "exported-again.dcm", "1.2.1.1", {"Liver": LIVER, "GTV": TUMOUR})
    assert np.array_equal(only_mask(run(update=True)), BOTH)


@pytest.mark.parametrize(
    "segments",
    ["liver", "liver=a", "liver=1,spleen", "=1", "a=1,A=2", {"a": -1}, {"a": 1.5}, ["a"]],
)
def test_segments_that_cannot_be_read_are_refused_at_once(tmp_path, run, segments):
    (tmp_path / "in").mkdir()
    with pytest.raises(ValueError, match="segments"):
        run(segments=segments)


@pytest.mark.skipif(not REAL.exists(), reason="needs the collection of real files")
@pytest.mark.parametrize(
    ("images", "annotation"),
    [
        ("24x38x3/image", "24x38x3/seg/label.seg"),
        ("24x38x3/image", "sparse-labelmap-ppv5.dcm"),
        ("ct-3slice", "liver.dcm"),
        ("ct-3slice", "partial_overlaps.dcm"),
    ],
)
def test_real_segs_give_the_voxels_of_highdicoms_volume(tmp_path, run, images, annotation):
    highdicom = pytest.importorskip("highdicom")
    shutil.copytree(REAL / "dcmqi" / images, tmp_path / "in/scan")
    theirs = highdicom.seg.segread(
        shutil.copy(REAL / "dcmqi" / annotation, tmp_path / "in/seg.dcm")
    )
    for number in theirs.segment_numbers:
        name = theirs.get_segment_description(number).segment_label
        if name == "Background":
            continue
        volume = theirs.get_volume(segment_numbers=[number])
        (sample,) = by_key(run(segments={name: 1}, overwrite=True)).values()
        to_ours = np.linalg.inv(drawing.TO_RAS @ sample["affine"]) @ volume.affine
        wanted = drawing.world(to_ours, np.argwhere(volume.array[..., 0])).round()
        assert np.array_equal(np.argwhere(sample["mask"][0]), np.unique(wanted, axis=0))
