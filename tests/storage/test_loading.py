"""The loader on remote shards gives what it gives on a local copy."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset

from shardloader import (
    Augment,
    GridPatches,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Slices,
    convert,
)
from shardloader.errors import FormatError, StorageError
from shardloader.storage.cache import Prefetcher
from tests.builders import Numbered, assert_same, write_shards
from tests.scenarios.running import posix_only
from tests.shards.cohorts import cohort
from tests.storage import servers
from tests.storage.reading import noise_shards, shard_bytes

pytestmark = posix_only
FIXTURES = Path(__file__).parents[1] / "fixtures" / "shards-v1"


def scans(count=4):
    rng = np.random.default_rng(0)
    shapes = [(1, 40 + index, 48, 48) for index in range(count)]
    return [
        {
            "key": f"case{index}",
            "image": rng.integers(1, 4000, shape, np.int16),
            "mask": rng.integers(1, 3, shape, np.uint8),
            "affine": np.eye(4),
        }
        for index, shape in enumerate(shapes)
    ]


def epoch(source, batch_size=2, shuffle=True, **options):
    with ShardLoader(
        source, batch_size, shuffle, **{"seed": 1, "num_workers": 0, **options}
    ) as loader:
        return list(loader)


@pytest.fixture
def prompt_prefetching(monkeypatch):
    """Each call ends before the batch goes on, so that nothing depends on the timing of threads."""

    def submit(_, call):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call)

    monkeypatch.setattr(Prefetcher, "submit", submit)


def unchanged(sample):
    return sample


VIEWS = {
    "whole": lambda data: data,
    "random patches": lambda data: RandomPatches(data, 12, per_volume=2),
    "grid": lambda data: GridPatches(data, 32),
    "slices": lambda data: Subset(Slices(data, axis=0, context=1), range(0, 160, 19)),
    "augmented": lambda data: RandomPatches(data, 12, augment=Augment(flip=(0,))),
}


@pytest.mark.parametrize(
    ("container", "codec", "cache_size"),
    [("arrow", None, "1MB"), ("hdf5", None, "10MB"), ("arrow", "lz4", "1MB")],
)
def test_every_view_is_the_same_through_the_cache(tmp_path, container, codec, cache_size):
    folder = write_shards(tmp_path / "s", scans(), container, per_shard=3, codec=codec)
    for name, view in VIEWS.items():
        cached = ShardDataset(folder, cache=tmp_path / name, cache_size=cache_size)
        assert_same(epoch(view(cached)), epoch(view(ShardDataset(folder))))
    cached = {"cache": tmp_path / "transformed", "cache_size": cache_size}
    assert_same(epoch(folder, transform=unchanged, **cached), epoch(folder))


def test_pictures_and_foreground_patches_are_the_same_through_the_cache(tmp_path):
    rng, photos = np.random.default_rng(0), tmp_path / "photos" / "cats"
    photos.mkdir(parents=True)
    for number in range(4):
        pixels = rng.integers(0, 256, (300 + number, 400, 3), np.uint8)
        Image.fromarray(pixels).save(photos / f"{number}.jpg")
    views = [
        (convert(photos.parent, tmp_path / "p", compress=True, jobs=1), VIEWS["whole"]),
        (convert(scans(), tmp_path / "s"), lambda data: RandomPatches(data, 12, foreground=1)),
    ]
    for folder, view in views:
        cached = ShardDataset(folder, cache=tmp_path / "cache", cache_size="1MB")
        assert_same(epoch(view(cached)), epoch(view(ShardDataset(folder))))


def test_forked_workers_read_a_bucket_and_fetch_each_byte_once(
    tmp_path, upload, through_cache, proxy
):
    folder = noise_shards(tmp_path / "s")
    url = upload(folder)
    with ShardLoader(url, 4, True, seed=1, num_workers=2, **through_cache) as loader:
        assert_same(list(loader), epoch(folder, 4))
        list(loader)
        stats, shown = loader.stats(), json.dumps(loader.state_dict()) + repr(loader.dataset)
    assert sum(one.nbytes for one in proxy.fetched()) == shard_bytes(folder)
    assert stats.fetched_bytes == shard_bytes(folder) and stats.fetch_seconds > 0
    assert "fetching" in str(stats) and servers.SECRET not in shown
    ShardLoader(folder, 4, True).load_state_dict(loader.state_dict())


@pytest.mark.usefixtures("prompt_prefetching")
def test_a_second_job_fetches_only_the_manifest(tmp_path, upload, through_cache, proxy):
    url = upload(folder := cohort(tmp_path / "s"))
    data = ShardDataset(url, split="train", **through_cache)
    assert data.table == ShardDataset(folder, split="train").table
    assert_same(epoch(data.fold(0)[1]), epoch(ShardDataset(folder, split="train").fold(0)[1]))
    epoch(pickle.loads(pickle.dumps(data)))
    proxy.reset()
    assert_same(epoch(url, split="train", **through_cache), epoch(folder, split="train"))
    assert [one.path.rpartition("/")[2] for one in proxy.fetched("")] == ["manifest.json"]


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_the_first_releases_shards_load_from_a_bucket(container, upload, through_cache):
    local = ShardDataset(FIXTURES / container, split="train")
    remote = ShardDataset(upload(FIXTURES / container), split="train", **through_cache)
    assert_same(list(remote), list(local))


def test_a_missing_object_is_never_skipped(tmp_path, upload, through_cache):
    (noise_shards(tmp_path / "s") / "00001.arrow").unlink()
    with pytest.raises(FormatError, match=r"00001\.arrow is missing"):
        epoch(upload(tmp_path / "s"), on_error="skip", **through_cache)


@pytest.mark.parametrize("width", [2, 20_000])
def test_an_outage_is_waited_out_only_once(tmp_path, monkeypatch, width):
    tries = []

    def unreachable(*_):
        tries.append(threading.current_thread())
        raise StorageError("The server is away.")

    folder = write_shards(tmp_path / "s", list(Numbered(width=width)))
    loader = ShardLoader(folder, 4, num_workers=0, on_error="skip", cache=tmp_path / "cache")
    monkeypatch.setattr("shardloader.storage.cache.files.fetch", unreachable)
    with pytest.raises(StorageError, match="is away"):
        next(iter(loader))
    assert tries.count(threading.current_thread()) == 1


@pytest.mark.usefixtures("prompt_prefetching")
def test_batches_are_fetched_before_they_are_asked_for(tmp_path):
    folder = write_shards(tmp_path / "s", list(Numbered(40, 100_000)))
    loader = ShardLoader(folder, 1, True, seed=1, num_workers=0, cache=tmp_path / "cache")
    batches, waited = iter(loader), []
    for _ in range(12):
        next(batches)
        waited.append(loader.stats().fetch_seconds)
    assert waited[0] == waited[-1] > 0
    assert loader.stats().fetched_bytes < shard_bytes(folder)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """16 MB of small samples."""
    rows = np.random.default_rng(0).integers(0, 256, (2000, 8000), np.uint8)
    samples = [{"image": row, "label": index} for index, row in enumerate(rows)]
    return write_shards(tmp_path_factory.mktemp("small") / "s", samples, per_shard=250)


def labels(batches):
    return [label for batch in batches for label in batch["label"].tolist()]


@pytest.mark.usefixtures("prompt_prefetching")
def test_blocks_read_each_byte_about_once_through_a_small_cache(small, tmp_path):
    fetched, cached = {}, {"cache": tmp_path, "cache_size": "5MB", "fields": ["image"]}
    for shuffle in (True, "blocks"):
        loader = ShardLoader(small, 50, shuffle, seed=1, num_workers=0, **cached)
        batches = [
            batch for batch, _ in zip(loader, range(40 if shuffle == "blocks" else 4), strict=False)
        ]
        fetched[shuffle] = loader.stats().fetched_bytes / (len(batches) * 50 * 8000)
    assert_same(batches, epoch(small, 50, "blocks", fields=["image"]))
    assert fetched["blocks"] < 1.4 and fetched[True] > 5


def test_blocks_keep_ranks_apart_and_resume_on_any_number_of_them(small):
    def loader(**ranks):
        return ShardLoader(small, 25, "blocks", seed=3, num_workers=0, fields=["label"], **ranks)

    whole = labels(loader())
    assert sorted(whole) == list(range(2000)) != whole
    first = loader(rank=0, world_size=4)
    batches = iter(first)
    assert labels([next(batches), next(batches)]) == whole[:25] + whole[100:125]
    resumed = [loader(rank=rank, world_size=2) for rank in range(2)]
    for one in resumed:
        one.load_state_dict(first.state_dict())
    assert labels(batch for step in zip(*resumed, strict=True) for batch in step) == whole[200:]
    with pytest.raises(ValueError, match="shuffled in blocks"):
        ShardLoader(small, 25, True).load_state_dict(first.state_dict())


def test_blocks_follow_the_stored_order_under_a_shuffled_subset(small):
    data, scrambled = (
        ShardDataset(small, fields=["label"]),
        np.random.default_rng(0).permutation(2000),
    )
    assert labels(epoch(Subset(data, scrambled), 50, "blocks")) == labels(epoch(data, 50, "blocks"))


def test_blocks_need_shards_and_exclude_weights(small):
    with pytest.raises(ValueError, match="Use shuffle=True"):
        ShardLoader(Numbered(), shuffle="blocks")
    with pytest.raises(ValueError, match="excludes shuffle='blocks'"):
        ShardLoader(small, shuffle="blocks", weights=np.ones(2000))
    with pytest.warns(UserWarning, match="counts as True"):
        ShardLoader(small, shuffle="block")
