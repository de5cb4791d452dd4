import shutil
from collections import Counter

import numpy as np
import pytest

from shardloader import SourceError, convert
from shardloader.cohort.splits import Member, SplitRules, assign, deal, parse_shares
from tests.conversion.trees import (
    by_key,
    class_names,
    tree,
    without_spawning,  # noqa: F401
)


@pytest.fixture
def run(tmp_path):
    def run(names, table=None, **options):
        if table:
            options["labels"] = tmp_path / "table.csv"
            options["labels"].write_text(table.replace(" ", "\n"))
        source = tree(tmp_path / "source", names)
        return convert(source, tmp_path / "out", jobs=1, overwrite=True, **options)

    return run


def members(summary):
    return {split: sorted(by_key(summary, split)) for split in summary.splits}


@pytest.mark.parametrize(
    "row", ["x/p1/p1_a", "x/p1/p1_a.nii.gz", "p1_a.nii.gz", "p1_a", "p1", r"x\p1\p1_a"]
)
def test_rows_may_name_the_key_the_file_or_the_subject(run, row):
    table = f"id,label {row.replace('1', '2')},b {row},a"
    assert class_names(run("x/p1/p1_a x/p2/p2_a", table)) == {"x/p1/p1_a": "a", "x/p2/p2_a": "b"}


def test_adni_rows_may_name_the_image_with_or_without_its_letter(run):
    names = "002_S_0295/MPR/I45/ADNI_002_S_0295_S1_I45 002_S_0295/MPR/I46/ADNI_002_S_0295_S2_I46"
    for table in ("id,label I45,CN I46,AD", "id,label 45,CN 46,AD"):
        assert list(class_names(run(names, table)).values()) == ["CN", "AD"]


def test_a_split_that_subjects_bend_out_of_shape_warns(run, caplog):
    run([*(f"sub-1_{i}" for i in range(8)), "sub-2_0"], split="train=0.5,val=0.5")
    assert "7 more samples count as one subject" in caplog.text


def test_ids_stay_text_and_na_is_a_label(run):
    assert class_names(run("007 7", "id,label 7,EU 007,NA")) == {"007": "NA", "7": "EU"}


def test_ids_without_their_zeros_are_refused_with_the_spelling_that_works(run):
    names = "IXI002-Guys-0828-T1 IXI012-HH-1211-T1"
    with pytest.raises(SourceError, match=r"""row '2' means 'IXI002'.*="IXI"&TEXT\(A2,"000"\)"""):
        run(names, "IXI_ID,label 2,a 12,b")
    assert run("", "IXI_ID,label IXI002,a IXI012,b").classes == ["a", "b"]


def test_ids_of_which_only_some_lost_their_zeros_get_that_advice_too(run, caplog):
    with pytest.raises(SourceError, match=r"002 .*has no row"):
        run("002 100", "id,label 2,a 100,b")
    assert "If row '2' means '002'" in caplog.text


def test_a_sample_that_fits_two_rows_warns(run, caplog):
    run("1/2 2/1", "patient,label 1,a 2,b")
    assert "1/2 fits both row '2' and row '1'" in caplog.text


@pytest.mark.parametrize("table", ["id,label x,a", "id,label a,x a,y"])
def test_a_bad_table_hides_no_bad_file(run, tmp_path, table):
    (tree(tmp_path / "source", "a") / "b.nii").touch()
    with pytest.raises(SourceError, match=r"(?s)table\.csv.*b\.nii is empty"):
        run("", table)


def test_a_missing_bids_value_does_not_become_a_class_silently(run, tmp_path, caplog):
    source = tree(tmp_path / "source", "sub-1/anat/sub-1_T1w sub-2/anat/sub-2_T1w")
    (source / "participants.tsv").write_text("participant_id\tgroup\nsub-1\tAD\nsub-2\tn/a\n")
    assert run("").classes == ["AD", "n/a"]
    assert "'n/a' in column 'group'" in caplog.text


def test_unmatched_rows_warn_and_unmatched_samples_fail(run, caplog):
    with pytest.raises(SourceError, match=r"(?s)007 .*has no row.*008 .*has no row"):
        run("007 008 9", "id,label 7,a 9,b")
    assert "match no sample: 7" in caplog.text
    assert list(by_key(run("", "id,label 7,a 9,b", on_error="skip"))) == ["9"]


def test_a_sample_missing_from_the_table_cannot_borrow_another_row(run):
    with pytest.raises(SourceError, match=r"1_b .*has no row"):
        run("1 2 3 1_b", "id,label 1,a 2,b 3,b")


