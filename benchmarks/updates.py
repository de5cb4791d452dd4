"""How conversion grows with the number of files, and what it costs to correct one label.

    python -m benchmarks.updates [--files 25000 200000] [--scans 7000] [--repeats 3] [--json]

Every run is a fresh convert-dataset. CPU time counts its workers too, and memory is the peak of
its largest process. It needs a POSIX system.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.conversion import convert_dataset, write_tree
from benchmarks.harness import table_of_records
from shardloader.machine import usable_cores

FILES_IN_A_FOLDER = 1000


def cost(*arguments):
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read().decode())
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    }


def write_small_files(root, count):
    contents = io.BytesIO()
    np.save(contents, np.arange(64, dtype=np.float32))
    for index in range(count):
        folder = root / f"class{index // FILES_IN_A_FOLDER}"
        if index % FILES_IN_A_FOLDER == 0:
            folder.mkdir(parents=True)
        (folder / f"{index:07d}.npy").write_bytes(contents.getvalue())
    return root


def measure_growth(folder, counts, jobs):
    rows = []
    for count in counts:
        source, output = write_small_files(folder / "files", count), folder / "files.shards"
        flags = ["--to", "arrow", "--split", "train=0.8,val=0.2"]
        spent = cost(*convert_dataset(source, output, jobs, *flags))
        per_file = {"cpu_ms_per_file": 1000 * spent["cpu_seconds"] / count}
        rows.append({"files": count, **spent, **per_file})
        shutil.rmtree(source)
        shutil.rmtree(output)
    return rows


def measure_relabelling(folder, scans, shape, jobs, repeats):
    source, sheet = write_tree(folder / "scans", scans, shape), folder / "labels.csv"
    flags = ["--to", "arrow", "--labels", sheet, "--split", "train=0.8,val=0.2", "--folds", 5]
    command = convert_dataset(source, folder / "scans.shards", jobs, *flags)

    def write_labels(corrections):
        labels = ["MCI" if n < corrections else ("AD", "CN")[n % 2] for n in range(scans)]
        lines = [f"scan_{n:06d},{label}" for n, label in enumerate(labels)]
        sheet.write_text("\n".join(["id,label", *lines]))

    write_labels(0)
    runs = {"first conversion": [cost(*command)], "list and check": [], "correct one label": []}
    for repeat in range(1, repeats + 1):  # Interleaved, so that a slow minute hurts both alike.
        runs["list and check"].append(cost(*command))
        write_labels(repeat)
        runs["correct one label"].append(cost(*command, "--update"))
    return [
        {"run": name, **{key: statistics.median(one[key] for one in costs) for key in costs[0]}}
        for name, costs in runs.items()
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, nargs="*", default=(25_000, 200_000))
    parser.add_argument("--scans", type=int, default=7000)
    parser.add_argument("--shape", type=int, nargs=3, default=(48, 48, 48))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(arguments), {}
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        if options.files:
            results["growth"] = measure_growth(Path(name), options.files, options.jobs)
        if options.scans:
            results["relabelling"] = measure_relabelling(
                Path(name), options.scans, options.shape, options.jobs, options.repeats
            )
    if options.json:
        print(json.dumps({"jobs": options.jobs, **results}, indent=2))
        return
    shape = "x".join(map(str, options.shape))
    print(f"{options.jobs} processes; relabelling: {options.scans} scans of {shape}, medians")
    for rows in results.values():
        print(f"\n{table_of_records(rows)}")


if __name__ == "__main__":
    main()
