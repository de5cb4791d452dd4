"""Time conversion against the script it replaces, and planning against the number of files.

    python -m benchmarks.conversion [--volumes 96] [--jobs N] [--repeats 5] [--json]

Both contenders start as fresh processes, read from a warm page cache, and sync what they write.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.harness import table_of_records
from shardloader.machine import usable_cores

NIBABEL_TO_NPY = """
import multiprocessing, os, pathlib, sys
import nibabel, numpy as np

def convert(job):
    source, target = job
    volume = np.ascontiguousarray(np.asanyarray(nibabel.load(source).dataobj))
    with open(target, "wb") as file:
        np.save(file, volume)
        file.flush()
        os.fsync(file.fileno())

if __name__ == "__main__":
    source, target = map(pathlib.Path, sys.argv[1:3])
    target.mkdir()
    jobs = [(path, target / (path.name + ".npy")) for path in sorted(source.rglob("*.nii.gz"))]
    with multiprocessing.Pool(int(sys.argv[3])) as pool:
        pool.map(convert, jobs, chunksize=1)
"""


def head(shape, seed):
    """An int16 ellipsoid of noisy tissue on an empty background, like a skull-stripped scan."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij", sparse=True)
    tissue = 600 + 250 * np.sin(9 * x) * np.cos(7 * y) * np.sin(8 * z)
    noisy = tissue + np.random.default_rng(seed).normal(0, 25, shape)
    return np.where(x**2 + y**2 + z**2 < 0.55, noisy, 0).astype(np.int16)


def write_tree(root, count, shape):
    """`count` files in two class folders. A few distinct volumes are copied, to save time."""
    originals = []
    for index in range(count):
        path = root / ("control", "patient")[index % 2] / f"scan_{index:06d}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 2:
            nibabel.save(nibabel.Nifti1Image(head(shape, index), np.eye(4)), path)
            originals.append(path.read_bytes())
        else:
            path.write_bytes(originals[index % 2])
    return root


def seconds(*arguments):
    if hasattr(os, "sync"):
        os.sync()  # Nobody pays for an earlier run's writes.
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def convert_dataset(source, output, jobs, *flags):
    return ["-m", "shardloader.cli.convert", source, "-o", output, "--jobs", jobs, *flags]


def time_conversion(folder, volumes, shape, jobs, repeats):
    source, output = write_tree(folder / "volumes", volumes, shape), folder / "output"
    script = folder / "nibabel_to_npy.py"
    script.write_text(NIBABEL_TO_NPY)
    commands = {
        "nibabel to npy": [script, source, output, jobs],
        "convert-dataset --to arrow": convert_dataset(source, output, jobs, "--to", "arrow"),
        "convert-dataset --to hdf5": convert_dataset(source, output, jobs, "--to", "hdf5"),
    }
    times = {name: [] for name in commands}
    for _ in range(repeats):  # Interleaved, so that a slow minute hurts all alike.
        for name, command in commands.items():
            times[name].append(seconds(*command))
            shutil.rmtree(output)
    baseline = statistics.median(times["nibabel to npy"])
    return [
        {
            "contender": name,
            "seconds": statistics.median(runs),
            "fastest": min(runs),
            "slowest": max(runs),
            "volumes_per_second": volumes / statistics.median(runs),
            "speedup": baseline / statistics.median(runs),
        }
        for name, runs in times.items()
    ]


def time_planning(folder, counts, jobs, repeats):
    trees = {count: write_tree(folder / f"files-{count}", count, (4, 4, 4)) for count in counts}
    times = {count: [] for count in counts}
    for _ in range(repeats):
        for count, tree in trees.items():
            command = convert_dataset(tree, folder / "output", jobs, "--to", "arrow", "--dry-run")
            times[count].append(seconds(*command))
    medians = {count: statistics.median(runs) for count, runs in times.items()}
    return [
        {"files": count, "seconds": median, "ms_per_file": 1000 * median / count}
        for count, median in medians.items()
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--volumes", type=int, default=96)
    parser.add_argument("--shape", type=int, nargs=3, default=(240, 240, 155))
    parser.add_argument("--files", type=int, nargs="*", default=(7_000, 70_000))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    jobs, repeats, results = options.jobs, options.repeats, {}
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        if options.volumes:
            results["conversion"] = time_conversion(
                Path(name), options.volumes, options.shape, jobs, repeats
            )
        if options.files:
            results["planning"] = time_planning(Path(name), options.files, jobs, min(repeats, 3))
    if options.json:
        print(json.dumps({"jobs": jobs, **results}, indent=2))
        return
    shape = "x".join(map(str, options.shape))
    print(f"{options.volumes} int16 volumes of {shape}, {jobs} processes, medians")
    for rows in results.values():
        print(f"\n{table_of_records(rows)}")


if __name__ == "__main__":
    main()
