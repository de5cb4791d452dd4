import math
import shutil
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from shardloader import FormatError, ShardLoaderError, SourceError, convert, remove
from shardloader.cli import convert as convert_command
from shardloader.cli.main import main
from shardloader.shards.folder import ShardFolder
from tests.conversion.cohorts import Study, state
from tests.conversion.trees import (
    by_key,
    column,
    contents,
    corrupt,
    identities,
    save,
    shard_file,
    tree,
    voxels,
    without_spawning,  # noqa: F401
)


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path, {"split": "train=0.75,test=0.25", "folds": 2, "shard_size": 800})
    study.add(range(12)).convert()
    return study


def places(folder):
    splits, folds = column(folder, "split"), column(folder, "fold")
    return {key: (splits[key], folds[key]) for key in splits}


def assert_true_to(study):
    made = ShardFolder(study.out).manifest
    for key, sample in by_key(study.out).items():
        assert_array_equal(sample["image"], np.load(study.path(key)))
        assert made.classes[sample["label"]] == study.rows[key[:7]]["dx"]


def test_a_corrected_table_touches_no_shard_and_shifts_no_class(study):
    before = identities(study.out), places(study.out)
    study.rows["sub-003"]["dx"] = "AD"
    planned = study.convert(update=True, dry_run=True, columns="age")
    assert column(study.out, "label")["sub-003_v1"] == "MCI"
    made = study.convert(update=True, columns="age")
    assert planned.changes == made.changes
    assert made.changes.edited == {"label": [("sub-003_v1", "MCI", "AD")]}
    assert (made.status, made.changes.new_columns) == ("updated", ["age"])
    assert made.classes == ["CN", "MCI", "AD"]
    assert (identities(study.out), places(study.out)) == before
    assert list(by_key(made)["sub-003_v1"]) == ["key", "image", "label", "age"]
    assert not any(
        {"label", "age"} & s.extents.keys() for s in ShardFolder(made.path).manifest.shards
    )
    assert_true_to(study)
    for update in (True, False):
        assert study.convert(update=update, columns="age").status == "unchanged"


@pytest.mark.parametrize("how", ["update", "overwrite"])
def test_subjects_stay_where_they_are_as_the_cohort_changes(study, how):
    before = places(study.out)
    study.add(range(12, 20)).add(range(12), visit=2)
    for number in range(6):
        study.path(f"sub-{number:03}_v1").unlink()
    study.rows["sub-007"]["dx"] = "CN"
    study.convert(**{how: True}, prune=how == "update")
    after = places(study.out)
    assert all(place == before.get(f"{key[:7]}_v1", place) for key, place in after.items())
    assert len(after) == 26
    assert sum(split == "test" for split, _ in after.values()) in (6, 7)
    assert_true_to(study)


def test_only_the_shard_of_a_changed_case_is_written_again(study):
    before = identities(study.out)
    save(study.path("sub-004_v1"), voxels("rescanned"))
    assert study.convert(update=True).changes.redone == ["sub-004_v1"]
    assert len(before.items() - identities(study.out).items()) == 1
    assert not any(voxels("sub-004_v1").tobytes() in data for data in contents(study.out).values())
    assert_true_to(study)


@pytest.mark.parametrize("options", [{}, {"to": "hdf5", "compress": True}])
def test_a_new_case_of_a_wider_type_and_other_shape_widens_the_stored_ones(tmp_path, options):
    study = Study(tmp_path, options).add(range(3))
    study.convert()
    save(study.add([3]).path("sub-003_v1"), voxels("large", (12, 12, 12)) / np.float32(8))
    assert str(study.convert(update=True).fields["image"]) == "float32 (<=12, <=12, <=12)"
    assert_true_to(study)
    assert state(study.out) == state(study.convert(output=tmp_path / "fresh"))


