"""The manual's page on buckets runs as written."""

import numpy as np

from tests.manual import follow
from tests.scenarios.running import linux_only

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
