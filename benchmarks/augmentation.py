"""Augmented patches of BraTS-sized volumes against other libraries, and the cost of slices.

python -m benchmarks.augmentation [--seconds 8] [--only nnunet slices] [--json results.json]

Every loader has two workers. The peers come from `make peers`.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import nibabel
import numpy as np
import psutil
from torch.utils.data import DataLoader

import shardloader
from benchmarks import augmentation_peers as peers
from benchmarks.harness import isolated, rounded, table, touch
from benchmarks.workloads import DATA, evict, warm
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader, Slices
from shardloader.bench import meter

EXTENT, SIZE, BATCH_SIZE, SLICES_A_BATCH, WORKERS = (240, 240, 155), 128, 2, 32, 2
ENDLESS = 10_000  # Patches from each volume, so that no timing crosses the end of an epoch.
NNUNET_PATCHES = 500  # Its costly steps are rare, so its mean needs many.
AFFINE = Augment(rotate=peers.DEGREES, scale=peers.ZOOMS)

# For each comparison: its title, the channels, our steps, and the peers by name.
COMPARISONS = {
    "nnunet": ("nnU-Net's recipe, 1 channel", 1, Augment.nnunet(), {"nnU-Net": peers.nnunet}),
    "nnunet4": ("nnU-Net's recipe, 4 channels", 4, Augment.nnunet(), {"nnU-Net": peers.nnunet}),
    "affine": (
        "turn and zoom",
        1,
        AFFINE,
        {"MONAI RandAffined": peers.monai_affine, "TorchIO RandomAffine": peers.torchio_affine},
    ),
    "elastic": (
        "elastic deformation",
        1,
        Augment(elastic=(peers.SHIFT, peers.SHIFT)),
        {"MONAI Rand3DElasticd": peers.monai_elastic, "TorchIO": peers.torchio_elastic},
    ),
    "noise": (
        "crop, flip and noise",
        1,
        Augment(flip=True, noise=(peers.NOISE, peers.NOISE)),
        {"medrs": peers.medrs_crops},
    ),
}
PARTS = (*COMPARISONS, "start", "slices")


def generate(count, channels, extent):
    """Noisy float32 heads with a tumour of three nested classes, as .nii files and as shards."""
    root = DATA / f"augmentation-{count}x{channels}x{extent[0]}"
    if not (root / "shards" / "manifest.json").exists():
        axes = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in extent)]
        radius = sum(axis**2 for axis in axes)
        mask = sum(radius < limit for limit in (0.02, 0.05, 0.1)).astype(np.uint8)
        for index in range(count):
            noise = np.random.default_rng(index).standard_normal((*extent, channels), np.float32)
            image = np.squeeze(noise * (radius < 0.6)[..., None] + mask[..., None])
            for folder, array in (("imagesTr", image), ("labelsTr", mask)):
                path = root / "nifti" / folder / f"{index}.nii"
                path.parent.mkdir(parents=True, exist_ok=True)
                nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)
        shardloader.convert(root / "nifti", root / "shards")
    return root


def cpu_seconds():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def timed(batches, seconds, least=1):
    """Whole rounds of the workers count, since a peer's batch can take seconds."""
    samples, cpu, start = 0, cpu_seconds(), time.perf_counter()
    while samples < least or time.perf_counter() - start < seconds:
        samples += sum(touch(next(batches)) for _ in range(WORKERS))
    rate = samples / (time.perf_counter() - start)
    return {"rate": rate, "cpu_ms": (cpu_seconds() - cpu) / samples * 1e3}


def measure(loader, size, seconds, least):
    batches = iter(loader)
    first = next(batches)
    if not first["image"].shape[2:] == first["mask"].shape[2:] == (size,) * 3:
        raise AssertionError("the patches have the wrong size")
    if not set(np.unique(first["mask"])) <= {0, 1, 2, 3}:
        raise AssertionError("the mask has gained values")
    del first
    next(batches)
    time_before = time.perf_counter()
    early = meter.memory_now().unreclaimable
    # Reading the memory is slow, and the workers got ahead meanwhile. Those batches do not count.
    while time.perf_counter() - time_before < seconds / 4:
        next(batches)
    return timed(batches, seconds, least) | {
        "early": early,
        "late": meter.memory_now().unreclaimable,
    }


def our_loader(root, size, augment, **options):
    patches = RandomPatches(ShardDataset(root / "shards"), size, ENDLESS, augment=augment)
    return ShardLoader(patches, BATCH_SIZE, shuffle=True, num_workers=WORKERS, **options)


def ours(root, size, augment, *effort):
    warm(root / "shards")
    return measure(our_loader(root, size, augment), size, *effort)