def test_a_case_whose_source_is_gone_is_kept_and_listed_unless_pruned(study):
    study.path("sub-002_v1").unlink()
    kept = study.convert(update=True)
    assert (kept.status, kept.changes.gone, kept.samples) == ("unchanged", ["sub-002_v1"], 12)
    study.rows["sub-002"]["dx"] = "MCI"
    study.convert(update=True, columns="site")
    assert_array_equal(by_key(study.out)["sub-002_v1"]["image"], voxels("sub-002_v1"))
    assert [column(study.out, name)["sub-002_v1"] for name in ("label", "site")] == ["MCI", "c"]
    del study.rows["sub-002"]
    study.convert(update=True, columns="age")
    assert math.isnan(by_key(study.out)["sub-002_v1"]["age"])
    assert list(by_key(study.out)["sub-002_v1"]) == ["key", "image", "label", "age"]
    assert column(study.out, "label")["sub-002_v1"] == "MCI"
    with pytest.raises(
        ShardLoaderError, match=r"files of sub-002_v1\. Or pass --prune, which erases"
    ):
        study.convert(update=True, label_column="site")
    pruned = study.convert(update=True, prune=True)
    assert (pruned.changes.removed, pruned.samples) == (["sub-002_v1"], 11)
    assert_true_to(study)


@pytest.mark.parametrize("damage", ["header", "voxels"])
def test_a_case_that_has_gone_bad_keeps_its_stored_version(tmp_path, damage):
    root = tree(tmp_path / "scans", "a_image a_mask b_image b_mask", (30, 30, 30))
    before = state(convert(root, out := tmp_path / "out"))
    bad = root / "b_mask.nii.gz"
    corrupt(bad) if damage == "voxels" else bad.write_bytes(b"")
    with pytest.raises(SourceError, match="b_mask"):
        convert(root, out, update=True, prune=True)
    assert len(convert(root, out, update=True, prune=True, on_error="skip").skipped) == 1
    assert state(out) == before
    assert convert(root, out, on_error="skip").status == "unchanged"


def test_a_scan_that_moves_to_another_class_folder_is_still_the_same_scan(tmp_path):
    root = tree(tmp_path / "scans", [f"{c}/{c}{n}.npy" for c in ("ad", "cn") for n in "wxyz"])
    options = {"output": tmp_path / "out", "split": "train=0.5,test=0.5"}
    before = column(convert(root, **options), "split")
    (root / "ad/adw.npy").rename(root / "cn/adw.npy")
    made = convert(root, **options, update=True)
    assert (made.samples, made.changes.added, made.changes.gone) == (8, [], [])
    assert column(made, "split")["cn/adw"] == before["ad/adw"]
    assert column(made, "label")["cn/adw"] == "cn"


def test_splits_and_folds_can_be_added_but_not_changed_by_an_update(tmp_path, caplog):
    study = Study(tmp_path).add(range(12))
    shards = identities(study.convert())
    study.options["split"] = "train=0.5,test=0.5"
    splits = column(study.convert(update=True), "split")
    assert set(column(study.convert(update=True, folds=3), "fold").values()) == {0, 1, 2, None}
    assert (column(study.out, "split"), identities(study.out)) == (splits, shards)
    for change in (
        {"seed": 1},
        {"split": "train=0.6,test=0.4"},
        {"dtype": "float32"},
    ):
        with pytest.raises(ShardLoaderError, match=f"other settings .*{next(iter(change))} was"):
            study.convert(update=True, **{"folds": 3, **change})
    assert not caplog.messages
    study.convert(overwrite=True, seed=1)
    assert "in another split than before" in caplog.text


def test_subjects_found_to_be_one_are_reported_and_moved_only_by_overwrite(study, caplog):
    before = places(study.out)
    for row in study.rows.values():
        row["person"] = row["age"]
    for split in ("train", "test"):
        study.rows[next(key[:7] for key in before if before[key][0] == split)]["person"] = 7
    assert places(study.convert(update=True, subject_column="person")) == before
    assert "lies in several parts of --split (test, train). Stored samples stay" in caplog.text
    after = places(study.convert(overwrite=True, subject_column="person"))
    twins = [key for key, subject in column(study.out, "subject").items() if subject == "7"]
    assert after[twins[0]] == after[twins[1]]


def test_under_a_transform_a_corrected_label_redoes_its_sample(tmp_path):
    study = Study(tmp_path, {"transform": lambda s: {**s, "label": np.uint8(s["label"] + 10)}})
    study.add(range(4)).convert()
    study.rows["sub-000"]["dx"] = "MCI"
    assert study.convert(update=True).changes.redone == ["sub-000_v1"]
    labels = [sample["label"] for sample in by_key(study.out).values()]
    assert_array_equal(labels, np.uint8([11, 11, 10, 11]), strict=True)