def test_namesakes_do_not_share_a_row(run):
    with pytest.raises(SourceError, match="fits test/1, train/1 alike"):
        run("train/1 train/2 test/1", "id,label 1,a 2,b")


def test_a_test_split_without_rows_stays_unlabelled(run):
    summary = run("train/1 train/2 test/3", "id,label 1,a 2,b")
    assert class_names(summary) == {"train/1": "a", "train/2": "b"}
    assert summary.splits == {"train": 2, "test": 1}


def test_an_empty_label_is_an_error(run):
    with pytest.raises(SourceError, match="b has an empty 'label' cell"):
        run("a b", "id,label a,x b,")


def test_numbers_stay_numbers_and_columns_become_fields(run):
    table = "id,score,age,site,visits a,10,61.5,X,1 b,-3,,,2"
    summary = run("a b", table, label_column="score", columns=["age", "site", "visits"])
    a, b = by_key(summary).values()
    assert summary.classes == []
    assert (a["label"], b["label"], a["age"], a["site"], b["site"]) == (10, -3, 61.5, "X", "")
    assert np.isnan(b["age"])
    assert summary.fields["label"].dtype == summary.fields["visits"].dtype == "int64"


@pytest.mark.parametrize("option", [{"columns": ["person"]}, {"subject_column": "person"}])
def test_a_column_asked_for_as_something_else_is_not_the_label(run, option):
    assert run("ad/a cn/b", "id,person a,x b,y", **option).classes == ["ad", "cn"]


def test_a_trees_own_table_is_found(run, tmp_path):
    tree(tmp_path / "source", "set/a set/b")
    (tmp_path / "source/set/labels.csv").write_text("id,label\nb,x\na,y\n")
    assert class_names(run("")) == {"set/a": "y", "set/b": "x"}


def test_participants_give_a_label_only_if_it_is_clear_which(run, tmp_path):
    names = "sub-1/anat/sub-1_T1w sub-2/anat/sub-2_T1w"
    table = "participant_id\tsex\tage\nsub-1\tF\t30\nsub-2\tM\tn/a\n"
    (tree(tmp_path / "source", names) / "participants.tsv").write_text(table)
    assert "label" not in run("").fields
    assert run("", label_column="sex").classes == ["F", "M"]
    with pytest.raises(SourceError, match=r"sub-2.* empty 'age'"):
        run("", label_column="age")


def test_a_split_is_seeded_exact_and_stratified(run):
    names = [f"{label}/{label}{index}" for label in "ab" for index in range(10)]
    first = members(run(names, split="train=0.8,val=0.2"))
    assert Counter(key[0] for key in first["val"]) == {"a": 2, "b": 2}
    assert members(run("", split={"train": 0.8, "val": 0.2})) == first
    assert members(run("", split="train=0.8,val=0.2", seed=1)) != first


@pytest.mark.parametrize(
    "pattern",
    [
        "sub-{0}/ses-{1}/anat/sub-{0}_ses-{1}_T1w",
        "BraTS-GLI-0000{0}-00{1}",
        "patient00{0}_frame0{1}",
        "x{0}_visit{1}",
        "class{2}/person{0}/{1}",
    ],
)
def test_a_subjects_scans_stay_together(run, pattern):
    owners = {pattern.format(s, scan, s % 2): s for s in range(6) for scan in range(3)}
    splits = members(run(owners, split="train=0.5,val=0.5"))
    train, val = ({owners[key] for key in keys} for keys in splits.values())
    assert (len(train), len(val), train & val) == (3, 3, set())


def test_the_table_can_say_who_the_subject_is(run):
    table = "id,label,person " + " ".join(f"s{i},x,p{i % 2}" for i in range(8))
    summary = run([f"s{i}" for i in range(8)], table, subject_column="person", split="a=0.5,b=0.5")
    assert sorted(members(summary).values()) == [["s0", "s2", "s4", "s6"], ["s1", "s3", "s5", "s7"]]


def test_split_divides_only_the_training_cases(run):
    names = [f"{folder}/{i}" for folder in ("imagesTr", "labelsTr") for i in range(4)]
    summary = run([*names, "imagesTs/9"], split="train=0.75,val=0.25")
    assert summary.splits == {"train": 3, "val": 1, "test": 1}
    with pytest.raises(SourceError, match=r"own splits \(test\)"):
        run("", split="train=0.5,test=0.5")


