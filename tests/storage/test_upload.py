"""Converting to a URL, and the commands that take one."""

import errno
import json
import secrets

import numpy as np
import pytest
from click.testing import CliRunner

import shardloader
from shardloader import ShardDataset
from shardloader.cli import main
from shardloader.errors import ShardLoaderError, StorageError
from shardloader.storage.locations import open_store
from tests.builders import Numbered, assert_same
from tests.scenarios.running import posix_only
from tests.storage import servers
from tests.storage.reading import flip_byte, noise_shards

pytestmark = posix_only


@pytest.fixture
def url(proxy, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    return f"s3://{servers.BUCKET}/{secrets.token_hex(4)}"


def add_case(source, number):
    (source / "CN").mkdir(parents=True, exist_ok=True)
    np.save(source / "CN" / f"sub-{number}.npy", np.full((20, 20, 20), number, np.float32))


@pytest.fixture
def convert(tmp_path, url, proxy):
    for number in range(3):
        add_case(tmp_path / "mri", number)

    def convert(output=url, **options):
        storage = {"storage_options": proxy.options} if output == url else {}
        return shardloader.convert(
            tmp_path / "mri", output, jobs=1, shard_size=40_000, **storage, **options
        )

    return convert


def uploaded(proxy):
    return [one.path.rpartition("/")[2] for one in proxy.seen if one.method == "PUT"]


def contents(url, proxy):
    store = open_store(url, storage_options=proxy.options)
    return {name: store.read(name) for name in store.names()}


def run(*arguments):
    return CliRunner().invoke(main.main, arguments, catch_exceptions=False)


def test_an_interrupted_upload_resumes_and_ends_with_the_manifest(convert, url, proxy, tmp_path):
    proxy.faulty, proxy.lasting_fault = "shard-00000", 403
    with pytest.raises(StorageError, match="cannot be written: access was refused"):
        convert()
    assert "manifest.json" not in contents(url, proxy)
    arrived = set(contents(url, proxy))
    proxy.reset()
    summary = convert()
    assert (summary.path, summary.status) == (url, "converted")
    assert uploaded(proxy)[-1] == "manifest.json"
    assert sum(name.startswith("shard-00000") for name in uploaded(proxy)) == 1
    assert arrived and arrived.isdisjoint(uploaded(proxy))
    assert not [*(tmp_path / "here").iterdir(), *(tmp_path / "temporary").iterdir()]
    local = convert(tmp_path / "local")
    assert contents(url, proxy) == {path.name: path.read_bytes() for path in local.path.iterdir()}
    proxy.reset()
    assert convert().status == "unchanged"
    assert not uploaded(proxy) and not proxy.fetched()


def test_shards_that_wait_for_their_upload_are_redone_if_the_source_changes(
    convert, proxy, tmp_path
):
    proxy.faulty, proxy.lasting_fault = "table-", 403
    with pytest.raises(StorageError):
        convert()
    proxy.reset()
    add_case(tmp_path / "mri", 3)
    assert convert().samples == 4


def test_updates_removals_and_overwrites_leave_only_the_new_files(convert, url, proxy, tmp_path):
    def stored():
        data = ShardDataset(url, storage_options=proxy.options, cache=tmp_path / "cache")
        files = contents(url, proxy)
        manifest = json.loads(files.pop("manifest.json"))
        assert set(files) == {one["file"] for one in [*manifest["shards"], manifest["table"]]}
        return [int(sample["image"].max()) for sample in data]

    convert()
    add_case(tmp_path / "mri", 3)
    with pytest.raises(ShardLoaderError, match=f"^{url} already holds a conversion"):
        convert()
    proxy.reset()
    assert convert(update=True, dry_run=True).path == url and not uploaded(proxy)
    assert not [one for one in proxy.seen if one.method == "GET" and "/shard-" in one.path]
    assert convert(update=True).status == "updated"
    assert len(uploaded(proxy)) == 3 and stored() == [0, 1, 2, 3]
    assert run("remove", url, "--subject", "sub-1").exit_code == 0
    assert stored() == [0, 2, 3]
    convert(overwrite=True, to="hdf5")
    assert stored() == [0, 2, 3]


def test_overwrite_mends_a_damaged_object(url, proxy):
    options = {"storage_options": proxy.options}
    summary = shardloader.convert(Numbered(3), url, **options)
    sound = contents(url, proxy)
    shard = next(name for name in sound if name.startswith("shard"))
    servers.put(proxy.upstream_port, f"{url.rpartition('/')[2]}/{shard}", bytes(len(sound[shard])))
    shardloader.convert(Numbered(3), url, overwrite=True, **options)
    assert contents(url, proxy) == sound
    assert_same(ShardDataset(summary, **options)[2]["image"].numpy(), Numbered()[2]["image"])


def test_a_strangers_files_and_a_missing_bucket_are_refused(url, proxy):
    options = {"storage_options": proxy.options, "overwrite": True}
    servers.put(proxy.upstream_port, f"{url.rpartition('/')[2]}/thesis.pdf", b"mine")
    with pytest.raises(ShardLoaderError, match=r"it has 'thesis\.pdf'"):
        shardloader.convert(Numbered(1), url, **options)
    with pytest.raises(StorageError, match="bucket does not exist"):
        shardloader.convert(Numbered(1), "s3://no-such-bucket/a", **options)
    with pytest.raises(ShardLoaderError, match="The source is a URL"):
        shardloader.convert(url, "copy")


def test_inspect_verify_and_bench_take_a_url(url, upload, tmp_path):
    upload(folder := noise_shards(tmp_path / "s", 4, per_shard=2), url)
    assert json.loads(run("inspect", url, "--json").stdout)["path"] == url
    assert "cases need a look" in run("report", url, "-o", tmp_path / "report.html").stdout
    assert run("verify", url).stdout == f"{url}: ok, 4 samples in 2 shards\n"
    bench = run("bench", url, "--workers", "0", "--seconds", "0.01", "--cache", "c", "--json")
    assert json.loads(bench.stdout)["recommended_workers"] == 0
    flip_byte(folder / "00001.arrow", 5000)
    upload(folder, url)
    verdict = run("verify", url)
    assert verdict.exit_code == 1 and f"{url}/00001.arrow has the checksum" in verdict.stderr
    (folder / "00000.arrow").unlink()
    assert "00000.arrow is missing" in run("inspect", upload(folder)).stderr


def test_a_url_gives_its_preprocessing_and_its_samples_to_a_conversion(
    convert, url, proxy, tmp_path
):
    convert(size=(4, 4, 4))
    assert convert("like", preprocess_like=url).fields["image"].shape == (4, 4, 4)
    remote = ShardDataset(url, storage_options=proxy.options, cache=tmp_path / "cache")
    copy = shardloader.convert(remote, "copy")
    assert_same(list(ShardDataset(copy)), list(remote))
    assert copy.source["bare_arrays"]


def test_a_local_folder_may_start_with_a_tilde_or_be_a_file_url(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    convert(staging="~/staging")
    assert (tmp_path / "staging").is_dir()
    with pytest.raises(shardloader.SourceError, match=str(tmp_path / "no.csv")):
        shardloader.convert(tmp_path / "mri", "~/shards", labels="~/no.csv")
    shardloader.convert((tmp_path / "mri").as_uri(), "~/shards", jobs=1)
    assert shardloader.remove((tmp_path / "shards").as_uri(), subjects="sub-1").samples == 2


def test_a_staging_folder_without_locks_is_explained(convert, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(ShardLoaderError, match=r"has no locks\. Give --staging"):
        convert()