def test_an_update_writes_a_lost_shard_again_and_copies_no_damage(study):
    before = state(study.out)
    shard_file(study.out).unlink()
    assert state(study.convert(update=True)) == before
    corrupt(shard_file(study.out, 1))
    with pytest.raises(FormatError, match="is damaged: its checksum"):
        convert(study.out, study.home / "copy", "hdf5")


def test_dataset_wide_figures_come_from_training_and_stay_under_an_update(tmp_path):
    root, out = tmp_path / "scans", tmp_path / "out"
    for name, mm in {"train/a": 2, "test/b": 5, "test/c": 5}.items():
        save(root / f"{name}.nii", voxels(name), np.diag([mm, mm, mm, 1]))
    assert convert(root, out, spacing="median").source["figures"] == {"spacing": [2, 2, 2]}
    for name in "de":
        save(root / f"train/{name}.nii", voxels(name), np.diag([3, 3, 3, 1]))
    made = convert(root, out, spacing="median", update=True)
    assert (made.source["figures"], made.changes.redone) == ({"spacing": [2, 2, 2]}, [])
    assert {round(sample["affine"][0, 0]) for sample in by_key(out).values()} == {2}


def test_a_python_source_is_added_to_a_folder_by_key(tmp_path):
    def samples(numbers, value):
        return [{"key": f"k{n}", "x": np.full(3, value), "label": np.int8(n % 2)} for n in numbers]

    out, shares = tmp_path / "out", "train=0.5,test=0.5"
    before = column(convert(samples(range(4), 1), out, split=shares), "split")
    made = convert(iter(samples(range(3, 6), 2)), out, split=shares, update=True)
    assert (made.changes.added, made.changes.redone) == (["k4", "k5"], ["k3"])
    assert before.items() < column(out, "split").items()
    assert [sample["x"][0] for _, sample in sorted(by_key(out).items())] == [1, 1, 1, 2, 2, 2]
    assert (made.splits, made.fields["label"].dtype) == ({"train": 3, "test": 3}, "int8")
    with pytest.raises(SourceError, match="has the fields"):
        convert([{"key": "odd", "y": 1}], out, split=shares, update=True)
    with pytest.raises(SourceError, match="needs a field 'key'"):
        convert([{"x": 1}], out, split=shares, update=True)


def assert_no_trace(folder, *secrets):
    for name, data in contents(folder).items():
        assert not any(secret in data or secret in name.encode() for secret in secrets), name


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_a_removed_subject_leaves_no_trace_and_never_returns(tmp_path, to):
    study = Study(tmp_path, {"to": to, "split": "train=0.5,test=0.5", "on_error": "skip"})
    study.add(range(6)).add([2], visit=2).path("sub-002_v3").write_bytes(b"broken")
    before = column(study.convert(), "split")
    secrets = (b"sub-002", voxels("sub-002_v1").tobytes(), voxels("sub-002_v2").tobytes())
    keys = ["sub-002_v1", "sub-002_v2"]
    assert remove(study.out, subjects="sub-002", dry_run=True).changes.removed == keys
    assert remove(study.out, subjects="sub-002").changes.removed == keys
    assert remove(study.out, subjects="sub-002").status == "unchanged"
    assert_no_trace(study.out, *secrets)
    assert study.convert().status == "unchanged"
    study.add([2], visit=4)
    for how in ("update", "overwrite", "update"):
        made = study.convert(**{how: True})
        assert column(made, "split") == {k: v for k, v in before.items() if k not in keys}
        assert_no_trace(study.out, *secrets)
        study.rows.pop("sub-002", None)
    assert_true_to(study)


def test_a_subject_known_only_from_the_table_stays_out_under_new_file_names(tmp_path):
    root, table = tree(tmp_path / "scans", "a.npy b.npy"), tmp_path / "table.csv"
    table.write_text("id,label,who\na,x,Miller\nb,y,Jones\nc,x,Miller")
    options = {"output": tmp_path / "out", "labels": table, "subject_column": "who"}
    remove(convert(root, **options), subjects="Miller")
    made = convert(tree(root, "c.npy"), **options, update=True)
    assert (list(by_key(made)), made.changes.withdrawn) == (["b"], 2)
    assert_no_trace(made.path, b"Miller")


