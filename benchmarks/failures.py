"""The well-known failures of a DataLoader, provoked under each loader."""

import faulthandler
import os
import resource
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from shardloader import ShardLoader

RUN = "under `run`"
LOADERS = {"DataLoader": DataLoader, RUN: DataLoader, "ShardLoader": ShardLoader}
PATIENCE_SECONDS = 60


def outcomes(bench):
    """Which failures are cured?

    Each is a program of its own. A small /dev/shm is a private mount, which needs `unshare -m`.
    """
    for title, (scenario, shm) in SCENARIOS.items():
        yield {"scenario": title} | {name: provoke(scenario, shm, name) for name in LOADERS}


def provoke(scenario, shm, loader):
    code = f"from {__name__} import *; print(play({scenario.__name__}, {loader!r}))"
    command = [sys.executable, "-c", code]
    if loader == RUN:
        command = [sys.executable, "-m", "shardloader.cli.main", "run", *command]
    if shm:
        mount = f'mount -t tmpfs -o size={shm} none /dev/shm && exec "$@"'
        prefix = ["unshare", "-m", "sh", "-c", mount, "-"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return "needs `unshare -m`"
        command = [*prefix, *command]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            return process.communicate(timeout=PATIENCE_SECONDS)[0].strip() or "dies"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "hangs"


def play(scenario, loader):
    try:
        return scenario(LOADERS[loader])
    except Exception as error:
        return f"`{type(error).__name__}`"


class Rows:
    def __init__(self, length, nbytes, at_five=None):
        self.length, self.nbytes, self.at_five = length, nbytes, at_five

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 5 and self.at_five:
            self.at_five()
        return np.full(self.nbytes // 4, index, np.int32)


def verdict(batches, length):
    rows = [row for batch in batches for row in batch]
    is_right = len(rows) == length and all((row == index).all() for index, row in enumerate(rows))
    return "right" if is_right else "WRONG DATA"


def small_shm(kind):
    return verdict(kind(Rows(16, 8 << 20), 4, num_workers=2), 16)


def kept_batches(kind):
    return verdict([batch.numpy() for batch in kind(Rows(2000, 128 << 10), num_workers=2)], 2000)


def many_workers(kind):
    limit = {"memory_limit": "64MB"} if kind is ShardLoader else {}
    loader = kind(Rows(128, 4 << 20), num_workers=32, **limit)
    return verdict((batch.clone() for batch in loader), 128)


def few_descriptors(kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    return verdict(kind(Rows(7000, 1024), 4, num_workers=2), 7000)


def crash_once(flag):
    if not flag.exists():
        flag.touch()
        faulthandler._sigsegv()


def one_segfault(kind):
    with tempfile.TemporaryDirectory() as folder:
        rows = Rows(16, 1024, partial(crash_once, Path(folder, "crashed")))
        return verdict(kind(rows, num_workers=2), 16)


def repeated_segfault(kind):
    return verdict(kind(Rows(16, 1024, faulthandler._sigsegv), num_workers=2), 16)


# Each with the size of its private /dev/shm.
SCENARIOS = {
    "one segfault": (one_segfault, None),
    "a sample that always segfaults": (repeated_segfault, None),
    "7,000 samples kept, `ulimit -n 128`": (few_descriptors, None),
    "32 MB batches, 1 MB `/dev/shm`": (small_shm, "1m"),
    "2,000 batches kept, 64 MB `/dev/shm`": (kept_batches, "64m"),
    "32 workers, 64 MB `/dev/shm`": (many_workers, "64m"),
}
