import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from shardloader.cli.main import main
from tests.builders import write_shards
from tests.scenarios.running import linux_only


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments), "--seconds", "0.1"])


def test_json_has_both_loaders_at_each_worker_count(shards):
    report = json.loads(bench(shards, "--json", "--workers", "0,1").stdout)
    rows = report["results"]
    assert [(row["loader"], row["workers"]) for row in rows] == [
        (loader, workers) for workers in (0, 1) for loader in ("ShardLoader", "DataLoader")
    ]
    for row in rows:
        assert round(row["gigabytes_per_second"] * 1e9 / row["samples_per_second"]) == 80_008
        assert row["peak_pss_bytes"] > 0
    assert report["recommended_workers"] in (0, 1)


def test_the_table_ends_with_a_recommendation(shards):
    output = bench(shards, "--workers", "0").stdout
    assert "peak /dev/shm" in output and "Recommended: num_workers=0" in output


def test_bad_usage_exits_2_and_bad_data_1(shards, tmp_path):
    for options in (["--workers", "two"], ["--device", "cuda:99"], ["--split", "val"]):
        assert bench(shards, *options).exit_code == 2
    result = bench(tmp_path)
    assert result.exit_code == 1 and "manifest.json" in result.stderr


@linux_only
@pytest.mark.parametrize("growth", [0, 1])
def test_a_small_dev_shm_fails_only_the_stock_loader(growth, tiny_shm, tmp_path):
    samples = [{"image": np.ones(200_000 + growth * n, np.float32)} for n in range(8)]
    shards = write_shards(tmp_path / "s", samples)
    command = [sys.executable, "-m", "shardloader.cli.main", "bench", shards, "--json"]
    options = ["--workers", "1", "--seconds", "0.1"]
    output = subprocess.check_output([*tiny_shm, *command, *options], timeout=100)
    ours, stock = json.loads(output)["results"]
    assert ours["samples_per_second"] > 0 and "timed out" not in stock["error"]


def test_running_out_of_memory_is_a_row_and_exits_1_if_no_run_succeeds(shards, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("shardloader.bench.meter.measure_speed", exhausted)
    result = bench(shards, "--workers", "0")
    assert (result.exit_code, result.stdout.count("failed: MemoryError")) == (1, 2)
