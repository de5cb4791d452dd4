import json

from click.testing import CliRunner

from shardloader.cli.main import main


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
