"""The cohort benchmark's folders are sound, and its trials run. No speed is asserted."""

from benchmarks import sample_table
from shardloader import ShardDataset
from tests.builders import assert_same


def test_both_formats_hold_the_same_rows_and_the_trials_run(tmp_path):
    old, new = (sample_table.write_rows(tmp_path / f"format{n}", 100, n) for n in (1, 2))
    assert_same(*(list(ShardDataset(folder, split="test")) for folder in (old, new)))
    assert sample_table.opening(new, filtered=True)["seconds"] > 0
    found = sample_table.large_report(tmp_path, 6)
    assert (found["cases"], found["flagged"]) == (6, 0)
