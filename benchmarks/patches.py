"""Patches without augmentation, and patches from compressed shards."""

from functools import partial
from unittest import mock

import nibabel
import numpy as np
from torch.utils.data import ConcatDataset

from benchmarks import scans
from benchmarks.harness import Figure, fastest
from benchmarks.loading import PROCESSES
from benchmarks.measuring import WORKERS, files_under, rate, read_through, unreclaimable_mb
from benchmarks.workloads import ours, stock
from shardloader import Augment, RandomPatches, ShardDataset
from shardloader.bench import meter
from shardloader.shards.encodings import cache

BATCH_SIZE, PER_VOLUME = 4, 8
CODECS = {"uncompressed": None, "`--compress`": "zstd", "`--codec lz4`": "lz4"}


def speed(bench):
    """How fast are patches without augmentation?

    Four batches of each loader are checked for having cut image and mask at the same place. Loaders
    that read from memory run at their best number of workers.
    """
    files = scans.generated(bench, "parity", scans.labelled_by_parity, 24)
    arrays = scans.generated(bench, "parity-npy", scans.labelled_by_parity, 24, ".npy")
    contenders = {
        "ShardLoader": (our_patches, scans.converted(bench, files), [None]),
        "DataLoader, memory maps": (from_memory_maps, arrays, PROCESSES),
    }
    if bench.has("monai"):
        contenders["MONAI, `CacheDataset`"] = (partial(with_monai, cached=True), files, PROCESSES)
        contenders["MONAI, `.nii.gz`"] = (partial(with_monai, cached=False), files, PROCESSES[-1:])
    size = bench.side(96)
    trials = {
        name: fastest([partial(trial, make, path, size, count, bench.seconds) for count in counts])
        for name, (make, path, counts) in contenders.items()
    }
    for name, one in bench.compare(trials).items():
        yield {"loader": name, "patches/s": one["rate"], "MB": one["mb"]}


def trial(make, path, size, workers, seconds):
    read_through(path)
    batches = meter.endless(make(path, size, workers))
    for _ in range(4):
        check(next(batches), size)
    return {"rate": rate(batches, seconds), "mb": unreclaimable_mb()}


def check(batch, size):
    if batch["image"].shape[2:] != (size,) * 3 or not (batch["image"] % 2 == batch["mask"]).all():
        raise AssertionError("image and mask are not the same box")


def our_patches(shards, size, workers, augment=None):
    patches = RandomPatches(ShardDataset(shards), size, PER_VOLUME, augment=augment)
    return ours(patches, BATCH_SIZE, workers)


class MemmapPatches:
    def __init__(self, folder, size):
        self.size = size
        self.cases = [
            {name: np.asarray(np.load(path, mmap_mode="c")) for name, path in case.items()}
            for case in scans.pairs(folder)
        ]

    def __len__(self):
        return len(self.cases) * PER_VOLUME

    def __getitem__(self, index):
        case = self.cases[index // PER_VOLUME]
        origin = [np.random.randint(extent - self.size + 1) for extent in case["image"].shape[1:]]
        box = (..., *(slice(at, at + self.size) for at in origin))
        return {name: array[box] for name, array in case.items()}


def from_memory_maps(folder, size, workers):
    return stock(MemmapPatches(folder, size), BATCH_SIZE, workers)


def with_monai(folder, size, workers, cached):
    from monai import data, transforms

    keys, cases = ["image", "mask"], scans.pairs(folder)
    load = transforms.LoadImaged(keys, ensure_channel_first=True, dtype=None)
    steps = transforms.Compose([load, transforms.RandSpatialCropd(keys, (size,) * 3)])
    if cached:  # Cropping changes nothing in place, so the cache need not be copied.
        dataset = data.CacheDataset(cases, steps, progress=False, copy_cache=False)
    else:
        dataset = data.Dataset(cases, steps)
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    return data.DataLoader(ConcatDataset([dataset] * PER_VOLUME), batch_size=BATCH_SIZE, **options)


def compression(bench):
    """What does compression save and cost?

    Sizes are of the whole shard folder. The heads are gzipped at gzip's default level, as most
    tools do. They are z-scored for the speeds, but not for the sizes.
    """
    with mock.patch.object(nibabel.openers.Opener, "default_compresslevel", 6):
        heads = scans.generated(bench, "heads", scans.head, 8)
    sources = {"size, heads": heads}
    if hippocampus := bench.real_scans():
        sources["size, hippocampus"] = hippocampus
    trials = {}
    for name, codec in CODECS.items():
        shards = scans.converted(bench, heads, codec=codec, normalize="zscore")
        trials[name] = partial(decoding_trial, shards, bench.side(128), 2 * bench.seconds)
    for name, one in bench.compare(trials).items():
        row = {"shards": name, "patches/s": one["rate"]}
        for title, source in sources.items():
            shards = scans.converted(bench, source, codec=CODECS[name])
            row[title] = Figure(size_of(shards) / size_of(source, ".gz"))
        yield row


def size_of(folder, ending=""):
    return sum(path.stat().st_size for path in files_under(folder) if path.name.endswith(ending))


def decoding_trial(shards, size, seconds):
    read_through(shards)
    # A real dataset dwarfs the cache of decoded chunks, and this one does not. Workers are forked.
    with mock.patch.object(cache, "DECODED_BYTES", 1 << 20):
        loader = our_patches(shards, size, WORKERS, Augment.nnunet())
        return {"rate": rate(meter.endless(loader), seconds)}