def test_removing_one_sample_spares_its_subject(study):
    remove(study.add([1], visit=2).convert(update=True), keys="sub-001_v1")
    study.add([1], visit=3).convert(update=True)
    assert [key for key in sorted(by_key(study.out)) if "001" in key] == [
        "sub-001_v2",
        "sub-001_v3",
    ]


def test_a_subject_removed_from_a_python_source_never_returns(tmp_path):
    samples = [{"key": f"k{n}", "subject": f"person{n // 2}", "x": np.ones(2)} for n in range(6)]
    remove(convert(samples[:5], tmp_path / "out"), subjects="person2")
    assert convert(samples, tmp_path / "out", overwrite=True).samples == 4
    assert_no_trace(tmp_path / "out", b"person2")


def test_a_mistyped_name_removes_nothing(study):
    before = contents(study.out)
    with pytest.raises(SourceError, match=r"no subject 'sub-11', so nothing.*It has sub-0"):
        remove(study.out, subjects=["sub-001", "sub-11"])
    with pytest.raises(SourceError, match="would leave no sample"):
        remove(study.out, subjects=list(study.rows))
    assert contents(study.out) == before


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows keeps files that are open")
def test_an_update_of_an_open_folder_says_so_and_succeeds_once_it_is_closed(study):
    reader = ShardFolder(study.out).reader()
    study.rows["sub-005"]["dx"] = "CN"
    with pytest.raises(ShardLoaderError, match="end that program"):
        study.convert(update=True)
    del reader
    study.convert(update=True)
    assert len(list(study.out.glob("*.feather"))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows deletes no mapped file")
def test_a_job_that_opened_the_old_version_reads_that_or_fails_clearly(study):
    reader, old = ShardFolder(study.out).reader(), by_key(study.out)
    save(study.path("sub-004_v1"), voxels("rescanned"))
    study.rows["sub-005"]["dx"] = "CN"
    study.convert(update=True)
    for index in range(len(reader)):
        try:
            key, image, label = (reader.value(name, index) for name in ("key", "image", "label"))
        except FormatError as error:
            assert "open it again" in str(error).lower()
        else:
            assert (image.tolist(), label) == (old[key]["image"].tolist(), old[key]["label"])


def test_the_commands_print_what_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tree(tmp_path / "scans", "ad/sub-01.npy cn/sub-02.npy cn/sub-03.npy")

    def run(command, line):
        return " ".join(CliRunner().invoke(command, line, catch_exceptions=False).stdout.split())

    run(convert_command.main, "scans --to arrow")
    shutil.move(root / "cn/sub-03.npy", tmp_path)
    tree(root, "ad/sub-04.npy")
    for flag, heading in (("--dry-run", "(dry run: nothing was written)"), ("", "was updated")):
        printed = run(convert_command.main, f"scans --to arrow --update {flag}")
        assert f"{heading} added 1: ad/sub-04 gone 1 kept although" in printed
    printed = run(main, "remove scans.shards --subject sub-02")
    assert printed == "scans.shards was updated removed 1: cn/sub-02 samples 3 are left"


def test_an_update_never_drops_the_labels_of_a_table_that_has_vanished(tmp_path):
    root = tree(tmp_path / "scans", "a.npy b.npy")
    (root / "labels.csv").write_text("id,label\na,x\nb,y")
    convert(root, tmp_path / "out")
    (root / "labels.csv").unlink()
    with pytest.raises(ShardLoaderError, match=r"has labels from labels\.csv"):
        convert(root, tmp_path / "out", update=True)


def test_a_removed_subject_stays_out_when_its_folder_moves_to_another_class(tmp_path):
    root = tree(tmp_path / "scans", "ad/anna/a.npy ad/bert/b.npy cn/carl/c.npy")
    remove(convert(root, tmp_path / "out"), subjects="anna")
    (root / "ad/anna").rename(root / "cn/anna")
    made = convert(tree(root, "cn/anna/new.npy"), tmp_path / "out", update=True)
    assert (made.samples, made.changes.withdrawn) == (2, 2)


@pytest.mark.parametrize("length", [-20, 60])
def test_splits_folds_and_class_numbers_outlive_a_damaged_manifest(study, caplog, length):
    study.add(range(12, 20)).rows["sub-003"]["dx"] = "AD"
    manifest = study.convert(update=True).path / "manifest.json"
    before = places(study.out)
    assert places(study.convert(output=study.home / "fresh")) != before
    manifest.write_bytes(manifest.read_bytes()[:length])
    assert study.convert(overwrite=True).classes == ["CN", "MCI", "AD"]
    assert places(study.out) == before
    assert ("remove them again" in caplog.text) == (length == 60)
    assert_true_to(study)


def test_replacing_a_damaged_table_says_that_subjects_may_move(study, caplog):
    next(study.out.glob("table-*")).write_bytes(b"")
    with pytest.raises(FormatError, match="subjects may then move"):
        ShardFolder(study.out)
    study.convert(overwrite=True)
    assert "train again before you test" in caplog.text


def test_overwrite_names_the_stored_samples_that_it_drops(study, caplog):
    study.path("sub-004_v1").unlink()
    study.convert(overwrite=True, dry_run=True)
    assert "drops 1 stored samples whose source is gone or unusable: sub-004_v1" in caplog.text


def test_a_subject_and_a_split_from_the_table_reach_a_case_whose_source_is_gone(tmp_path, caplog):
    study = Study(tmp_path, {"split_column": "part"}).add(range(6))
    for number, row in enumerate(study.rows.values()):
        row |= {"who": f"P{number // 2}", "part": "train"}
    study.convert()
    study.path("sub-000_v1").unlink()
    study.rows["sub-001"]["part"] = "test"
    study.convert(update=True, subject_column="who")
    assert "sub-000_v1 (train) and sub-001_v1 (test)" in caplog.text
    study.rows["sub-000"]["part"] = "test"
    assert study.convert(update=True, subject_column="who").splits == {"train": 4, "test": 2}
    assert remove(study.out, subjects="P0").changes.removed == ["sub-000_v1", "sub-001_v1"]


def test_a_kept_case_that_turns_out_to_be_a_removed_subjects_is_erased(tmp_path):
    study = Study(tmp_path, {"subject_column": "who"}).add(range(4))
    for number, row in enumerate(study.rows.values()):
        row["who"] = f"P{number}"
    remove(study.convert(), subjects="P1")
    study.path("sub-000_v1").unlink()
    study.rows["sub-000"]["who"] = "P1"
    assert study.convert(update=True).changes.removed == ["sub-000_v1"]
    assert not any(b"sub-000" in data for data in contents(study.out).values())


def test_one_word_among_numeric_labels_does_not_shift_the_others(tmp_path):
    study = Study(tmp_path, {"label_column": "age"}).add(range(3))
    study.convert()
    study.rows["sub-001"]["age"] = "unsure"
    with pytest.raises(ShardLoaderError, match="are numbers, but the source now gives the classes"):
        study.convert(update=True)


@pytest.mark.parametrize("numbers", [range(21), range(2, 21)])
def test_python_samples_without_keys_keep_their_subjects_splits(tmp_path, numbers):
    def splits(numbers):
        samples = [{"subject": f"P{number}", "x": np.ones(2)} for number in numbers]
        made = convert(samples, tmp_path / "out", split="train=0.5,test=0.5", overwrite=True)
        return {row["subject"]: row["split"] for row in ShardFolder(made.path).table.to_pylist()}

    before, after = splits(range(1, 21)), splits(numbers)
    assert all(before.get(subject, split) == split for subject, split in after.items())


def test_a_python_sample_that_fails_is_not_pruned(tmp_path):
    samples = [{"key": key, "x": np.ones(2)} for key in "abc"]
    convert(samples, tmp_path / "out")
    samples[2]["x"] = object()
    with pytest.raises(SourceError, match="--prune would take them for gone"):
        convert(samples, tmp_path / "out", update=True, prune=True, on_error="skip")
    assert list(by_key(tmp_path / "out")) == ["a", "b", "c"]
