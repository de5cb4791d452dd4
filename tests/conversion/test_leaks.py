import re
import shlex

import pytest
from click.testing import CliRunner

from shardloader import convert
from shardloader.cli.convert import main
from shardloader.cohort import leaks
from tests.conversion.cohorts import in_one_process  # noqa: F401
from tests.conversion.trees import column, stored, tree

SHARES = "train=0.5,test=0.5"
PEOPLE = ("anna", "bert", "carl", "dora", "emil", "finn")


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """Convert the folder `in` with flags as a shell would read them. Gives the warnings."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        result = CliRunner().invoke(main, shlex.split(f"in -o out --to arrow --overwrite {flags}"))
        assert result.exit_code == 0, result.output
        return [line for line in result.output.splitlines() if "keep them together" in line]

    return run


def advice_in(warnings):
    (warning,) = warnings
    return re.search(r"together, pass (.*?)( in place of|, or pass|\.$)", warning)[1]


def group_sizes(folder):
    subjects = list(column(folder, "subject").values())
    return sorted(map(subjects.count, set(subjects)))


def contents(folder):
    return sorted(
        [str(value) for name, value in sorted(sample.items()) if name != "key"]
        for sample in stored(folder)
    )


@pytest.mark.parametrize(
    "files",
    [
        "{who}_{eye}.npy",
        "ill{odd}/{who}-{eye}.npy",
        "TCGA_HT_70{n}0_19991127_{z}.png TCGA_HT_70{n}0_19991127_{z}_mask.png",
        "images/x_{n}00_z000{z}.png masks/x_{n}00_z000{z}.png",
        "lung_{n}00_000{z}.png lung_{n}00_000{z}_mask.png",
        "train/class{odd}/scan_A{n}_part_{z}.npy",
        "{who}_{eye}/t1 {who}_{eye}/t2 {who}_{eye}/seg",
        "Image_10{n}{side}.png",
        "T70{n}_{z}/ct",
    ],
)
@pytest.mark.parametrize("dealing", [f"--split {SHARES}", "--folds 2"])
def test_names_that_share_a_start_get_flags_that_work(typed, tmp_path, files, dealing):
    names = [
        files.format(who=who, n=n, odd=n % 2, z=z, eye=eye, side=eye[0].upper())
        for n, who in enumerate(PEOPLE)
        for z, eye in enumerate(("left", "right"))
    ]
    tree(tmp_path / "in", " ".join(names))
    flags = advice_in(typed(dealing))
    before = contents("out")
    assert typed(f"{dealing} {flags}") == []
    assert group_sizes("out") == [2] * 6
    assert contents("out") == before


def test_the_flags_keep_captions_and_replace_a_layout(typed, tmp_path):
    for name in (f"{who}/{who}{z}" for who in PEOPLE for z in "ab"):
        (tree(tmp_path / "in", [f"{name}.png"]) / f"{name}.txt").write_text(name)
    flags = advice_in(typed("--folds 2 --layout files --field caption='*/{id}.txt'"))
    assert typed(f"--folds 2 {flags}") == []
    assert group_sizes("out") == [2] * 6
    assert {sample["caption"][:4] for sample in stored("out")} == set(PEOPLE)


def test_subjects_that_became_classes_are_pointed_out(typed, tmp_path, caplog):
    tree(tmp_path / "in", [f"{who}/{visit}" for who in PEOPLE for visit in ("pre", "post")])
    typed("--folds 2")
    assert "became classes, but all hold the same names" in caplog.text
    typed("--folds 2 --field image={subject}/{id}")
    assert group_sizes("out") == [2] * 6


def test_where_no_pattern_fits_the_advice_is_a_table(typed, tmp_path):
    names = [f"{who}_{eye}_{n}" for who in PEOPLE for eye in ("left", "right") for n in (1, 2)]
    tree(tmp_path / "in", names)
    (tmp_path / "TABLE").write_text("id,NAME\n" + "\n".join(f"{n},{n[:4]}" for n in names))
    assert typed(f"--folds 2 {advice_in(typed('--folds 2'))}") == []
    assert group_sizes("out") == [4] * 6


@pytest.mark.parametrize("name", ["patientid", "Patient ID", "anon_subject_id"])
def test_a_column_of_patients_is_named_with_its_flag(typed, tmp_path, name):
    tree(tmp_path / "in", [f"{n}.npy" for n in range(12)])
    rows = (f"{n},{n % 2},{PEOPLE[n // 2]},s{n % 3}" for n in range(12))
    (tmp_path / "t.csv").write_text("\n".join([f"file,label,{name},site", *rows]))
    table = "--labels t.csv --id-column file"
    assert typed(table) == []
    assert typed(f"{table} --folds 2 {advice_in(typed(f'{table} --folds 2'))}") == []
    assert group_sizes("out") == [2] * 6


def test_a_column_that_tells_nothing_new_gets_no_warning(typed, tmp_path):
    tree(tmp_path / "in", [f"sub-{n // 2}_{n}.npy" for n in range(12)])
    rows = (f"sub-{n // 2}_{n},{n % 2},{n // 2 if n > 3 else ''}" for n in range(12))
    (tmp_path / "t.csv").write_text("\n".join(["file,label,patient", *rows]))
    assert typed("--labels t.csv --id-column file --folds 2") == []


@pytest.mark.parametrize("sign", ["key", "patient_id"])
def test_a_python_source_is_told_to_name_its_subjects(tmp_path, caplog, sign):
    people = [f"A_{n // 2}00" for n in range(12)]
    cells = [f"{who}_{n}" if sign == "key" else who for n, who in enumerate(people)]
    convert([{sign: cell} for cell in cells], tmp_path / "leaky", folds=2)
    (warning,) = caplog.messages
    assert "field 'subject'" in warning
    caplog.clear()
    samples = [{sign: cell, "subject": who} for cell, who in zip(cells, people, strict=True)]
    convert(samples, tmp_path / "sound", folds=2)
    assert not caplog.messages


def subjects_in(form, starts, count, labels=()):
    keys = [
        form.format(start=start, n=n, running=at * count + n)
        for at, start in enumerate(starts)
        for n in range(count)
    ]
    return {cut.subject for cut in leaks.in_names(keys, keys, labels).values()}


@pytest.mark.parametrize(
    ("form", "starts", "count"),
    [
        ("{start}_{n}", ["CT_0417", "CT_0533", "CT_0911"], 500),
        (
            "{start}_19991127_{n}",
            [f"TCGA_{s}_{n}407" for n, s in enumerate(["CS", "DU", "HT"] * 2)],
            9,
        ),
        ("{start}_slice{n}", PEOPLE[:3], 20),
        ("{start}_{n}", PEOPLE, 6),
        ("{start}-{n}", "1234", 10),
        ("ct/{start}/{running}", ["A17", "B23", "C05"], 10),
    ],
)
def test_starts_that_are_subjects(form, starts, count):
    assert subjects_in(form, starts, count) == set(starts)


@pytest.mark.parametrize(
    ("form", "starts", "count", "labels"),
    [
        ("{start}_{n}", ["cat", "dog", "eel"], 4, []),
        ("{start}/{start}_{n}", PEOPLE, 4, PEOPLE),
        ("{start}_{n}", "0123456789", 5, range(10)),
        ("{start}_{n}", ["n01440764", "n02119789", "n03000134"], 5, []),
        ("{start}_{n:03}", ["Guys", "HH", "IOP", "NYU"], 10, []),
        ("BraTS19_{start}_{running}_1", ["CBICA", "TCIA01", "TCIA02", "2013", "TMC"], 10, []),
        ("scan_{start}_{n}", [f"site{n}" for n in range(8)], 5, []),
        ("center_{start}_{n}", "ABCDEFG", 5, []),
        ("{start}_v1_{n}", ["cat", "dog", "eel"], 10, []),
        ("{start}_{running:06}", range(2007, 2013), 20, []),
        ("{start}_sub-{running}", ["A1", "B2", "C3"], 10, []),
    ],
)
def test_starts_that_are_classes_sites_or_years(form, starts, count, labels):
    assert subjects_in(form, starts, count, labels) == set()
