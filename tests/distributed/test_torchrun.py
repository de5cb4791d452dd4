import json
from pathlib import Path

import pytest

from tests.distributed import jobs
from tests.distributed.launching import torchrun
from tests.scenarios.running import linux_only

pytestmark = linux_only


def run(job, source, out, ranks=2, **options):
    name = source if isinstance(source, Path) else "dataset"
    torchrun("-m", "tests.distributed.jobs", job, name, out, ranks=ranks, **options)
    return [json.loads(path.read_text()) for path in sorted(out.glob("?.json"))]


@pytest.mark.parametrize(
    ("kind", "ranks", "nodes"), [("shards", 2, 2), ("dataset", 2, 1), ("shards", 3, 1)]
)
def test_ranks_train_like_one_process_and_validate_each_sample_once(
    shards, tmp_path, kind, ranks, nodes
):
    source = shards if kind == "shards" else kind
    results = run("train_and_validate", source, tmp_path, ranks, nodes=nodes)
    assert len(results) == ranks
    for weights, counts in results:
        assert weights == pytest.approx(jobs.fit(source, 3 * ranks), abs=1e-12)
        assert counts == [1] * 40


def test_a_killed_job_resumes_on_three_ranks_with_every_sample_once(source, tmp_path):
    def seen():
        return json.loads((tmp_path / "checkpoint.json").read_text())[1]

    run("epoch_with_checkpoints", source, tmp_path, check=False)
    assert len(seen()) == 18
    run("epoch_with_checkpoints", source, tmp_path, ranks=3)
    assert sorted(seen()) == [*range(40)]


def test_bench_reports_each_rank_and_the_node(shards):
    options = ["--json", "--seconds", "0.1", "--workers", "1", "--device", "cpu"]
    report = json.loads(torchrun("-m", "shardloader.cli.main", "bench", shards, *options))
    assert [row["loader"] for row in report["results"]] == ["ShardLoader", "DataLoader"]
    for row in report["results"]:
        first, second = row["samples_per_second_by_rank"]
        assert row["samples_per_second"] == first + second
        assert row["peak_pss_bytes"] > 0
