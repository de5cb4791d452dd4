"""One epoch of volumes from a slow S3 server, and epochs from a warm cache. Not a real cloud.

The server is moto's, on loopback, behind a proxy that delays each request. It runs on the same
cores as the loaders. Each timing of an epoch includes opening the dataset and starting workers.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.contenders import litdata_chunks
from benchmarks.harness import interleaved, median, table, touch, with_spread
from benchmarks.workloads import DATA, WORKLOADS, files_under, warm
from shardloader import ShardLoader
from shardloader.machine import usable_cores
from tests.storage import servers

TO_DISK = "bare parallel download to disk"
TO_MEMORY = "bare parallel download that keeps nothing"
LOCAL, WARM = "local copy", "warm cache"


def serve(connection, latency, folders):
    with servers.moto_server() as port, servers.Proxy(port, latency) as proxy:
        for prefix, folder in folders.items():
            servers.put_folder(port, folder, prefix)
        connection.send(proxy.port)
        connection.recv()


@contextmanager
def slow_bucket(latency, folders):
    """Yields the port of a server, in another process, that has these folders by prefix."""
    ours, theirs = multiprocessing.Pipe()
    arguments = (theirs, latency, folders)
    server = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
    server.start()
    theirs.close()
    try:
        port = ours.recv()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        endpoint = servers.options_for(port)["endpoint_url"]
        os.environ.update(servers.ENVIRONMENT, AWS_ENDPOINT_URL=endpoint)
        yield port
    finally:
        server.kill()
        server.join()


def bare_download(port, folder, to_disk):
    """Whole objects, 32 at once, through the same client library, with no checks and no reading."""
    import s3fs

    start = time.perf_counter()
    client = s3fs.S3FileSystem(
        config_kwargs={"max_pool_connections": 32}, **servers.options_for(port)
    )
    client.connect()

    def download(path):
        data = client.cat_file(
            f"{servers.BUCKET}/shards/{path.name}", start=0, end=path.stat().st_size
        )
        return (Path(target) / path.name).write_bytes(data) if to_disk else len(data)

    with tempfile.TemporaryDirectory(dir=DATA) as target, ThreadPoolExecutor(32) as threads:
        nbytes = sum(threads.map(download, files_under(folder)))
        return {"mb_per_second": nbytes / (time.perf_counter() - start) / 1e6}


def timed_epoch(make_loader, workload):
    with tempfile.TemporaryDirectory(dir=DATA) as cache:
        start, labels, first = time.perf_counter(), [], None
        for batch in make_loader(cache):
            first = first or time.perf_counter() - start
            assert touch(batch) == len(batch["label"])
            labels += np.asarray(batch["label"]).tolist()
        seconds = time.perf_counter() - start
    assert sorted(labels) == list(range(workload.length)) != labels
    return {"mb_per_second": len(labels) * workload.sample_bytes / seconds / 1e6, "first": first}


def our_epoch(port, workload, cache_size):
    import s3fs  # noqa: F401  No contender's imports are timed.

    def batches(cache):
        options = {"storage_options": servers.options_for(port), "cache_size": cache_size}
        url = f"s3://{servers.BUCKET}/shards"
        # Workers that persist would fetch for the next epoch too.
        options["persistent_workers"] = False
        with ShardLoader(url, workload.batch_size, True, cache=cache, **options) as loader:
            yield from loader

    return timed_epoch(batches, workload)


def litdata_epoch(port, workload):
    import boto3  # noqa: F401
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for a plain server.

    def batches(cache):
        options = {
            "endpoint_url": servers.options_for(port)["endpoint_url"],
            "aws_access_key_id": servers.KEY,
            "aws_secret_access_key": servers.SECRET,
            "region_name": "us-east-1",
        }
        url = f"s3://{servers.BUCKET}/litdata"
        data = litdata.StreamingDataset(
            url, cache_dir=cache, shuffle=True, drop_last=False, storage_options=options
        )
        return litdata.StreamingDataLoader(
            data, batch_size=workload.batch_size, num_workers=usable_cores()
        )

    return timed_epoch(batches, workload)


def steady_rate(folder, batch_size, seconds, cache):
    warm(cache or folder)
    with ShardLoader(folder, batch_size, True, cache=cache) as loader:
        for _ in range(2):
            sum(map(touch, loader))
        start, samples = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            samples += sum(map(touch, loader))
        return {"samples_per_second": samples / (time.perf_counter() - start)}


def time_cold(workload, latency, repeats):
    nbytes = workload.length * workload.sample_bytes
    # The default size for such a dataset. moto reads a whole object to answer for any range of it.
    folder = workload.shards(count=max(nbytes // 16_000_000, 1))
    folders = {"shards": folder}
    if importlib.util.find_spec("litdata"):
        folders["litdata"] = litdata_chunks(workload)
    with slow_bucket(latency, folders) as port:
        trials = {
            TO_DISK: (bare_download, port, folder, True),
            TO_MEMORY: (bare_download, port, folder, False),
            "ShardLoader": (our_epoch, port, workload, 2 * nbytes),
            "ShardLoader, cache of half the dataset": (our_epoch, port, workload, nbytes // 2),
        }
        if "litdata" in folders:
            trials["LitData, which shuffles by chunk"] = (litdata_epoch, port, workload)
        return interleaved(trials, repeats)


def time_warm(workload, seconds, repeats):
    with tempfile.TemporaryDirectory(dir=DATA) as cache:
        arguments = (steady_rate, workload.shards(), workload.batch_size, seconds)
        trials = {LOCAL: (*arguments, None), WARM: (*arguments, Path(cache))}
        return interleaved(trials, repeats)


def report(results):
    cold = results["cold"]
    bare = [median(cold[name]["mb_per_second"]) for name in (TO_DISK, TO_MEMORY)]
    cold_rows = [
        [
            name,
            with_spread(one["mb_per_second"]),
            *(f"{median(one['mb_per_second']) / rate:.0%}" for rate in bare),
            f"{median(one['first']):.2f} s" if "first" in one else "",
        ]
        for name, one in cold.items()
    ]
    warm_rows = []
    for name, one in results["warm"].items():
        local, cached = (one[way]["samples_per_second"] for way in (LOCAL, WARM))
        share = f"{median(cached) / median(local):.0%}"
        warm_rows.append([name, with_spread(local), with_spread(cached), share])
    return (
        table(["first epoch", "MB/s", "of the first", "of the second", "first batch"], cold_rows)
        + "\n"
        + table(["samples/s", LOCAL, WARM, "share"], warm_rows)
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="of the datasets; 1 is about 1 GB")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds added to a request")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each warm timing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    workloads = {name: workload.scaled(options.scale) for name, workload in WORKLOADS.items()}
    results = {
        "cold": time_cold(workloads["volumes"], options.latency, options.repeats),
        "warm": {
            n: time_warm(workloads[n], options.seconds, options.repeats) for n in options.warm
        },
    }
    print(json.dumps(results, indent=2) if options.json else report(results))


if __name__ == "__main__":
    main()
