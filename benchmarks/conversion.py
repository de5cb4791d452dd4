"""convert-dataset, against the script that it replaces."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial

import nibabel
import numpy as np

from benchmarks import scans
from benchmarks.measuring import read_through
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

source, target = map(pathlib.Path, sys.argv[1:3])
target.mkdir()
jobs = [(path, target / (path.name + ".npy")) for path in sorted(source.rglob("*.nii.gz"))]
with multiprocessing.get_context("fork").Pool(int(sys.argv[3])) as pool:
    pool.map(convert, jobs, chunksize=1)
"""


def speed(bench):
    """How long does converting take?

    Each is a whole command with a process for each core, and reads from a warm page cache.
    """
    write = partial(write_tree, count=bench.count(96, least=2), extent=scans.extent_at(bench))
    source, output, jobs = bench.generated("cohort", write), bench.data / "output", usable_cores()
    convert = ["-m", "shardloader.cli.convert", source, "-o", output, "--jobs", jobs]
    commands = {
        "`convert-dataset --to arrow`": [*convert, "--to", "arrow"],
        "`convert-dataset --to hdf5`": [*convert, "--to", "hdf5"],
        "a nibabel script": ["-c", NIBABEL_TO_NPY, source, output, jobs],
    }
    trials = {name: partial(trial, one, source, output) for name, one in commands.items()}
    for name, one in bench.compare(trials).items():
        yield {"converter": name, "seconds": one["seconds"]}


def write_tree(root, count, extent):
    """Files in two class folders. The first of each is copied, to save time."""
    for seed, name in enumerate(("control", "patient")):
        (root / name).mkdir(parents=True)
        first, *others = (root / name / f"scan_{n:06}.nii.gz" for n in range(seed, count, 2))
        nibabel.Nifti1Image(scans.head(extent, seed)[0], np.eye(4)).to_filename(first)
        for path in others:
            shutil.copyfile(first, path)


def trial(arguments, source, output):
    read_through(source)
    os.sync()  # Nobody pays for an earlier run's writes.
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(done.stderr)
    shutil.rmtree(output)
    return {"seconds": seconds}
