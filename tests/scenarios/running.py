"""Run a training script as its own process, and see what it leaves behind."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or fork")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

PRELUDE = """
import gc, os, signal, sys, time
import psutil, torch
from shardloader import ShardLoader
from tests.builders import Numbered, checked_labels
source = Numbered() if sys.argv[1] == "dataset" else sys.argv[1]
def say(*words):
    print(*words, flush=True)
"""


def environment(**more):
    """A PYTHONPATH adds to this process's, on which the package itself may lie."""
    folders = [more.get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")]
    return {**os.environ, **more, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def start(body, source, tmp_path, prefix=(), **options):
    """Its temporary files go to tmp_path / "t"."""
    (tmp_path / "t").mkdir(exist_ok=True)
    script = tmp_path / "train.py"
    main = textwrap.indent(textwrap.dedent(body), "    ")
    script.write_text(f"{PRELUDE}\nif __name__ == '__main__':\n{main}")
    argument = str(source) if isinstance(source, Path) else "dataset"
    return subprocess.Popen(
        [*prefix, sys.executable, str(script), argument],
        env=environment(TMPDIR=str(tmp_path / "t")),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run(body, source, tmp_path, prefix=()):
    with start(body, source, tmp_path, prefix) as process:
        try:
            output, errors = process.communicate(timeout=200)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output


def assert_all_end(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left


def bytes_in_use(path):
    """Of one of the `shared_memory` fixture's files."""
    return path.stat().st_blocks * 512


def workers_of(loader):
    """Nothing public says which of this process's children belong to which loader."""
    return [psutil.Process(pid) for pid in loader._resources.pool.pids]
