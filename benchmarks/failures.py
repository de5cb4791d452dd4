"""Provoke the well-known failures under each loader, and print what happened. Linux only.

python -m benchmarks.failures
"""

import faulthandler
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import table
from shardloader import ShardLoader

RUN = "DataLoader under `run`"
LOADERS = {"DataLoader": DataLoader, RUN: DataLoader, "ShardLoader": ShardLoader}
PATIENCE_SECONDS = 60


class Rows:
    def __init__(self, length, nbytes, at_five=None):
        self.length, self.nbytes, self.at_five = length, nbytes, at_five

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 5 and self.at_five:
            self.at_five()
        return np.full(self.nbytes // 4, index, np.int32)


def delivered(batches):
    rows = [row for batch in batches for row in batch]
    right = all((row == index).all() for index, row in enumerate(rows))
    return f"all {len(rows):,} samples right" if right else "WRONG DATA"


def small_shm(kind):
    return delivered(kind(Rows(16, 8 << 20), 4, num_workers=2))


def few_descriptors(kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    return delivered(kind(Rows(7000, 1024), 4, num_workers=2))


def file_system_strategy(kind):
    torch.multiprocessing.set_sharing_strategy("file_system")
    before = shared_things()
    kept = list(kind(Rows(64, 1024), 4, num_workers=2))
    managers, segments = (
        len(now - then) for now, then in zip(shared_things(), before, strict=True)
    )
    return f"{delivered(kept)}; new managers: {managers}, segments: {segments}"


def shared_things():
    named = psutil.process_iter(["name"])
    return {p.pid for p in named if "torch_shm" in (p.info["name"] or "")}, set(
        os.listdir("/dev/shm")
    )


def kept_batches(kind):
    return delivered([batch.numpy() for batch in kind(Rows(2000, 128 << 10), num_workers=2)])


def many_workers(kind):
    limit = {"memory_limit": "64MB"} if kind is ShardLoader else {}
    return delivered(batch.clone() for batch in kind(Rows(128, 4 << 20), num_workers=32, **limit))


class ScannerError(Exception):
    def __init__(self, code, lock):
        super().__init__(f"scanner code {code}")
        self.lock = lock


def unpicklable_exception(kind):
    def fail():
        raise ScannerError(7, threading.Lock())

    return delivered(kind(Rows(16, 1024, fail), num_workers=2))


def one_segfault(kind):
    with tempfile.TemporaryDirectory() as folder:
        flag = Path(folder, "crashed")

        def crash_once():
            if not flag.exists():
                flag.touch()
                faulthandler._sigsegv()

        return delivered(kind(Rows(16, 1024, crash_once), num_workers=2))


def repeated_segfault(kind):
    return delivered(kind(Rows(16, 1024, faulthandler._sigsegv), num_workers=2))


# Each with the size of its private /dev/shm.
SCENARIOS = {
    "32 MB batches, 1 MB /dev/shm": (small_shm, "1m"),
    "7,000 samples kept, ulimit -n 128": (few_descriptors, None),
    "file_system strategy": (file_system_strategy, None),
    "2,000 batches kept, 64 MB /dev/shm": (kept_batches, "64m"),
    "32 workers, 64 MB /dev/shm": (many_workers, "64m"),
    "unpicklable exception": (unpicklable_exception, None),
    "one segfault": (one_segfault, None),
    "a sample that always segfaults": (repeated_segfault, None),
}


def provoke(name, loader):
    command, shm = [sys.executable, "-m", "benchmarks.failures", name, loader], SCENARIOS[name][1]
    if loader == RUN:
        command = [sys.executable, "-m", "shardloader.cli.main", "run", *command]
    if shm:
        mount = f'mount -t tmpfs -o size={shm} none /dev/shm && exec "$@"'
        prefix = ["unshare", "-m", "sh", "-c", mount, "-"]
        if (
            not shutil.which("unshare")
            or subprocess.run([*prefix, "true"], capture_output=True).returncode
        ):
            return "not run: needs `unshare -m`"
        command = [*prefix, *command]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            return process.communicate(timeout=PATIENCE_SECONDS)[0].strip() or "died silently"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"hung; killed after {PATIENCE_SECONDS} s"


def run(effort):
    return {name: {loader: provoke(name, loader) for loader in LOADERS} for name in SCENARIOS}


def report(results):
    return table(["scenario", *LOADERS], [[name, *one.values()] for name, one in results.items()])


def play(name, loader):
    try:
        return SCENARIOS[name][0](LOADERS[loader])
    except Exception as error:
        lines = str(error).strip().splitlines()
        # A DataLoader puts the cause below the worker's traceback, and ShardLoader above.
        text = lines[-1] if lines[0].startswith("Caught") else " ".join(lines[:2])
        text = text.removeprefix(f"{type(error).__name__}: ")
        return f"`{type(error).__name__}: {text[:150]}{'...' if len(text) > 150 else ''}`"


if __name__ == "__main__":
    print(play(*sys.argv[1:]) if sys.argv[1:] else report(run(None)), flush=True)
