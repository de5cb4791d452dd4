"""The table at scale: opening, tiny rows against format 1, workers' memory, and a large report.

Run it as `python -m benchmarks.sample_table`. The memory figures need Linux.
"""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

import shardloader
from benchmarks.harness import interleaved, isolated, median, rounded, table, with_spread
from shardloader import ShardDataset, ShardLoader
from shardloader.bench import meter
from shardloader.report.page import write_page
from shardloader.report.review import review
from shardloader.schema import Field
from shardloader.shards.arrow import read_layout
from shardloader.shards.files import checksum
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.table import write_table
from shardloader.shards.writer import BLOCK_SAMPLES

WIDTH, BATCH_SIZE, SHARDS = 8, 256, 10
CLASSES = [f"class{number}" for number in range(10)]
FIELDS = {
    "key": Field("string"),
    "image": Field("float32", (WIDTH,), (WIDTH,)),
    "label": Field("int64"),
}


def write_rows(folder, count, version):
    """Tiny rows, nine in ten for training. Written by columns: converting them takes minutes."""
    folder.mkdir()
    numbers = np.arange(count)
    values = pa.array(np.repeat(numbers.astype(np.float32), WIDTH))
    rows = pa.table(
        {
            "key": pa.array(numbers + 10**9).cast(pa.large_string()),
            "image": pa.FixedSizeListArray.from_arrays(values, WIDTH),
            "label": numbers % len(CLASSES),
        }
    )
    stored = {name: field for name, field in FIELDS.items() if version == 1 or name != "label"}
    shards, splits, size = [], ["train"] * (SHARDS - 1) + ["test"], count // SHARDS
    for number, split in enumerate(splits):
        path, part = folder / f"{number:05}.arrow", rows.slice(number * size, size).select(stored)
        with pa.ipc.new_file(str(path), part.schema) as writer:
            writer.write_table(part, BLOCK_SAMPLES)
        facts = path.stat().st_size, checksum(path), *read_layout(path, stored)
        shards.append(Shard(path.name, split if version == 1 else None, *facts))
    entry = None
    if version == 2:
        rows = rows.select(["key", "label"])
        rows = rows.append_column("split", pa.array(splits).take(numbers // size))
        rows = rows.append_column(
            "site", pa.array(np.random.default_rng(0).integers(4, size=count))
        )
        entry, _ = write_table(folder, rows, ["key", "label"], CLASSES)
    Manifest("arrow", FIELDS, shards, CLASSES, table=entry, version=version).save(folder)
    return folder


def view(folder, filtered, **options):
    data = ShardDataset(folder, split="train", **options)
    return data.where(site=[0, 1, 2]) if filtered else data


def opening(folder, filtered):
    start, cpu = time.perf_counter(), time.process_time()
    view(folder, filtered)[0]
    return {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu}


def speed(folder, filtered, fields, seconds):
    loader = ShardLoader(view(folder, filtered, fields=fields), BATCH_SIZE, True)
    batches = meter.endless(loader)
    for batch in islice(batches, 2000):  # Also maps most pages.
        assert (batch["image"][:, 0].long() % len(CLASSES) == batch["label"]).all()
    found = meter.measure_speed(batches, lambda batch: len(batch["label"]), seconds)
    return {"rows_per_second": found.rate, "rows_per_cpu_second": found.samples / found.cpu_seconds}


def worker_memory(folder, filtered, method, batches):
    """What a worker shares with no process or file, in MB, early in an epoch and later."""
    data = view(folder, filtered)
    loader = ShardLoader(data, BATCH_SIZE, True, num_workers=1, multiprocessing_context=method)
    stream, figures = meter.endless(loader), {}
    for moment, count in (("early", 10), ("late", batches)):
        for _ in islice(stream, count):
            pass
        workers = psutil.Process().children(recursive=True)
        figures[moment] = max(map(private_bytes, workers)) / 1e6
    return figures


def private_bytes(process):
    return sum(part.private_dirty for part in process.memory_maps() if part.path[0] != "/")


def large_report(root, count):
    def cases():
        rng, mask = np.random.default_rng(0), np.zeros((1, 32, 40, 32), np.uint8)
        mask[:, 8:22, 10:30, 9:20] = 1
        for number in range(count):
            image = rng.integers(100, size=mask.shape, dtype=np.int16) + 150 * mask
            yield {"key": f"case{number}", "image": image, "affine": np.eye(4), "mask": mask}

    shards = shardloader.convert(cases(), root / "cases.shards")
    start = time.perf_counter()
    found = review(ShardFolder(shards.path), psutil.cpu_count(), lambda done: None)
    write_page(found, root / "report.html")
    return {
        "cases": count,
        "seconds": time.perf_counter() - start,
        "page_mb": (root / "report.html").stat().st_size / 1e6,
        "flagged": found.flagged,
    }


def run(root, rows, seconds, repeats):
    old, new = (isolated(write_rows, root / f"format{n}", rows, n) for n in (1, 2))
    few = write_rows(root / "few", 10 * SHARDS, 2)
    views = {"format 1": (old, False), "format 2": (new, False), "format 2, where": (new, True)}
    speeds = {
        f"{name}; {', '.join(fields)}": (speed, *one, fields, seconds)
        for fields in (["image", "label"], ["key", "image", "label"])
        for name, one in views.items()
    }
    sizes = {"100 rows": (few, False), "all rows": (new, False), "all rows, where": (new, True)}
    memories = {
        f"{method}, {name}": (worker_memory, *one, method, int(1000 * seconds))
        for method in ("fork", "spawn")
        for name, one in sizes.items()
    }
    return {
        "opening": interleaved({name: (opening, *one) for name, one in views.items()}, repeats),
        "speed": interleaved(speeds, repeats),
        "memory": interleaved(memories, 1),
    }


def report(results):
    titles = {"opening": "opening a split", "speed": "tiny rows", "memory": "a worker's MB"}
    for name, title in titles.items():
        figures = list(next(iter(results[name].values())))
        show = (lambda values: rounded(median(values))) if name == "memory" else with_spread
        rows = [[trial, *map(show, found.values())] for trial, found in results[name].items()]
        yield table([title, *figures], rows)
    if "report" in results:
        yield table(list(results["report"]), [map(rounded, results["report"].values())])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000, help="a multiple of 10")
    parser.add_argument("--cases", type=int, default=7000, help="for the report; 0 leaves it out")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        results = run(Path(name), options.rows, options.seconds, options.repeats)
        if options.cases:
            results["report"] = large_report(Path(name), options.cases)
    print(json.dumps(results, indent=2) if options.json else "\n".join(report(results)))


if __name__ == "__main__":
    main()
