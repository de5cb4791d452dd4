"""The manual's page on buckets runs as written, and so do the benchmarks. No speed is asserted."""

import os

import numpy as np

from benchmarks import large, remote
from benchmarks.workloads import Workload
from tests.manual import follow
from tests.scenarios.running import linux_only
from tests.storage import servers
from tests.storage.reading import WIDTH, noise_shards

pytestmark = linux_only


def test_the_examples_run(proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("shardloader.loading.loader.ranks.cores_per_rank", lambda _: 0)
    (tmp_path / "mri").mkdir()
    for number in range(4):
        np.save(f"mri/sub-{number}.npy", np.full((16, 16, 16), number, np.int16))
    names = follow("docs/how-to/bucket.md")
    assert names["loader"].stats().samples >= 4


def test_the_benchmarks_run(proxy, upload, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "DATA", tmp_path)
    upload(folder := noise_shards(tmp_path / "s", 12), f"s3://{servers.BUCKET}/shards")
    assert remote.bare_download(proxy.port, folder, to_disk=True)["mb_per_second"] > 0
    workload = Workload("noise", (WIDTH,), "uint8", 2, 12)
    assert remote.our_epoch(proxy.port, workload, "1MB")["mb_per_second"] > 0
    links = large.repeated(tmp_path, large.first_shard(tmp_path, 1), "links", 0.001, os.link)
    assert large.load(links, 0.02, is_cold=True)["gb_per_second"] > 0