def test_no_split_is_left_empty():
    shares = {"train": 0.98, "val": 0.01, "test": 0.01}
    assert set(deal(dict.fromkeys("abc", (None, 1)), shares, 0).values()) == set(shares)
    with pytest.raises(SourceError, match="only 2 subjects"):
        assign([Member("a"), Member("b")], SplitRules(shares, None, 0))


@pytest.mark.parametrize(
    "text", ["train", "a=0.8,b=0.3", "a=0.5,a=0.5", "all=1", "a=nan", "a=2,b=-1", "../a=1"]
)
def test_bad_shares_are_refused(text):
    with pytest.raises(ValueError, match=r"split|shares"):
        parse_shares(text)


FLAT_VAL = "train/cat/c1 train/cat/c2 train/dog/d1 train/eel/e1 val/v1 val/v2"


def test_a_split_without_class_folders_warns_and_takes_its_labels_from_a_table(run, caplog):
    run(FLAT_VAL)
    (warning,) = caplog.messages
    assert "'val' has no label" in warning and "--labels" in warning
    caplog.clear()
    summary = run("", "id,label v1,eel v2,dog")
    assert summary.classes == ["cat", "dog", "eel"]
    assert [sample["label"] for sample in by_key(summary).values()] == [0, 0, 1, 2, 2, 1]
    assert not caplog.messages


def test_numbers_in_a_table_for_one_split_name_the_numbered_folders(run):
    summary = run("train/2/a train/2/b train/10/c train/10/d val/v", "id,label v,2")
    assert class_names(summary)["val/v"] == class_names(summary)["train/2/a"] == "2"


def test_a_table_for_one_split_is_not_mixed_with_folders_of_other_names(run, caplog):
    with pytest.raises(SourceError, match=r"train/cat/c1 .*has no row"):
        run(FLAT_VAL, "id,label v1,0 v2,1")
    assert "labels 0, 1, which are not among the class folders (cat, dog, eel)" in caplog.text
    assert run("", "id,label v1,Cat v2,dog").classes == ["Cat", "cat", "dog", "eel"]
    assert "labels Cat, which" in caplog.text


@pytest.mark.parametrize("first_rows", ["", "c1,dog c2,cat d1,dog e1,eel"])
def test_samples_that_are_gone_keep_their_labels_without_a_row(run, tmp_path, first_rows):
    before = class_names(run(FLAT_VAL, f"id,label v1,eel v2,dog {first_rows}"))
    shutil.rmtree(tmp_path / "source")
    (tmp_path / "table.csv").write_text("id,label\nv3,cat")
    source = tree(tmp_path / "source", "val/v3")
    after = convert(source, tmp_path / "out", labels=tmp_path / "table.csv", update=True)
    assert class_names(after) == before | {"val/v3": "cat"}


@pytest.mark.parametrize(
    ("start", "warns"),
    [("source/", False), ("/old/source/", False), ("C:\\source\\", False), ("../scans/", True)],
)
@pytest.mark.parametrize("ending", [".nii.gz", ""])
def test_paths_may_start_in_another_folder(run, caplog, start, warns, ending):
    summary = run("x/1 y/1", f"path,label {start}y/1{ending},b {start}x/1{ending},a")
    assert class_names(summary) == {"x/1": "a", "y/1": "b"}
    assert ("start in another folder" in caplog.text) == warns


def test_paths_may_lead_from_the_tables_folder(run, tmp_path):
    table = tree(tmp_path / "source", "a/images/1 b/images/1") / "b/notes/table.csv"
    table.parent.mkdir()
    table.write_text("path,label\n../images/1.nii.gz,x\n../../a/images/1.nii.gz,y")
    assert class_names(run("", labels=table)) == {"a/images/1": "y", "b/images/1": "x"}


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ("a/1,x b/1,y a/2,x", "1 fits the rows 'a/1', 'b/1'"),
        ("old/test/1,x old/other/1,y old/other/2,y", r"test/2 .*has no row"),
        ("old/train/1,x old/train/2,y", "No sample has a row"),
    ],
)
def test_a_path_from_another_folder_gives_no_namesakes_label(run, rows, error):
    with pytest.raises(SourceError, match=error):
        run("test/1 test/2", f"path,label {rows}")


def test_a_trees_own_table_with_foreign_paths_is_used_once_it_is_asked_for(run, tmp_path, caplog):
    table = tree(tmp_path / "source", "1 2") / "labels.csv"
    table.write_text("path,label\nsource/1.nii.gz,a\nsource/2.nii.gz,b")
    assert "label" not in run("").fields
    assert "pass it as --labels" in caplog.text
    assert class_names(run("", labels=table)) == {"1": "a", "2": "b"}
