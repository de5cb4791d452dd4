"""What all suites share: fresh processes, interleaved repeats, medians and tables."""

import multiprocessing
import platform
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardloader.machine import usable_cores


@dataclass(frozen=True)
class Effort:
    seconds: float = 1.0
    repeats: int = 3
    scale: float = 1.0  # Of the datasets' sizes.
    workloads: tuple[str, ...] = ("volumes", "images", "small")  # Of the field suite.


def machine():
    """The processor and the cores in use, which belong beside every figure."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    return f"{usable_cores()} cores of {name[1] if name else platform.processor()}"


def isolated(function, *arguments):
    """Call in a new interpreter, so that no run inherits another's heap, threads or imports."""
    context = multiprocessing.get_context("spawn")
    method = multiprocessing.get_start_method()  # A spawned child would spawn its workers too.
    with ProcessPoolExecutor(1, context, _use_start_method, (method,)) as pool:
        return pool.submit(function, *arguments).result()


def _use_start_method(method):
    multiprocessing.set_start_method(method, force=True)


def on_every_core(rate, *arguments):
    """The sum of `rate(*arguments, seed=core)`, run in a process for each core at once."""
    cores = usable_cores()
    with multiprocessing.Pool(cores) as pool:
        runs = [pool.apply_async(rate, arguments, {"seed": core}) for core in range(cores)]
        return sum(run.get() for run in runs)


def interleaved(trials, repeats):
    """Run each of {name: (function, *arguments)} once per round. Gives {name: {figure: [...]}}."""
    results = {name: {} for name in trials}
    for _ in range(repeats):
        for name, call in trials.items():
            for figure, value in isolated(*call).items():
                results[name].setdefault(figure, []).append(value)
    return results


def touch(batch):
    """The consumer of a GPU job, whose copy engine does the reading."""
    image = np.asarray(batch["image"])
    image.item(0)
    return len(image)


def read_all(batch):
    image = np.asarray(batch["image"])
    image.reshape(-1).view(np.uint8).max()
    return len(image)


def median(values):
    return statistics.median(values)


def rounded(value):
    return f"{float(f'{value:.3g}'):,.10g}"


def with_spread(values):
    """The median, and half the range as a share of it."""
    middle = median(values)
    return f"{rounded(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}" if middle else "0"


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def table_of_records(records):
    """A table of dicts that have the same keys."""
    rows = [[f"{v:.2f}" if isinstance(v, float) else v for v in one.values()] for one in records]
    return table(list(records[0]), rows)
