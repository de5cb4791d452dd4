"""Small source trees, and ways to look at what became of them without torch."""

import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from shardloader.conversion.run.pool import InProcess, TaskPool
from shardloader.shards.folder import ShardFolder

REPOSITORY = Path(__file__).parents[2]
SHAPE = (4, 5, 6)
AFFINE = np.array([[2.0, 0, 0, -10], [0, 3, 0, 20], [0, 0, 4, 5], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def without_spawning(monkeypatch):
    """Where workers cannot be forked, starting them takes far longer than these tests do.

    test_long_jobs.py and test_datasets.py use real workers everywhere.
    """
    if sys.platform != "linux":
        monkeypatch.setattr(TaskPool, "run", lambda pool, *work: InProcess(pool._user).run(*work))


def voxels(name, shape=SHAPE):
    """Values that only the file of this name has, and that serve as a mask too."""
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 200, shape, np.int16)


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".png":
        Image.fromarray(array.astype(np.uint8)).save(path)
    else:
        nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def tree(root, names, shape=SHAPE):
    """A name without an extension becomes a .nii.gz."""
    for name in names.split() if isinstance(names, str) else names:
        file = name if "." in name.rpartition("/")[2] else f"{name}.nii.gz"
        save(root / file, voxels(name, shape[:2] if name.endswith(".png") else shape))
    return root


def stored(folder, split="all"):
    """Every sample with all the fields of its split, internal ones included."""
    opened, samples = ShardFolder(Path(folder)), []
    for name in opened.manifest.splits if split == "all" else [split]:
        reader = opened.reader([name])
        for index in range(len(reader)):
            values = {field: reader.value(field, index) for field in reader.fields}
            samples.append(
                {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in values.items()}
            )
    return samples


def column(folder, name):
    """One column of the table, by key."""
    table = ShardFolder(Path(folder)).table
    return dict(zip(table["key"].to_pylist(), table[name].to_pylist(), strict=True))


def by_key(folder, split="all"):
    return {sample["key"]: sample for sample in stored(folder, split)}


def class_names(summary):
    samples = by_key(summary).items()
    return {key: summary.classes[s["label"]] for key, s in samples if "label" in s}


def contents(folder):
    """Every file's bytes, hidden ones included."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def identities(folder):
    """What changes if a shard is written again."""
    shards = [*Path(folder).glob("*.arrow"), *Path(folder).glob("*.h5")]
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in shards}


def file_names(folder):
    """Without the checksums that they hold."""
    return sorted(re.sub(r"-[0-9a-f]{16}", "", name) for name in contents(folder))


def shard_file(folder, number=0):
    return next(Path(folder).glob(f"shard-{number:05}-*"))


def environment():
    paths = [str(REPOSITORY), str(REPOSITORY / "src")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(), **options)


def corrupt(path):
    """Damage that only decoding finds: the header and the gzip trailer's length stay intact."""
    data = bytearray(path.read_bytes())
    data[-8] ^= 0xFF
    path.write_bytes(data)
