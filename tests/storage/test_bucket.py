"""Reading from an S3 server that fails in the usual ways."""

import logging
import traceback
from pathlib import Path

import pytest

from shardloader.errors import FormatError, StorageError
from shardloader.storage import urls
from shardloader.storage.locations import open_store, url_of
from shardloader.storage.redaction import redacted
from tests.scenarios.running import posix_only
from tests.storage import servers
from tests.storage.reading import check, noise_shards, open_reader, without_page_checksums

pytestmark = posix_only


@pytest.fixture
def folder(tmp_path):
    return noise_shards(tmp_path / "shards", 8, per_shard=4)


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(urls, "_FIRST_PAUSE", 0.001)


def test_passing_faults_are_retried(folder, upload, through_cache, proxy):
    options = {**proxy.options, "config_kwargs": {"read_timeout": 0.3}}
    proxy.faults += [503, "drop"]
    reader = open_reader(upload(folder), **{**through_cache, "storage_options": options})
    proxy.faults += [503, 500, "drop", "cut", "stall", "flip"]
    check(reader)
    assert not proxy.faults


@pytest.mark.parametrize(
    ("fault", "message"),
    [(500, "though it was tried for"), ("drop", "Check the network"), (403, "access was refused")],
)
def test_a_lasting_fault_is_one_clear_error_without_credentials(
    folder, upload, through_cache, proxy, monkeypatch, caplog, fault, message
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(urls, "PATIENCE_SECONDS", 0.05)
    for name in ("botocore", "aiobotocore", "s3fs"):
        logging.getLogger(name).setLevel(logging.NOTSET)
    reader = open_reader(url := upload(folder), **through_cache)
    proxy.lasting_fault = fault
    with pytest.raises(
        StorageError, match=f"{url}/00000.arrow cannot be read.*{message}"
    ) as caught:
        check(reader)
    shown = "".join(traceback.format_exception(caught.value)) + repr(reader.folder.store)
    for secret in (servers.KEY, servers.SECRET, servers.TOKEN):
        assert secret not in shown + caplog.text
    assert "During handling" not in shown
    proxy.lasting_fault = None
    check(reader)


def test_credentials_from_fsspecs_own_configuration_are_cut_too(proxy, monkeypatch):
    monkeypatch.setattr(urls, "PATIENCE_SECONDS", 0.05)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    proxy.lasting_fault = 500
    with pytest.raises(StorageError, match="though it was tried for") as caught:
        open_store(f"s3://{servers.BUCKET}/shards").read("00000.arrow", 0, 10)
    assert servers.TOKEN not in str(caught.value)


def test_what_is_missing_is_named(folder, upload, through_cache):
    (folder / "00001.arrow").unlink()
    url = upload(folder)
    with pytest.raises(FormatError, match=f"{url}/00001.arrow is missing"):
        check(open_reader(url, **through_cache))
    for wrong in (f"{url}-typo", "s3://no-such-bucket/shards"):
        with pytest.raises(FormatError, match=f"{wrong} has no manifest.json"):
            open_reader(wrong, **through_cache)


@pytest.mark.parametrize("has_page_checksums", [False, True])
@pytest.mark.parametrize("per_shard", [4, 1], ids=["same size", "shorter"])
def test_an_object_replaced_mid_run_is_never_mixed_in(
    folder, upload, through_cache, tmp_path, has_page_checksums, per_shard
):
    url = upload(folder if has_page_checksums else without_page_checksums(folder))
    reader = open_reader(url, **through_cache)
    check(reader, [0])
    upload(noise_shards(tmp_path / "other", 4, seed=1, per_shard=per_shard), url)
    check(reader, [0])
    with pytest.raises(FormatError, match=r"00000\.arrow is not the file that the manifest"):
        reader.value("image", 3)


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/a",
        "https://127.0.0.1/a?sig=hunter2",
        "zip::s3://me:hunter2@bucket/a",
    ],
)
def test_a_url_with_credentials_is_refused_without_showing_them(url):
    with pytest.raises(ValueError, match="storage_options") as caught:
        open_store(url)
    assert "hunter2" not in str(caught.value)


def test_a_chained_url_is_refused_and_never_taken_for_a_path():
    with pytest.raises(ValueError, match="Give the last URL alone"):
        open_store("simplecache::s3://bucket/a")


def test_an_object_that_is_gone_already_counts_as_removed(tmp_path):
    store = open_store(f"memory://{tmp_path.name}")
    (tmp_path / "old").write_text("bytes")
    store.upload(tmp_path / "old", "old")
    store.remove("old")
    store.remove("old")
    assert store.names() == []


def test_secrets_are_cut_from_a_clients_words(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "from-environment")
    options = {"connection_string": "AccountName=lab;AccountKey=c2VjcmV0cw==", "project": "brains"}
    text = "brains: c2VjcmV0cw== and from-environment at https://host/a?sig=abc failed"
    assert redacted(text, options) == "brains: *** and *** at https://host/a failed"


def test_urls_are_told_from_paths():
    assert url_of(Path("s3://bucket/mri.shards")) == "s3://bucket/mri.shards"
    assert (
        url_of("abfs://box@lab.dfs.core.windows.net/a") == "abfs://box@lab.dfs.core.windows.net/a"
    )
    assert [url_of(path) for path in ("C://data", "s3/a", "file:///data", "./s3:/a")] == [None] * 4
