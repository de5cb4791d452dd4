import json
import os
import secrets

import pytest

from tests.storage import servers


@pytest.fixture(scope="session")
def _proxy():
    with servers.moto_server() as port, servers.Proxy(port) as proxy:
        yield proxy


@pytest.fixture
def proxy(_proxy, monkeypatch):
    """Even a client that is given no options finds only this server, and dummy keys."""
    import fsspec.config

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    endpoint = {"AWS_ENDPOINT_URL": _proxy.options["endpoint_url"]}
    for name, value in {**servers.ENVIRONMENT, **endpoint}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(_proxy.options))
    monkeypatch.setitem(fsspec.config.conf, "s3", _proxy.options)
    _proxy.reset()
    return _proxy


@pytest.fixture
def upload(proxy):
    """Copies a folder into the bucket, under a new name unless given its URL."""

    def upload(folder, url=None):
        prefix = url.rpartition("/")[2] if url else secrets.token_hex(4)
        return servers.put_folder(proxy.upstream_port, folder, prefix)

    return upload


@pytest.fixture
def through_cache(proxy, tmp_path):
    """ShardDataset's keywords for the bucket."""
    return {"storage_options": proxy.options, "cache": tmp_path / "cache"}
