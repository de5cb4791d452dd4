"""Reading from an S3 server that fails in the usual ways."""

import logging
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import fsspec
import fsspec.config
import pytest

from shardloader import ShardLoader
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


@pytest.fixture
def key_service(proxy, tmp_path, monkeypatch):
    """Hands out keys as a machine's role does, but fails once for each file in this folder."""
    (failures := tmp_path / "failures").mkdir()
    keys = f'{{"Version": 1, "AccessKeyId": "{servers.KEY}", "SecretAccessKey": "dummy"}}'
    (tmp_path / "keys.sh").write_text(
        f'for one in {failures}/*; do rm "$one" 2>/dev/null && echo Throttled >&2 && exit 1; done\n'
        f"echo '{keys}'"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/keys.sh\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.options["endpoint_url"]})
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return failures


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_outage_of_the_credential_service_ends_no_training(
    folder, upload, key_service, tmp_path
):
    (key_service / "0").touch()
    with pytest.raises(StorageError, match=r"Throttled.*Check that the credentials"):
        ShardLoader(url := upload(folder), cache=tmp_path / "cache")
    with ShardLoader(url, 2, num_workers=2, cache=tmp_path / "cache") as loader:
        for number in range(4):
            (key_service / str(number)).touch()
        assert sum(len(batch["image"]) for batch in loader) == 8
    assert len(list(key_service.iterdir())) < 4


READ = """
import sys, threading, numpy
from tests.storage.reading import check, open_reader
reader = open_reader(sys.argv[1], cache=sys.argv[2])
"""


def test_a_thread_that_outlives_the_main_thread_still_reads(folder, tmp_path):
    late = "threading.main_thread().join(), check(reader, at_once=8), print('read')"
    program = f"{READ}threading.Thread(target=lambda: ({late})).start()"
    command = [sys.executable, "-c", program, folder, tmp_path / "cache"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "read\n" and done.stderr.count("one request at a time") == 1


def test_ctrl_c_does_not_wait_for_a_silent_server(folder, upload, proxy, tmp_path):
    """Its requests would never time out, so the test would."""
    proxy.faulty, proxy.lasting_fault = ".arrow", "stall"
    for_ever = "import shardloader.storage.clients as c; c.SILENCE_SECONDS = 1e6"
    program = f"{for_ever}{READ}check(reader, at_once=8)"
    job = subprocess.Popen([sys.executable, "-c", program, upload(folder), tmp_path / "cache"])
    while job.poll() is None and sum(".arrow" in path for path in proxy.requests) < 2:
        time.sleep(0.05)
    job.send_signal(signal.SIGINT)
    assert job.wait() == -signal.SIGINT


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


def test_a_roles_keys_are_cut_and_the_servers_reason_is_not():
    token, path = (
        "IQoJb3JpZ2luX2VjEPr" + "aB3/" * 20,
        "bucket/my-study-2026/shard-00000-0a1b2c3d.arrow",
    )
    text = f"The token {token} of ASIA{'Q' * 16} has expired for {path}. Signature=abc, more"
    assert redacted(text, {}) == f"The token *** of *** has expired for {path}. Signature=***"


def test_urls_are_told_from_paths():
    assert url_of(Path("s3://bucket/mri.shards")) == "s3://bucket/mri.shards"
    assert (
        url_of("abfs://box@lab.dfs.core.windows.net/a") == "abfs://box@lab.dfs.core.windows.net/a"
    )
    assert [url_of(path) for path in ("C://data", "s3/a", "file:///data", "./s3:/a")] == [None] * 4
