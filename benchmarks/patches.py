"""96-cubed patches of BraTS-sized volumes, against memory maps and MONAI."""

import time
import warnings
from importlib.util import find_spec

import nibabel
import numpy as np
import torch

import shardloader
from benchmarks.cold import cold_epoch
from benchmarks.contenders import PROCESSES, stock
from benchmarks.harness import (
    interleaved,
    isolated,
    median,
    on_every_core,
    table,
    touch,
    with_spread,
)
from benchmarks.workloads import DATA, warm
from shardloader import RandomPatches, ShardDataset, ShardLoader
from shardloader.bench import meter

EXTENT, SIZE, BATCH_SIZE, PER_VOLUME = (240, 240, 155), 96, 4, 8
PATCH_BYTES = SIZE**3 * 3
OURS = "ShardLoader, defaults"


def generate(count):
    """Noisy heads in empty space. A voxel's value modulo 2 is its label, to check boxes by."""
    root = DATA / f"patches-{count}"
    if not (root / "shards" / "manifest.json").exists():
        axes = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in EXTENT)]
        radius = sum(axis**2 for axis in axes)
        for index in range(count):
            mask = (radius < 0.1 + index % 5 / 50).astype(np.uint8)
            noise = np.random.default_rng(index).integers(200, 260, EXTENT, np.int16)
            image = (radius < 0.6) * noise * 2 + mask
            for folder, array in (("imagesTr", image), ("labelsTr", mask)):
                for form in ("nifti", "npy"):
                    (root / form / folder).mkdir(parents=True, exist_ok=True)
                nibabel.Nifti1Image(array, np.eye(4)).to_filename(
                    root / "nifti" / folder / f"{index}.nii.gz"
                )
                np.save(root / "npy" / folder / f"{index}.npy", array[np.newaxis])
        shardloader.convert(root / "nifti", root / "shards")
    return root


def pairs(folder):
    images = sorted((folder / "imagesTr").iterdir())
    return [{"image": path, "mask": folder / "labelsTr" / path.name} for path in images]


class MemmapPatches:
    def __init__(self, folder):
        self.cases = [
            {name: np.asarray(np.load(path, mmap_mode="c")) for name, path in case.items()}
            for case in pairs(folder)
        ]

    def __len__(self):
        return len(self.cases) * PER_VOLUME

    def __getitem__(self, index):
        origin = [np.random.randint(extent - SIZE + 1) for extent in EXTENT]
        box = (..., *(slice(at, at + SIZE) for at in origin))
        return {name: array[box] for name, array in self.cases[index // PER_VOLUME].items()}


def ours(path, workers):
    patches = RandomPatches(ShardDataset(path), SIZE, PER_VOLUME)
    return ShardLoader(patches, BATCH_SIZE, shuffle=True, num_workers=workers)


def memory_maps(path, workers):
    return stock(MemmapPatches(path), BATCH_SIZE, workers)


def with_monai(path, workers, cached):
    from monai import data, transforms

    keys = ["image", "mask"]
    load = transforms.LoadImaged(keys, ensure_channel_first=True, dtype=None)
    steps = transforms.Compose([load, transforms.RandSpatialCropd(keys, (SIZE,) * 3)])
    if cached:  # Cropping changes nothing in place, so the cache need not be copied.
        dataset = data.CacheDataset(pairs(path), steps, progress=False, copy_cache=False)
    else:
        dataset = data.Dataset(pairs(path), steps)
    repeated = torch.utils.data.ConcatDataset([dataset] * PER_VOLUME)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return data.DataLoader(repeated, batch_size=BATCH_SIZE, shuffle=True, **options)


def trial(make, path, workers, seconds, *options):
    warnings.simplefilter("ignore")
    warm(path)
    batches = meter.endless(make(path, workers, *options))
    for batch in (next(batches) for _ in range(4)):
        if (
            batch["image"].shape[2:] != (SIZE,) * 3
            or not (batch["image"] % 2 == batch["mask"]).all()
        ):
            raise AssertionError("image and mask are not the same box")
    meter.measure_speed(batches, touch, seconds)  # Each process first has to fault its pages in.
    rate = meter.measure_speed(batches, touch, seconds).rate
    return {"rate": rate, "unreclaimable": meter.memory_now().unreclaimable}


def copy_boxes(path, seconds, seed):
    np.random.seed(seed)
    patches = MemmapPatches(path)
    ring = [{name: box.copy() for name, box in patches[0].items()} for _ in range(3 * BATCH_SIZE)]
    for _ in ("warm", "timed"):
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            for name, box in patches[np.random.randint(len(patches))].items():
                row = f"V{SIZE * box.itemsize}"
                ring[count % len(ring)][name].view(row)[...] = box.view(row)
            count += 1
    return count / (time.perf_counter() - start)


def limit(path, seconds):
    """Each core copies boxes into its own three batches, as in the ring, and delivers nothing."""
    warm(path)
    return {"rate": on_every_core(copy_boxes, path, seconds)}


def cold(path):
    """One patch from each volume, so that nothing is found in the cache."""
    source = RandomPatches(ShardDataset(path), SIZE)
    evicted = cold_epoch(source, path, BATCH_SIZE, PATCH_BYTES)
    return {"rate": evicted["samples_per_second"], **evicted}


def run(effort):
    count = max(int(48 * effort.scale), 4)
    root, fewer = generate(count), generate(max(count // 4, 4))
    contenders = {"stock, open memory maps": (memory_maps, root / "npy")}
    if find_spec("monai"):
        contenders["MONAI CacheDataset"] = (with_monai, root / "nifti", True)
        contenders["MONAI on .nii.gz"] = (with_monai, root / "nifti", False)
    trials = {
        OURS: (trial, ours, root / "shards", None, effort.seconds),
        "ShardLoader, a quarter of the volumes": (
            trial,
            ours,
            fewer / "shards",
            None,
            effort.seconds,
        ),
    }
    for name, (make, path, *options) in contenders.items():
        calls = [(trial, make, path, workers, effort.seconds, *options) for workers in PROCESSES]
        best = max(calls, key=lambda call: isolated(*call)["rate"])
        trials[f"{name}, {best[3]} workers"] = best
    trials["bare copy, ring-sized buffers"] = (limit, root / "npy", effort.seconds)
    results = interleaved(trials, effort.repeats)
    return results | interleaved({"ShardLoader, cold": (cold, root / "shards")}, effort.repeats)


def report(results):
    rate = median(results[OURS]["rate"])
    rows = [
        [
            name,
            with_spread(one["rate"]),
            "" if name.startswith("ShardLoader") else f"{rate / median(one['rate']):.2f}x",
            f"{median(one['unreclaimable']) / 1e6:.0f} MB" if "unreclaimable" in one else "",
        ]
        for name, one in results.items()
    ]
    rows += [] if find_spec("monai") else [["MONAI", "not run", "", ""]]
    read = median(results["ShardLoader, cold"]["read_ratio"]) * PATCH_BYTES
    return (
        table(["loader", "patches/s", "ShardLoader is", "unreclaimable memory"], rows)
        + f"\nCold, a patch of {PATCH_BYTES / 1e6:.2f} MB reads {read / 1e6:.2f} MB from disk.\n"
    )
