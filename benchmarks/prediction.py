"""Stitching and saving: peak memory for many classes, and the Dice that resampling costs.

python -m benchmarks.prediction memory
python -m benchmarks.prediction accuracy Task04_Hippocampus
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks.harness import isolated, machine, table
from shardloader import GridPatches, ShardDataset, ShardLoader, Stitcher, convert, save_nifti

EXTENT, VOXEL, CLASSES, SIZE = (512, 512, 300), (0.8, 0.8, 1.5), 100, 128
# The stored spacing, the overlap, and the type of the Stitcher.
RUNS = [(None, 0.5, "float16"), (None, 0.25, "float16"), (1.5, 0.5, "float16")]


def organs():
    """Boxes of 40 voxels, each of one class."""
    x, y, z = np.ix_(*(np.arange(length, dtype=np.int16) // 40 for length in EXTENT))
    return ((x * 7 + y * 3 + z * 11) % CLASSES).astype(np.uint8)


def write_ct(folder, spacing):
    sample = {"key": "ct", "image": organs()[None], "affine": np.diag([*VOXEL, 1])}
    convert([{**sample, "mask": sample["image"]}], folder, spacing=spacing)


def stitch(folder, overlap, dtype):
    """The model's float32 output for one patch, 0.84 GB, counts towards the peak."""
    grid = GridPatches(ShardDataset(folder), SIZE, overlap)
    stitcher = Stitcher(grid, dtype=getattr(torch, dtype), argmax=True, save_to=folder)
    scores, seconds = torch.empty(1, CLASSES, SIZE, SIZE, SIZE), 0
    for batch in ShardLoader(grid, 1, num_workers=0):
        scores.zero_().scatter_(1, batch["mask"].long(), 1)
        start = time.process_time()
        stitcher.add(batch, scores)
        seconds += time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    del scores
    right = (np.asarray(nibabel.load(folder / "ct.nii.gz").dataobj) == organs()).mean()
    return f"{peak / 1e9:.2f} GB", f"{seconds:.0f} s", f"{right:.1%}"


def memory(root):
    for spacing, overlap, dtype in RUNS:
        if not (folder := root / str(spacing)).exists():
            isolated(write_ct, folder, spacing)
        yield [spacing or "as scanned", overlap, dtype, *isolated(stitch, folder, overlap, dtype)]


def dice(path, truth):
    found = np.asarray(nibabel.load(path).dataobj)
    pairs = [(found == label, truth == label) for label in np.unique(truth)[1:]]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])


def accuracy(root, task):
    """Ideal scores are the source's one-hot labels, resampled as an image is."""
    files = sorted((task / "labelsTr").glob("[!.]*.nii.gz"))
    images = {file.name.removesuffix(".nii.gz"): nibabel.load(file) for file in files}
    truths = {key: np.asarray(image.dataobj).astype(int) for key, image in images.items()}
    one_hot = np.eye(max(map(np.max, truths.values())) + 1, dtype=np.float32)
    samples = [
        {"key": key, "image": np.moveaxis(one_hot[truths[key]], -1, 0), "affine": image.affine}
        for key, image in images.items()
    ]
    for spacing in (0.7, 1.5, 2):
        shards = convert(samples, root / str(spacing), spacing=spacing, roles={"image": "image"})
        grid = GridPatches(ShardDataset(shards), round(24 / spacing), 0.25)
        whole = Stitcher(grid)
        lean = Stitcher(grid, dtype=torch.float16, argmax=True, save_to=root / "lean")
        for batch in ShardLoader(grid, 16, num_workers=0):
            lean.add(batch, batch["image"])
            for key, scores in whole.add(batch, batch["image"]):
                save_nifti(scores.argmax(0), grid, key, root / f"labels/{key}.nii.gz")
                save_nifti(scores, grid, key, root / f"scores/{key}.nii.gz", argmax=True)
        means = (
            np.mean([dice(root / way / f"{key}.nii.gz", truths[key]) for key in truths])
            for way in ("labels", "scores", "lean")
        )
        yield [spacing, *(f"{mean:.3f}" for mean in means)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("what", choices=["memory", "accuracy"])
    parser.add_argument("task", nargs="?", type=Path, help="for accuracy: a folder with labelsTr")
    arguments = parser.parse_args()
    if arguments.what == "accuracy" and arguments.task is None:
        parser.error("accuracy needs a folder with labelsTr")
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.what == "memory":
            titles = ["spacing", "overlap", "dtype", "peak memory", "CPU time", "voxels right"]
            rows = memory(Path(temporary))
        else:
            titles = ["spacing", "scores.argmax(0)", "argmax=True", "save_to, float16"]
            rows = accuracy(Path(temporary), arguments.task)
        print(f"On {machine()}\n\n{table(titles, [])}", end="")
        for row in rows:  # Each takes a minute or so.
            print("|", " | ".join(map(str, row)), "|", flush=True)
