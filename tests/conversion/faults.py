"""Transforms that stall or kill the process that runs them, and a converter to be killed."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from shardloader import convert


@dataclass
class Stall:
    """Holds up the sample `key` for as long as the file `gate` is absent."""

    key: str
    gate: Path

    def __call__(self, sample):
        if sample["key"] == self.key and not self.gate.exists():
            (self.gate.parent / f"stalled-{os.getpid()}").touch()
            while not self.gate.exists():
                time.sleep(0.02)
        return sample


@dataclass
class Crash:
    """Ends the process at the sample `key`: always, or only until the file `once` exists."""

    key: str
    once: Path | None = None

    def __call__(self, sample):
        if sample["key"] == self.key and not (self.once and self.once.exists()):
            if self.once:
                self.once.touch()
            os._exit(77)
        return sample


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def stalled_process(folder):
    return int(wait_until(lambda: list(folder.glob("stalled-*")))[0].name.split("-")[1])


def convert_stalling(source, output, gate):
    return convert(source, output, jobs=2, shard_size=1, transform=Stall("c", Path(gate)))


def main():
    convert_stalling(*sys.argv[1:])