def peer(root, size, make, *effort):
    warnings.simplefilter("ignore")
    try:
        make_patch = make(size)
    except ImportError as error:
        return {"missing": error.name}
    if make is peers.medrs_crops:
        warm(root / "nifti")
        images = sorted((root / "nifti" / "imagesTr").iterdir())
        paths = [(path, root / "nifti" / "labelsTr" / path.name) for path in images]
        volumes = [[(path, nibabel.load(path).shape) for path in pair] for pair in paths]
    else:
        volumes = [(case["image"], case["mask"]) for case in ShardDataset(root / "shards")]
    patches = peers.PatchesInMemory(volumes, make_patch, ENDLESS * len(volumes))
    options = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
    return measure(DataLoader(patches, BATCH_SIZE, True, **options), size, *effort)


def first_batch(root, size, method, temporary):
    """Seconds from making the dataset. `temporary` is where the compiled kernels are cached."""
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    start = time.perf_counter()
    next(iter(our_loader(root, size, Augment.nnunet(), multiprocessing_context=method)))
    return time.perf_counter() - start


def start_up(root, size):
    seconds = {}
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with tempfile.TemporaryDirectory() as temporary:
            for state in ("compiling", "cached"):
                seconds[f"{method}, {state}"] = isolated(first_batch, root, size, method, temporary)
    return dict(sorted(seconds.items()))


def slices(root, seconds):
    """Microseconds a slice in shuffled passes: the first from disk, and then from memory."""
    costs = {}
    for name, options in {
        "axis 0": {"axis": 0},
        "axis 2": {"axis": 2},
        "axis 2, per_read=1": {"axis": 2, "per_read": 1},
        "axis 2, per_read=32": {"axis": 2, "per_read": 32},
    }.items():
        costs[name] = isolated(slice_costs, root / "shards", options, seconds)
    return costs


def slice_costs(path, options, seconds):
    loader = ShardLoader(Slices(ShardDataset(path), **options), SLICES_A_BATCH, True)
    if hasattr(os, "posix_fadvise"):
        evict(path)
    start = time.perf_counter()
    cold = 1e6 / sum(map(touch, loader)) * (time.perf_counter() - start)
    batches = meter.endless(loader)
    voxels = next(batches)["image"][0].numel()
    speed = timed(batches, seconds)
    return {
        "cold": cold,
        "warm": 1e6 / speed["rate"],
        "cpu": speed["cpu_ms"] * 1e3,
        "voxels": voxels,
    }


def run(parts, seconds, count, scale):
    extent, size = tuple(round(length * scale) for length in EXTENT), round(SIZE * scale)
    results = {}
    for part in parts:
        if part == "start":
            results[part] = start_up(generate(count, 1, extent), size)
        elif part == "slices":
            results[part] = slices(generate(count, 1, extent), min(seconds, 1))
        else:
            _, channels, augment, others = COMPARISONS[part]
            root = generate(count, channels, extent)
            effort = seconds, NNUNET_PATCHES if part.startswith("nnunet") else 1
            results[part] = {"ShardLoader": isolated(ours, root, size, augment, *effort)}
            for name, make in others.items():
                results[part][name] = isolated(peer, root, size, make, *effort)
    return results


def report(results):
    rows, tables = [], []
    for part in (part for part in COMPARISONS if part in results):
        our_rate = results[part]["ShardLoader"]["rate"]
        for name, one in results[part].items():
            cells = [f"not run: {one.get('missing')} is not installed", "", "", ""]
            if "rate" in one:
                ratio = "" if name == "ShardLoader" else f"{our_rate / one['rate']:.1f}x"
                memory = f"{one['early'] / 1e6:.0f}, {one['late'] / 1e6:.0f}"
                cells = [rounded(one["rate"]), rounded(one["cpu_ms"]), ratio, memory]
            rows.append([COMPARISONS[part][0], name, *cells])
    if rows:
        titles = ["steps", "loader", "patches/s", "CPU ms a patch", "ShardLoader is"]
        tables.append(table([*titles, "unreclaimable MB at start, end"], rows))
    if "start" in results:
        rows = [[name, f"{seconds:.1f}"] for name, seconds in results["start"].items()]
        tables.append(table(["workers and kernels", "seconds to the first batch"], rows))
    if costs := results.get("slices"):
        figures = ("warm", "cpu", "cold")
        rows = [
            [name, f"{one['voxels']:,}"]
            + [f"{rounded(one[f])} ({one[f] / costs['axis 0'][f]:.1f}x)" for f in figures]
            for name, one in costs.items()
        ]
        tables.append(table(["slices", "voxels", "µs each", "CPU µs each", "µs each, cold"], rows))
    return "\n".join(tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.augmentation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=8, help="of each timing, at least")
    parser.add_argument("--volumes", type=int, default=16)
    parser.add_argument("--scale", type=float, default=1, help="of the volumes' and patches' sides")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    figures = run(arguments.only, arguments.seconds, arguments.volumes, arguments.scale)
    print(report(figures))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))
