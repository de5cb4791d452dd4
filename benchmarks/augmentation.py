"""Augmented patches of 3D scans, against other libraries."""

from functools import partial

import nibabel
import numpy as np

from benchmarks import augmentation_peers as peers
from benchmarks import scans
from benchmarks.measuring import WORKERS, rate, read_through, unreclaimable_mb
from benchmarks.workloads import ours, stock
from shardloader import Augment, RandomPatches, ShardDataset

SIZE, BATCH_SIZE = 128, 2
ENDLESS = 10_000  # Patches from each volume, so that no timing crosses the end of an epoch.
NNUNET_PATCHES = 128  # The least that are timed. Its costly steps are rare, so a mean needs many.

# The title, the channels, our steps, and each peer's name, package and maker of patches.
NNUNET = [("nnU-Net", "batchgeneratorsv2", peers.nnunet)]
RECIPES = [
    ("nnU-Net's, 1 channel", 1, Augment.nnunet(), NNUNET),
    ("nnU-Net's, 4 channels", 4, Augment.nnunet(), NNUNET),
    (
        "turn and zoom",
        1,
        Augment(rotate=peers.DEGREES, scale=peers.ZOOMS),
        [("MONAI", "monai", peers.monai_affine), ("TorchIO", "torchio", peers.torchio_affine)],
    ),
    (
        "flip and noise",
        1,
        Augment(flip=True, noise=(peers.NOISE, peers.NOISE)),
        [("medrs", "medrs", peers.medrs_crops)],
    ),
]


def speed(bench):
    """How fast are augmented patches?

    The first batch of each loader is checked for its size and its mask's values. Memory is read
    at the end of the timing. `augmentation_peers` says how the other libraries are used.
    """
    size = bench.side(SIZE)
    for steps, channels, augment, others in RECIPES:
        files, shards = tumours(bench, channels)
        loaders = {"ShardLoader": partial(our_patches, shards, size, augment)}
        for name, package, make in others:
            if bench.has(package):
                volumes = partial(on_disk, files) if name == "medrs" else partial(in_memory, shards)
                loaders[name] = partial(peer_patches, volumes, make, size)
        least = bench.count(NNUNET_PATCHES, least=1) if others is NNUNET else 1
        effort = (size, 2 * bench.seconds, least)
        found = bench.compare({name: partial(trial, one, *effort) for name, one in loaders.items()})
        for name, one in found.items():
            gain = found["ShardLoader"]["rate"] / one["rate"]
            yield {
                "steps": steps,
                "loader": name,
                "patches/s": one["rate"],
                "our gain": None if name == "ShardLoader" else gain,
                "MB": one["mb"],
            }


def tumours(bench, channels):
    """Eight scans, as uncompressed NIfTI files and as shards."""
    make = partial(scans.tumour, channels=channels)
    files = scans.generated(bench, f"tumours-{channels}", make, 8, ".nii")
    return files, scans.converted(bench, files)


def our_patches(shards, size, augment, workers=WORKERS, **options):
    read_through(shards)
    patches = RandomPatches(ShardDataset(shards), size, ENDLESS, augment=augment)
    return ours(patches, BATCH_SIZE, workers, **options)


def peer_patches(volumes, make, size, workers=WORKERS, **options):
    patches = peers.Patches(volumes(), make(size), ENDLESS)
    return stock(patches, BATCH_SIZE, workers, **options)


def in_memory(shards):
    return [(case["image"], case["mask"]) for case in ShardDataset(shards)]


def on_disk(files):
    read_through(files)
    cases = scans.pairs(files)
    return [[(path, nibabel.load(path).shape) for path in case.values()] for case in cases]


def trial(make_loader, size, seconds, least):
    batches = iter(make_loader())
    check(next(batches), size)
    return {"rate": rate(batches, seconds, least), "mb": unreclaimable_mb()}


def check(batch, size):
    if not batch["image"].shape[2:] == batch["mask"].shape[2:] == (size,) * 3:
        raise AssertionError("the patches have the wrong size")
    if not set(np.unique(batch["mask"])) <= {0, 1, 2, 3}:
        raise AssertionError("the mask has gained values")
