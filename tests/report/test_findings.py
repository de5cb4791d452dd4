"""Each planted fault is flagged as what it is, and sound cases are left alone."""

from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

from shardloader.cli.main import main
from shardloader.shards.manifest import Manifest
from shardloader.shards.quality import DIGEST, FLAGS, count_findings, quick_figures
from tests.builders import write_shards
from tests.conversion.preprocessing import fields_of
from tests.report.cases import kinds_by_key, planted, report, sound_case, with_value
from tests.shards.cohorts import cohort, edit_manifest, visits

HIPPOCAMPUS = Path(__file__).parents[3] / "shared" / "hippocampus60"


@pytest.fixture
def cases():
    return [sound_case(number) for number in range(16)]


@pytest.fixture
def found(tmp_path):
    return lambda samples: kinds_by_key(report(write_shards(tmp_path / "s", samples)))


def test_eight_planted_faults_are_found_and_nothing_else(cases, found):
    train, test = cases[:12], cases[12:]
    expected = planted(train, test)
    assert found({"train": train, "test": test}) == expected


def test_compressed_shards_give_the_same_report(cases, tmp_path):
    planted(cases[:8], cases[8:10])
    plain = write_shards(tmp_path / "plain", cases[:10])
    assert report(write_shards(tmp_path / "packed", cases[:10], codec="zstd")) == report(plain)


def test_conversion_counts_the_gravest_from_its_quick_figures(cases):
    planted(cases[:12], cases[12:])
    cases[14]["image"] = cases[15]["image"]
    figures = [quick_figures(case, fields_of(case, "volume")) for case in cases]
    columns = {name: [one.get(name) for one in figures] for name in (DIGEST, FLAGS)}
    table = pa.table(columns | {"split": ["train"] * 12 + ["test"] * 4})
    assert count_findings(table) == {
        "constant image": 1,
        "NaN or infinity": 1,
        "empty mask": 1,
        "duplicate across splits": 2,
        "duplicate": 2,
    }
    assert count_findings(table.slice(8, 4)) == {}


def test_a_rescaled_copy_and_a_flipped_mask_are_found(cases, found):
    cases[1] = cases[0] | {"key": "copy", "image": (cases[0]["image"] * 1.2 + 3).round()}
    cases[2]["mask"] = cases[2]["mask"][:, ::-1]
    assert found(cases) == {
        "case0": ["duplicate"],
        "copy": ["duplicate"],
        "case2": ["displaced mask"],
    }


def test_a_second_scanner_is_no_outlier(cases, found):
    for case in cases[:4]:
        case.update(image=case["image"] * 20, affine=np.diag([1, 1, 5.0, 1]))
    assert found(cases) == {}


def test_masks_that_follow_no_edges_are_not_called_displaced(cases, found):
    for number, case in enumerate(cases):
        case["image"] = np.random.default_rng(number).random(case["image"].shape, np.float32)
    assert found(cases) == {}


def test_a_blank_channel_is_a_fault_unless_it_is_known_to_be_missing(cases, found):
    for case, present in zip(cases[:2], (True, False), strict=True):
        case["image"] = np.concatenate([case["image"], np.zeros_like(case["image"])])
        case["modality_present"] = np.array([True, present])
    assert found(cases[:2]) == {"case0": ["constant image"]}


def test_masks_are_checked_although_another_split_has_none(cases, found):
    cases[0]["mask"][:] = 0
    del cases[2]["mask"]
    assert found({"train": cases[:2], "test": cases[2:3]}) == {"case0": ["empty mask"]}


def test_declared_mask_classes_decide_what_is_stray(cases, tmp_path):
    with_value(cases[0]["mask"], 2)
    with_value(cases[1]["mask"], 3)
    folder = write_shards(tmp_path / "s", cases[:6])
    edit_manifest(folder, lambda m: m["fields"]["mask"].update(classes={"1": "ball", "2": "rare"}))
    assert kinds_by_key(report(folder)) == {"case1": ["stray mask values"]}


def test_a_subject_in_two_splits_is_found(tmp_path):
    subjects = ["twice", *map(str, range(10)), "twice"]
    rows = report(cohort(tmp_path / "s", visits() | {"subject": subjects}))
    leaking = [row["subject"] for row in rows if "subject across splits" in row["problems"]]
    assert leaking == ["twice"] * 2


def test_a_damaged_sample_is_listed_and_the_others_are_examined(tmp_path):
    folder = write_shards(tmp_path / "s", [{"image": np.eye(size)} for size in (3, 4)])
    (shard,) = Manifest.load(folder).shards
    with (folder / shard.file).open("r+b") as file:
        file.seek(shard.extents["image"]["shape"][0])
        file.write((99).to_bytes(8, "little"))
    assert kinds_by_key(report(folder)) == {"0": ["unreadable"]}


@pytest.mark.parametrize(
    "sample",
    [
        {"x": np.arange(3), "label": 0.5},
        {"image": np.arange(48, dtype=np.uint8).reshape(3, 4, 4), "mask": np.eye(4, dtype=bool)},
        {"image": np.arange(48, dtype=np.uint8).reshape(4, 4, 3)},
        {"image": np.arange(60).reshape(5, 4, 3) * 1j, "affine": np.zeros((4, 4))},
        {"image": np.full((2, 2, 3, 3, 3), np.inf), "affine": np.full((4, 4), np.nan)},
        {"image": np.eye(9)[None, :, :, None] * 1e308, "mask": np.ones((2, 9, 9, 1))},
        {"image": np.empty((0, 3)), "mask": np.full((3, 3), np.nan)},
    ],
    ids=["no image", "picture", "channels last", "complex", "infinite", "huge", "empty"],
)
def test_any_kind_of_sample_gets_its_row(tmp_path, sample):
    assert len(report(write_shards(tmp_path / "s", [sample] * 5))) == 5


@pytest.mark.parametrize("output", ["nowhere/page.html", "s/manifest.json", "page.csv"])
def test_an_unusable_output_is_refused(cases, tmp_path, output):
    folder = write_shards(tmp_path / "s", cases[:1])
    result = CliRunner().invoke(main, ["report", str(folder), "-o", str(tmp_path / output)])
    assert result.exit_code == 2
    assert Manifest.load(folder).samples == 1


@pytest.mark.skipif(not HIPPOCAMPUS.is_dir(), reason="needs 60 cases of the Decathlon's Task04")
def test_real_scans_give_one_flag_when_clean_and_show_every_planted_fault(tmp_path):
    cases = []
    for path in sorted((HIPPOCAMPUS / "imagesTr").iterdir()):
        image, mask = map(nibabel.load, (path, HIPPOCAMPUS / "labelsTr" / path.name))
        arrays = {"image": image.get_fdata(dtype="f4"), "mask": mask.get_fdata().astype("u1")}
        arrays = {name: array[np.newaxis].copy() for name, array in arrays.items()}
        cases.append({"key": path.name, "affine": image.affine, **arrays})
    expected = planted(cases[:50], cases[50:])
    expected["hippocampus_044.nii.gz"] = ["intensity outlier"]  # It is 300 times as bright.
    folder = write_shards(tmp_path / "s", {"train": cases[:50], "test": cases[50:]}, per_shard=50)
    assert kinds_by_key(report(folder)) == expected
