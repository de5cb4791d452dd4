import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from shardloader import SourceError
from shardloader.cli.convert import main
from tests.conversion.trees import by_key, class_names, tree, without_spawning  # noqa: F401

VISITS = [f"sub-{s}/ses-{v}/anat/sub-{s}_ses-{v}_T1w" for s in "12" for v in "ab"]


@pytest.fixture
def write(root):
    """Rows are separated by spaces, and cells by commas even in a TSV."""

    def write(name, text):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(" ", "\n").replace(",", "\t"))
        return path

    return write


def values(summary, field="label"):
    return np.array([sample[field] for sample in by_key(summary).values()])


def test_several_label_columns_give_a_vector_in_the_order_asked(run, write):
    write("labels.csv", "id,bleed,lesions,oedema a,0,3,TRUE b,1,0,no")
    summary = run("a b", label_column=["oedema", "bleed", "lesions"])
    assert_array_equal(values(summary), np.int64([[1, 0, 3], [0, 1, 0]]), strict=True)
    assert summary.classes == []


def test_text_is_refused_in_a_vector(run, write):
    write("labels.csv", "id,age,dx a,61,AD b,70,CN")
    with pytest.raises(SourceError, match=r"column 'dx' holds 'AD', 'CN'.*--column"):
        run("a b", label_column=["age", "dx"])


def test_the_flags_repeat_and_missing_targets_stay_nan(root, write, tmp_path):
    write("labels.csv", "id,age,mmse a,61.5,NA b,-999,28")
    flags = "--to arrow -j 1 --label-column age --label-column mmse --na-values NA,-999"
    out = tmp_path / "out"
    result = CliRunner().invoke(main, [str(tree(root, "a b")), "-o", str(out), *flags.split()])
    assert "lacks a label for 2 of 2 samples" in result.output
    assert_array_equal(values(out), [[61.5, np.nan], [np.nan, 28]])


def test_a_missing_target_is_refused_unless_asked_for(run, write):
    write("labels.csv", "id,age a,61 b,")
    with pytest.raises(SourceError, match="--missing-label nan"):
        run("a b")
    assert_array_equal(values(run(missing_label="nan")), [61, np.nan])
    assert run(na_values="NA", missing_label="fail", on_error="skip").samples == 1


def test_a_missing_class_is_never_a_class_or_nan(run, write):
    write("labels.csv", "id,dx a,AD b,NA c,CN")
    assert class_names(run("a b c", na_values=["NA"], on_error="skip")) == {"a": "AD", "c": "CN"}


def test_each_bids_visit_gets_its_own_values(run, write):
    write("participants.tsv", "participant_id,group,sex,age sub-1,CN,F,60 sub-2,AD,M,70")
    write("sub-1/sub-1_sessions.tsv", "session_id,group,age ses-b,MCI,62.5 ses-a,CN,n/a")
    write("sub-2/ses-a/sub-2_ses-a_scans.tsv", "filename,quality anat/sub-2_ses-a_T1w.nii.gz,3")
    assert list(class_names(run(VISITS)).values()) == ["CN", "MCI", "AD", "AD"]
    summary = run(label_column="age", columns=["sex", "quality"])
    assert values(summary).tolist() == [60, 62.5, 70, 70]
    assert values(summary, "sex").tolist() == ["F", "F", "M", "M"]
    assert_array_equal(values(summary, "quality"), [np.nan, np.nan, 3, np.nan])


def test_sessions_give_no_label_unasked(run, write, caplog):
    write("sub-1/sub-1_sessions.tsv", "session_id,diagnosis ses-a,CN ses-b,AD")
    assert "label" not in run(VISITS[:2]).fields
    assert "they have: diagnosis" in caplog.text
    assert values(run(label_column="diagnosis")).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["sessions.tsv", "phenotype/mmse.tsv"])
def test_one_table_may_list_every_session(run, write, name):
    rows = "sub-2,ses-b,n/a sub-2,ses-a,25 sub-1,ses-b,28 sub-1,ses-a,30"
    path = write(name, f"participant_id,session_id,mmse {rows}")
    options = {"labels": path} if "/" in name else {}
    summary = run(VISITS, label_column="mmse", missing_label="nan", **options)
    assert_array_equal(values(summary), [30, 28, 25, np.nan])


def test_a_subjects_sessions_stay_in_one_split(run, write):
    for subject in "12":
        write(f"sub-{subject}/sub-{subject}_sessions.tsv", "session_id,dx ses-a,CN ses-b,AD")
    summary = run(VISITS, label_column="dx", split="train=0.5,val=0.5")
    assert len({key[:5] for key in by_key(summary, "val")}) == 1
