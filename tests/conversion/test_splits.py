from collections import Counter, defaultdict

import numpy as np
import pytest

from shardloader import SourceError, convert
from shardloader.cohort.splits import Member, SplitRules, assign
from shardloader.shards.folder import ShardFolder
from tests.conversion.cohorts import Study, in_one_process  # noqa: F401
from tests.conversion.trees import column, stored, tree

SHARES = "train=0.75,test=0.25"


def places_of_subjects(folder, name):
    subjects, places = column(folder, "subject"), defaultdict(set)
    for key, place in column(folder, name).items():
        places[subjects[key]].add(place)
    return places


def test_a_seed_gives_the_split_that_it_gave_in_the_first_release(tmp_path):
    Study(tmp_path).add(range(12)).add([0, 5], visit=2).convert(split=SHARES, seed=3)
    tested = [sample["key"] for sample in stored(tmp_path / "study.shards", "test")]
    assert tested == ["sub-003_v1", "sub-006_v1", "sub-010_v1"]
    samples = [{"key": f"case{n}", "n": n, "label": n % 2} if n != 4 else 7 for n in range(12)]
    made = convert(samples, tmp_path / "python", split=SHARES, seed=3, on_error="skip")
    assert [sample["n"] for sample in stored(made, "test")] == [1, 6, 11]


def test_folds_divide_the_training_subjects_and_keep_classes_in_proportion(tmp_path):
    study = Study(tmp_path).add(range(24)).add(range(24), visit=2)
    made = study.convert(split=SHARES, folds=3)
    splits, folds, labels = (column(made, name) for name in ("split", "fold", "label"))
    assert all((folds[key] is None) == (split == "test") for key, split in splits.items())
    assert all(len(places) == 1 for places in places_of_subjects(made, "fold").values())
    assert set(Counter((folds[key], labels[key]) for key in folds).values()) == {6}
    assert set(column(made, "subject").values()) == set(study.rows)
    assert list(stored(made)[0]) == ["key", "image", "label"]


def test_stratify_balances_text_and_numbers_without_making_fields(tmp_path):
    study = Study(tmp_path).add(range(40))
    for number, row in enumerate(study.rows.values()):
        row["site"] = "abcde"[number // 8]
    made = study.convert(split=SHARES, stratify="site")
    sites, splits = column(made, "site"), column(made, "split")
    assert Counter(sites[key] for key in splits if splits[key] == "test") == dict.fromkeys(
        "abcde", 2
    )
    made = study.convert(split=SHARES, stratify="age", output=tmp_path / "by-age")
    ages, splits = column(made, "age"), column(made, "split")
    assert [(ages[key] - 50) // 4 for key in splits if splits[key] == "test"] == list(range(10))
    assert list(made.fields) == ["key", "image", "label"]


def test_a_tables_own_splits_are_used_and_its_training_cases_divided(tmp_path):
    study = Study(tmp_path).add(range(10))
    for number, row in enumerate(study.rows.values()):
        row["set"] = "train" if number < 8 else "external"
    made = study.convert(split_column="set", split=SHARES)
    assert made.splits == {"train": 6, "test": 2, "external": 2}
    study.rows["sub-000"]["set"] = "Train"
    with pytest.raises(SourceError, match="the splits 'Train' and 'train'"):
        study.convert(split_column="set", overwrite=True)
    study.rows["sub-000"]["set"], study.rows["sub-001"]["set"] = "", "all"
    with pytest.raises(SourceError, match=r"(?s)sub-000_v1 has an empty cell.*'all' cannot name"):
        study.convert(split_column="set", overwrite=True)


@pytest.mark.parametrize("seed", range(5))
def test_new_subjects_fill_up_the_shares_of_every_class_and_move_nobody(seed):
    rules, random = SplitRules({"train": 0.8, "test": 0.2}, 4, seed), np.random.default_rng(seed)
    members = []
    for size in (30, 31, 32, 50, 51, 120):
        before = [(m.name, m.stratum, m.split, m.fold) for m in members]
        members = [Member(n, (), c, None, split, str(fold)) for n, c, split, fold in before]
        members += [
            Member(f"s{n}", (), random.choice(list("aab"))) for n in range(len(before), size)
        ]
        assert assign(members, rules) == []
        assert [(m.name, m.stratum, m.split, m.fold) for m in members[: len(before)]] == before
        for group in ("a", "b", "ab"):
            splits = [m.split for m in members if m.stratum in group]
            assert splits.count("test") == pytest.approx(0.2 * len(splits), abs=1.5)
        sizes = Counter(m.fold for m in members if m.split == "train").values()
        assert max(sizes) - min(sizes) <= 2


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("by", ["key", "subject"])
def test_python_sources_keep_subjects_together(tmp_path, wrap, by):
    samples = [
        {"key": f"sub-{n:02}_slice{z}"} if by == "key" else {"key": f"x{n}y{z}", "subject": n}
        for n in range(12)
        for z in range(3)
    ]
    made = convert(wrap(samples), tmp_path / "out", split=SHARES, folds=3)
    assert made.splits == {"train": 27, "test": 9}
    for name in ("split", "fold"):
        assert list(map(len, places_of_subjects(made, name).values())) == [1] * 12
    assert sorted(stored(made), key=str) == sorted(samples, key=str)


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_python_source_that_has_grown_keeps_its_splits(tmp_path, has_keys):
    def splits(count):
        samples = [{"n": n, **({"key": f"k{n}"} if has_keys else {})} for n in range(count)]
        made = convert(samples, tmp_path / "out", split=SHARES, overwrite=True)
        table = ShardFolder(made.path).table
        return dict(zip(table["n"].to_pylist(), table["split"].to_pylist(), strict=True))

    assert splits(20).items() < (grown := splits(28)).items()
    assert Counter(grown.values()) == {"train": 21, "test": 7}


@pytest.mark.parametrize("source", ["tree", "list", "iterator"])
def test_more_folds_than_could_be_listed_are_refused(tmp_path, source):
    samples = [{"n": n} for n in range(3)]
    sources = {"tree": tree(tmp_path / "in", "a b c"), "list": samples, "iterator": iter(samples)}
    unit = "samples" if source == "list" else "subjects"  # A list need not be read for that.
    with pytest.raises(SourceError, match=f"asks for {10**15} parts, but .* only 3 {unit}"):
        convert(sources[source], tmp_path / "out", folds=10**15)


def test_kept_columns_named_split_or_fold_are_fields_like_any_other(tmp_path):
    study = Study(tmp_path, {"columns": ["split", "fold"]}).add(range(2))
    for number, row in enumerate(study.rows.values()):
        row |= {"split": f"part {number}", "fold": number}
    made = study.convert()
    assert (made.splits, list(column(made, "fold").values())) == ({None: 2}, [0, 1])
    assert [sample["split"] for sample in stored(made)] == ["part 0", "part 1"]
    assert study.convert().status == "unchanged"
