"""What a benchmark is given: sizes, generated data, and repeated trials in new processes.

A trial is a function without arguments, usually a `partial`, that returns a dict of measurements.
"""

import multiprocessing
import os
import statistics
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

TOLERANCE = 0.2  # How far a repeat may lie from the median, as a share of it.


class BenchmarkError(Exception):
    """Something that a benchmark needs is missing."""


@dataclass(frozen=True)
class Figure:
    value: float
    is_steady: bool = True  # Whether its repeats agreed.

    @classmethod
    def of(cls, repeats):
        median = statistics.median(repeats)
        return cls(median, all(abs(one - median) <= TOLERANCE * median for one in repeats))

    def __truediv__(self, other):
        return Figure(self.value / other.value, self.is_steady and other.is_steady)

    def percent_of(self, other):
        return self / other / Figure(0.01)


@dataclass
class Bench:
    data: Path  # A temporary folder, shared by the benchmarks of a run.
    seconds: float
    repeats: int
    scale: float = 1
    with_peers: bool = True
    device: str | None = None
    hippocampus: Path | None = None
    left_out: set[str] = field(default_factory=set)  # What was asked for, and is not there.
    used_hippocampus: bool = False

    def count(self, full, least):
        """A number of samples, files or steps at this scale."""
        return max(round(full * self.scale), least)

    def side(self, full):
        """The length of a volume's side at this scale."""
        return max(round(full * self.scale ** (1 / 3)), 8)

    def has(self, package):
        """Whether a peer is to be run. The table's caption names those that are not."""
        if self.with_peers and find_spec(package):
            return True
        self.left_out.add(package)
        return False

    def real_scans(self, required=False):
        """The folder of hippocampus scans, or None."""
        if self.hippocampus:
            self.used_hippocampus = True
        elif required:
            raise BenchmarkError(
                "It trains on real scans. Pass --hippocampus FOLDER, with the imagesTr and "
                "labelsTr of the Medical Segmentation Decathlon's hippocampus task."
            )
        else:
            self.left_out.add("--hippocampus")
        return self.hippocampus

    def generated(self, name, write):
        """The path of some data, which `write(path)` makes when it is first asked for."""
        path = self.data / name
        if not path.exists():
            write(path)
            os.sync()  # No trial shares the disk with these writes.
        return path

    def compare(self, trials):
        """Run {name: trial} in turns, so that a slow minute hurts all alike.

        Returns {name: {measurement: Figure}}.
        """
        found = {name: defaultdict(list) for name in trials}
        for _ in range(self.repeats):
            for name, trial in trials.items():
                for measurement, value in isolated(trial).items():
                    found[name][measurement].append(value)
        return {name: _figures(name, repeats) for name, repeats in found.items()}


def _figures(name, repeats):
    figures = {measurement: Figure.of(values) for measurement, values in repeats.items()}
    for measurement, figure in figures.items():
        if not figure.is_steady:
            values = ", ".join(f"{value:.3g}" for value in repeats[measurement])
            print(f"Repeats disagree for {name}, {measurement}: {values}", file=sys.stderr)
    return figures


def fastest(trials):
    """The one of these trials whose "rate" is highest in a single run."""
    if len(trials) == 1:
        return trials[0]
    return max(trials, key=lambda trial: isolated(trial)["rate"])


def isolated(trial):
    """Run in a new process, so that no trial inherits another's heap, threads or imports.

    It is forked from a server that has only imported torch and shardloader, which saves seconds.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.workloads"])
    with ProcessPoolExecutor(1, context, _prepare_process) as pool:
        return pool.submit(trial).result()


def _prepare_process():
    multiprocessing.set_start_method("fork", force=True)  # For every loader's workers.
    warnings.simplefilter("ignore")
    # Or importing these asks PyPI for their versions.
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", LITDATA_DISABLE_VERSION_CHECK="1")
