import json

import pytest

from benchmarks import conversion, updates
from tests.conversion.trees import without_spawning  # noqa: F401


def test_the_benchmark_times_every_contender(capsys):
    sizes = ["--volumes", "2", "--shape", "8", "8", "8", "--files", "3"]
    conversion.main([*sizes, "--repeats", "1", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert (len(results["conversion"]), results["planning"][0]["files"]) == (3, 3)


def test_the_cohort_benchmark_measures_growth_and_an_update(capsys):
    pytest.importorskip("resource")
    updates.main(
        ["--files", "3", "--scans", "8", "--shape", "4", "4", "4", "--repeats", "1", "--json"]
    )
    results = json.loads(capsys.readouterr().out)
    assert [row["files"] for row in results["growth"]] == [3]
    assert [row["cpu_seconds"] > 0 for row in results["relabelling"]] == [True] * 3
