"""One epoch from a slow S3 server on loopback."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measuring import files_under, touch
from benchmarks.workloads import VOLUMES
from shardloader import ShardLoader
from shardloader.machine import usable_cores
from tests.storage import servers

LATENCY_SECONDS, CONNECTIONS = 0.03, 32
TO_DISK = "bare download to disk"


def first_epoch(bench):
    """How fast is the first epoch from a bucket?

    A bare download uses the same client library as ShardLoader. Each trial has an empty cache, and
    no contender's imports are timed. The loaders' epochs are checked for being whole and shuffled.
    """
    workload = VOLUMES.sized(bench, times=2)
    nbytes = workload.length * workload.sample_bytes
    # The default size for such a dataset. moto reads a whole object to answer for any range of it.
    folders = {"shards": workload.shards(bench, count=max(nbytes // 16_000_000, 4))}
    half = max(nbytes // 2, 1 << 20)  # No cache may be smaller.
    sizes = {path.name: path.stat().st_size for path in files_under(folders["shards"])}
    ways = {
        TO_DISK: partial(bare_download, sizes, to_disk=True),
        "bare download, keeping nothing": partial(bare_download, sizes, to_disk=False),
        "ShardLoader": partial(our_epoch, workload, 4 * half),
        "ShardLoader, cache of half the data": partial(our_epoch, workload, half),
    }
    if bench.has("litdata"):
        folders["litdata"] = workload.litdata(bench)
        ways["LitData"] = partial(litdata_epoch, workload)
    with slow_bucket(folders) as port:
        found = bench.compare({n: partial(trial, way, port, bench.data) for n, way in ways.items()})
    for name, one in found.items():
        yield {
            "reader": name,
            "MB/s": one["mb_per_second"],
            "% of the first": one["mb_per_second"].percent_of(found[TO_DISK]["mb_per_second"]),
            "seconds to a batch": one.get("first_batch"),
        }


@contextmanager
def slow_bucket(folders):
    """Yields the port of a server, in another process, that has these folders by prefix."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("forkserver").Process(target=serve, args=(theirs, folders))
    server.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        server.kill()
        server.join()


def serve(connection, folders):
    with servers.moto_server() as port, servers.Proxy(port, LATENCY_SECONDS) as proxy:
        for prefix, folder in folders.items():
            servers.put_folder(port, folder, prefix)
        connection.send(proxy.port)
        connection.recv()


def trial(way, port, data):
    options = servers.options_for(port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(servers.ENVIRONMENT, AWS_ENDPOINT_URL=options["endpoint_url"])
    with tempfile.TemporaryDirectory(dir=data) as folder:
        return way(options, folder)


def bare_download(sizes, options, folder, to_disk):
    import s3fs

    start = time.perf_counter()
    client = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": CONNECTIONS}, **options)
    client.connect()

    def download(name):
        data = client.cat_file(f"{servers.BUCKET}/shards/{name}", start=0, end=sizes[name])
        return Path(folder, name).write_bytes(data) if to_disk else len(data)

    with ThreadPoolExecutor(CONNECTIONS) as threads:
        nbytes = sum(threads.map(download, sizes))
    return {"mb_per_second": nbytes / (time.perf_counter() - start) / 1e6}


def our_epoch(workload, cache_size, options, cache):
    import s3fs  # noqa: F401

    def batches():
        with ShardLoader(
            f"s3://{servers.BUCKET}/shards",
            workload.batch_size,
            shuffle=True,
            storage_options=options,
            cache=cache,
            cache_size=cache_size,
            persistent_workers=False,  # Or they would fetch for the next epoch too.
        ) as loader:
            yield from loader

    return timed_epoch(batches(), workload)


def litdata_epoch(workload, options, cache):
    import boto3  # noqa: F401
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for a plain server.

    def batches():
        data = litdata.StreamingDataset(
            f"s3://{servers.BUCKET}/litdata",
            cache_dir=cache,
            shuffle=True,
            drop_last=False,
            storage_options={
                "endpoint_url": options["endpoint_url"],
                "aws_access_key_id": options["key"],
                "aws_secret_access_key": options["secret"],
                "region_name": "us-east-1",
            },
        )
        size = workload.batch_size
        yield from litdata.StreamingDataLoader(data, batch_size=size, num_workers=usable_cores())

    return timed_epoch(batches(), workload)


def timed_epoch(batches, workload):
    start, labels, first = time.perf_counter(), [], None
    for batch in batches:
        first = first or time.perf_counter() - start
        touch(batch)
        labels += np.asarray(batch["label"]).tolist()
    seconds = time.perf_counter() - start
    if sorted(labels) != list(range(workload.length)) or labels == sorted(labels):
        raise AssertionError("the epoch is not a shuffle of all samples")
    megabytes = workload.length * workload.sample_bytes / 1e6
    return {"mb_per_second": megabytes / seconds, "first_batch": first}
