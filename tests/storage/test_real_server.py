"""Against SeaweedFS, which unlike moto checks signatures and keeps its objects on a disk."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import shardloader
from shardloader import ShardDataset, ShardLoader
from shardloader.cli.main import main
from shardloader.errors import StorageError
from tests.builders import assert_same
from tests.storage import servers

pytestmark = [
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's weed is not on the PATH"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def _server():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in servers.ENVIRONMENT.items():
            patch.setenv(name, value)
        with servers.seaweed_server(Path(folder)) as port, servers.Proxy(port) as proxy:
            yield proxy


@pytest.fixture
def server(_server, monkeypatch):
    _server.reset()
    options = {key: value for key, value in _server.options.items() if key != "token"}
    monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "s3", options)
    return _server


def scans(numbers, edge=40):
    for number in numbers:
        image = np.random.default_rng(number).integers(0, 4000, (1, edge, edge, edge), np.int16)
        yield {"key": f"case{number}", "subject": f"sub{number}", "image": image}


def epoch(source, **options):
    with ShardLoader(source, 2, True, seed=1, **options) as loader:
        return list(loader)


@pytest.mark.parametrize(("to", "compress"), [("arrow", False), ("hdf5", True)])
def test_a_dataset_is_written_read_changed_and_verified(server, tmp_path, to, compress):
    url, local = f"s3://{servers.BUCKET}/{to} scans+é", tmp_path / "local"
    for place in (url, local):
        options = {"to": to, "compress": compress, "shard_size": 400_000, "jobs": 1}
        shardloader.convert(list(scans(range(8))), place, **options)
        shardloader.convert(list(scans(range(10))), place, update=True, **options)
        shardloader.remove(place, subjects="sub3")
    server.faults += [503, "drop", 500]
    cached = {"cache": tmp_path / "cache", "cache_size": "1MB"}
    assert_same(epoch(url, num_workers=2, **cached), epoch(local, num_workers=0))
    assert not server.faults
    assert "ok, 9 samples" in CliRunner().invoke(main, ["verify", url]).stdout


def test_a_shard_goes_up_in_parts_and_only_a_failed_one_twice(server, tmp_path):
    url, samples = f"s3://{servers.BUCKET}/large", list(scans(range(5), edge=128))
    server.faulty = "partNumber=2"
    server.faults += [503, "drop"]
    shardloader.convert(samples, url, shard_size="1GB", jobs=1)
    assert not server.faults
    assert 1 < sum(one.sent for one in server.seen) / (5 * 2 * 128**3) < 1.01
    stored = ShardDataset(url, cache=tmp_path)
    assert_same([sample["image"].numpy() for sample in stored], [one["image"] for one in samples])


@pytest.mark.parametrize(
    ("wrong", "reason"), [("secret", "SignatureDoesNotMatch"), ("key", "InvalidAccessKeyId")]
)
def test_wrong_keys_get_the_servers_reason_at_once(server, tmp_path, wrong, reason):
    with pytest.raises(StorageError, match=reason) as caught:
        ShardDataset("s3://bucket/a", storage_options={wrong: "mistyped"}, cache=tmp_path)
    assert len(server.requests) == 1 and "mistyped" not in str(caught.value)
