"""Every loader on the three workloads, from a warm page cache."""

import mmap
import time
import warnings

import numpy as np

from benchmarks.contenders import CONTENDERS, DEFAULT, GATHER, RUN, STOCK
from benchmarks.harness import (
    interleaved,
    isolated,
    median,
    on_every_core,
    read_all,
    rounded,
    table,
    touch,
    with_spread,
)
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader.bench import meter

# Batches per core. One may stay in the CPU's cache; three is what the default ring has.
LIMITS = {"bare copy, one buffer a core": 1, "bare copy, ring-sized buffers": 3}
UNCONVERTED = "ShardLoader, unconverted, 2 workers"
RATIOS = [
    (DEFAULT, STOCK),
    (UNCONVERTED, STOCK),
    (RUN, STOCK),
    *((DEFAULT, other) for other in (GATHER, "Grain", "SPDL", "LitData", *LIMITS)),
]


def check_epoch(loader, rows):
    """Every sample once, shuffled, and every byte right."""
    labels = []
    for batch in loader:
        labels.append(np.array(batch["label"]))
        if not np.array_equal(np.asarray(batch["image"]), rows[labels[-1]]):
            raise AssertionError(f"wrong data for the samples {labels[-1]}")
    order, expected = np.concatenate(labels), np.arange(len(rows))
    if np.array_equal(order, expected) or not np.array_equal(np.sort(order), expected):
        raise AssertionError("the epoch is not a shuffle of all samples")


def open_loader(name, workload, workers):
    warnings.simplefilter("ignore")
    path = CONTENDERS[name].data(workload)
    warm(path)
    return CONTENDERS[name].make(path, workload.batch_size, workers)


def tune(name, workload, seconds):
    """Check the contender's data at each worker count, and return the fastest count."""
    rates, counts = {}, CONTENDERS[name].workers
    source = workload.scaled(10) if "10x" in name else workload
    for workers in counts:
        loader = open_loader(name, workload, workers)
        check_epoch(loader, MemmapDataset(source.npy()).rows)
        batches = meter.endless(loader)
        rates[workers] = meter.measure_speed(batches, touch, seconds * (len(counts) > 1)).rate
        del loader, batches
    return max(rates, key=rates.get)


def trial(name, workload, workers, seconds):
    idle_shm = meter.shm_in_use()
    batches = meter.endless(open_loader(name, workload, workers))
    meter.measure_speed(batches, touch, seconds / 2)
    touching = meter.measure_speed(batches, touch, seconds)
    reading = meter.measure_speed(batches, read_all, seconds)
    memory = meter.measure_memory(batches, touch, seconds / 8, idle_shm)
    batches.close()
    cpu = touching.cpu_seconds / (touching.samples * workload.sample_bytes / 1e9)
    return {"touch": touching.rate, "read": reading.rate, "cpu_per_gb": cpu, **vars(memory)}


def copy_rows(workload, seconds, batches, seed):
    rows = MemmapDataset(workload.npy()).rows.reshape(-1).view(np.uint8).data
    width, rng = workload.sample_bytes, np.random.default_rng(seed)
    room = batches * workload.batch_size
    batch = np.frombuffer(mmap.mmap(-1, room * width), np.uint8).data
    for duration in (seconds / 2, seconds):
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < duration:
            for row in (rng.permutation(workload.length) * width).tolist():
                at = count % room * width
                batch[at : at + width] = rows[row : row + width]
                count += 1
    return count / (time.perf_counter() - start)


def limit(workload, seconds, batches):
    """Each core copies shuffled rows into its own buffer of `batches`, and delivers nothing."""
    warm(workload.npy())
    return {"touch": on_every_core(copy_rows, workload, seconds, batches)}


def run(effort):
    results = {}
    for label in effort.workloads:
        workload, trials = WORKLOADS[label].scaled(effort.scale), {}
        for name, contender in CONTENDERS.items():
            if contender.installed and label in (contender.only or WORKLOADS):
                workers = isolated(tune, name, workload, effort.seconds)
                trials[name] = (trial, name, workload, workers, effort.seconds)
        if label != "small":
            trials |= {name: (limit, workload, effort.seconds, n) for name, n in LIMITS.items()}
        results[label] = interleaved(trials, effort.repeats)
        for name in trials.keys() - LIMITS.keys():
            results[label][name]["workers"] = trials[name][3]
    return results


def report(results):
    def rows(cell, figure):
        for name in [*CONTENDERS, *LIMITS]:
            if name in CONTENDERS and not CONTENDERS[name].installed:
                yield [name, *["not run"] * len(results)]
                continue
            runs = [results[label].get(name, {}) for label in results]
            if any(figure in one for one in runs):
                yield [name, *(cell(one) if figure in one else "" for one in runs)]

    def touching(one):
        return with_spread(one["touch"])

    def cost(one):
        sizes = (f"{median(one[key]) / 1e6:,.0f}" for key in ("pss", "unreclaimable", "dev_shm"))
        workers = "auto" if one["workers"] is None else one["workers"]
        return f"{workers}; {rounded(median(one['cpu_per_gb']))}; {' / '.join(sizes)}"

    titles = ["loader", *results]
    return "\n".join(
        [
            "Samples/s, for a consumer that touches each batch:\n",
            table(titles, rows(touching, "touch")),
            "Samples/s, for a consumer that reads every byte:\n",
            table(titles, rows(lambda one: with_spread(one["read"]), "read")),
            "Workers; CPU seconds per GB; peak MB of PSS / unreclaimable memory / `/dev/shm`:\n",
            table(titles, rows(cost, "pss")),
            "Ratios, for the consumer that touches each batch:\n",
            table(["loader", "against", *results], _ratios(results)),
        ]
    )


def _ratios(results):
    def ratio(runs, ours, theirs):
        return f"{median(runs[ours]['touch']) / median(runs[theirs]['touch']):.2f}"

    for ours, theirs in RATIOS:
        cells = [ratio(runs, ours, theirs) if theirs in runs else "" for runs in results.values()]
        yield [ours, theirs, *cells]
