"""One contract for every client that the manual names, each against a server on loopback."""

import logging
import os
import random
import secrets
import socket
import ssl
import traceback
import urllib.error
from importlib.util import find_spec
from typing import NamedTuple

import fsspec.config
import pytest

from shardloader import ShardLoader
from shardloader.errors import FormatError, StorageError
from shardloader.storage import clients, urls
from shardloader.storage.locations import open_store
from tests.builders import assert_same
from tests.scenarios.running import posix_only
from tests.storage import imitations, servers
from tests.storage.reading import check, noise_shards, open_reader, shard_bytes

pytestmark = [posix_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
IMITATIONS = {
    "http": (imitations.WebServer, "aiohttp"),
    "gs": (imitations.Gcs, "gcsfs"),
    "az": (imitations.Azure, "adlfs"),
    "hf": (imitations.Hub, "huggingface_hub"),
}


class Remote(NamedTuple):
    server: servers.Proxy
    url: str
    keywords: dict

    def store(self):
        return open_store(self.url, **self.keywords)

    def reader(self):
        return open_reader(self.url, **self.keywords)


@pytest.fixture
def folder(tmp_path):
    return noise_shards(tmp_path / "shards", 8, per_shard=4)


@pytest.fixture(params=["s3", "http", "gs", "az"])
def remote(request, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_FIRST_PAUSE", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if request.param == "s3":
        url = request.getfixturevalue("upload")(folder)
        yield Remote(
            request.getfixturevalue("proxy"), url, request.getfixturevalue("through_cache")
        )
        return
    imitation, package = IMITATIONS[request.param]
    pytest.importorskip(package)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    if request.param == "gs" and find_spec("grpc"):  # An old gcsfs does without it.
        for name in ("secure_channel", "insecure_channel"):
            monkeypatch.setattr(f"grpc.aio.{name}", lambda *_, **__: os.abort())
    if request.param == "hf":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with imitation() as server:
        server.put_folder(folder, prefix := secrets.token_hex(4))
        keywords = {"storage_options": server.options, "cache": tmp_path / "cache"}
        yield Remote(server, server.url(prefix), keywords)
        server.reset()


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(clients, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(urls, "PATIENCE_SECONDS", 1)


@pytest.mark.parametrize("remote", ["s3", *IMITATIONS], indirect=True)
def test_workers_that_are_forked_after_a_read_fetch_each_byte_once(remote, folder):
    with ShardLoader(remote.url, 2, True, seed=1, num_workers=2, **remote.keywords) as loader:
        loader.dataset[0]
        assert_same(list(loader), list(ShardLoader(folder, 2, True, seed=1, num_workers=0)))
    assert remote.store().read("00000.arrow", 0, 6) == b"ARROW1"  # The parent's client still works.
    sent = sum(one.nbytes for one in remote.server.seen if ".arrow" in one.path)
    assert sent == shard_bytes(folder) + 6


def test_passing_faults_pass_and_draw_no_random_numbers_of_the_users(remote, monkeypatch):
    monkeypatch.setattr(clients, "SILENCE_SECONDS", 0.7)
    remote.server.faults += [503, "drop"]
    reader, state = remote.reader(), random.getstate()
    remote.server.faults += [503, 500, 429, 502, "drop", "cut", "stall", "flip"]
    check(reader)
    assert not remote.server.faults
    assert random.getstate() == state


def test_a_slow_line_is_no_outage(remote, folder, little_patience):
    remote.server.lasting_fault = "slow"
    assert remote.store().read("00000.arrow") == (folder / "00000.arrow").read_bytes()
    assert len(remote.server.requests) == 1


def test_a_silent_server_is_given_up_after_three_attempts(remote, little_patience):
    remote.server.lasting_fault = "stall"
    with pytest.raises(StorageError, match=r"though it was tried for \d+ s .*Check the network"):
        remote.store().read("00000.arrow", 0, 10)
    assert len(remote.server.requests) == 3


@pytest.mark.parametrize("status", [400, 401, 403, 501])
def test_a_lasting_fault_speaks_at_once_in_the_servers_words(remote, status, caplog):
    caplog.set_level(logging.DEBUG)
    for name in ("botocore", "aiobotocore", "s3fs"):
        logging.getLogger(name).setLevel(logging.NOTSET)
    remote.server.lasting_fault = status
    advice = "Check that the credentials" if status in (401, 403) else "Check the URL"
    with pytest.raises(StorageError, match=f"manifest.json.*{servers.REASON}.*{advice}") as caught:
        remote.reader()
    assert len(remote.server.requests) == 1
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not any(secret in shown for secret in (servers.KEY, servers.SECRET, servers.TOKEN))


def test_credentials_that_have_worked_are_fetched_anew(remote):
    reader = remote.reader()
    remote.server.faults += [401, 401]
    check(reader)
    assert not remote.server.faults


@pytest.mark.parametrize("remote", ["s3", *IMITATIONS], indirect=True)
def test_missing_files_and_ranges_are_told_from_faults(remote):
    assert remote.store().read("00000.arrow", 10**7, 10**7 + 9) == b""
    with pytest.raises(FormatError, match=r"has no manifest\.json"):
        open_reader(f"{remote.url}-typo", **remote.keywords)


def test_the_proxy_in_the_environment_is_used(remote, monkeypatch):
    server, prefix = remote.server, remote.url.rpartition("/")[2]
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.port}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        url, options = remote.url, servers.options_for(port)
        if isinstance(server, imitations.WebServer):
            url, options = server.url(prefix, port), server.options_at(port)
        check(open_reader(url, storage_options=options, cache=remote.keywords["cache"]))


@pytest.mark.parametrize(
    "error",
    [socket.gaierror(socket.EAI_NONAME, "unknown"), ssl.SSLCertVerificationError("self-signed")],
)
def test_a_wrong_host_or_certificate_is_not_tried_again(remote, monkeypatch, error):
    attempts = []

    async def connect(*_, **__):
        attempts.append(error)
        raise error

    monkeypatch.setattr("aiohttp.TCPConnector.connect", connect)
    with pytest.raises(StorageError, match="Check the URL"):
        remote.reader()
    assert len(attempts) == 1


@pytest.mark.parametrize("remote", ["s3", "gs"], indirect=True)
def test_only_the_part_that_failed_is_sent_again(remote, tmp_path):
    nbytes = 33 << 20
    with (tmp_path / "large").open("wb") as file:
        file.truncate(nbytes)
    remote.server.faulty = "part"
    remote.server.faults += [None, 503]
    remote.store().upload(tmp_path / "large", "large")
    assert not remote.server.faults
    assert nbytes <= sum(one.sent for one in remote.server.seen) < 1.01 * nbytes


@pytest.mark.parametrize("remote", ["s3", "gs", "az"], indirect=True)
def test_an_upload_that_the_server_stops_reading_is_given_up(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "PART_SECONDS", 1)
    (tmp_path / "large").write_bytes(bytes(12 << 20))
    remote.server.lasting_fault = "deaf"
    with pytest.raises(StorageError, match=r"large cannot be written.*no part arrived in 1 s"):
        remote.store().upload(tmp_path / "large", "large")


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_an_upload_outlasts_a_fault_that_its_client_gives_up_on(remote, folder):
    remote.server.faults += [408, 522]
    remote.store().upload(folder / "00000.arrow", "copy")
    assert remote.store().read("copy") == (folder / "00000.arrow").read_bytes()


def test_an_error_that_the_caller_is_handling_is_no_cause(remote):
    remote.server.faults += ["drop"] * 3
    try:
        raise urllib.error.HTTPError("", 404, "", None, None)
    except urllib.error.HTTPError:
        check(remote.reader())


@pytest.mark.parametrize("remote", ["http"], indirect=True)
@pytest.mark.parametrize("way", ["plain", "nested", "configured"])
def test_options_arrive_in_every_way_that_fsspec_takes_them(remote, tmp_path, monkeypatch, way):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    options, real, sent = (
        {"client_kwargs": {"headers": {"Authorization": "mine"}}},
        remote.server.answer,
        [],
    )
    remote.server.answer = lambda *request: (
        sent.append(request[3]["Authorization"]) or real(*request)
    )
    if way == "configured":
        if "https" not in fsspec.get_filesystem_class("http").protocol:
            pytest.skip("this fsspec has no configuration for HTTP")
        monkeypatch.setitem(fsspec.config.conf, "https", options)
    given = {"plain": options, "nested": {"http": options}, "configured": None}[way]
    open_store(remote.url, storage_options=given).read("manifest.json")
    assert sent == ["mine"]


def test_a_file_system_that_wraps_another_is_read(folder, tmp_path):
    options = {"path": str(folder.parent), "target_protocol": "file"}
    check(open_reader("dir://shards", storage_options=options, cache=tmp_path / "cache"))
