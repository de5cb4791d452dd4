"""shardloader bench: both loaders, side by side, on the user's own shards."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

from shardloader.cli.console import BAD_DATA, reporting, say
from shardloader.cli.locations import SHARDS
from shardloader.sizes import format_size

_ROW = "{:<12}{:>8}{:>12}{:>8}{:>8}{:>12}{:>15}"


def _counts(_context: object, _option: object, text: str | None) -> list[int]:
    parts = text.split(",") if text else []
    if not all(part.strip().isdecimal() for part in parts):
        raise click.BadParameter(f"{text!r} is not a list such as 0,2,4.")
    return [int(part) for part in parts]


@click.command()
@SHARDS
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=4,
    show_default=True,
    help="Samples in a batch, on each rank.",
)
@click.option(
    "--workers",
    metavar="N,N,...",
    callback=_counts,
    help="Worker counts to try.  [default: from 0 up to this rank's cores]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=2.0,
    show_default=True,
    help="How long each run is timed.",
)
@click.option("--split", default="all", show_default=True, help="The split to read.")
@click.option("--device", help="Deliver batches there, such as cuda.")
@click.option(
    "--cache",
    metavar="DIR",
    help="Read through a cache on this local disk.  [default: for a URL, the temporary folder]",
)
@click.option(
    "--cache-size",
    metavar="SIZE",
    help="The most that the cache may hold, such as 200GB.  [default: half of the free space]",
)
@click.option("--json", "wants_json", is_flag=True, help="Print JSON instead of a table.")
def bench(wants_json: bool, **options: Any) -> None:
    """Time ShardLoader and the stock DataLoader on SHARDS, a folder or its URL.

    It also runs under torchrun. With a cache, all runs share it, so only the first find it empty.
    """
    with reporting():
        from shardloader.bench.sweep import Request, sweep

        try:
            report = sweep(Request(**options))
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if report:
            say(json.dumps(report, indent=2) if wants_json else _table(report))
            if report["recommended_workers"] is None:  # No run of ShardLoader succeeded.
                sys.exit(BAD_DATA)


def _table(report: dict[str, Any]) -> str:
    titles = ("loader", "workers", "samples/s", "GB/s", "CPU s", "peak PSS", "peak /dev/shm")
    lines = [
        f"{report['shards']}: batch size {report['batch_size']}, world size {report['world_size']}",
        _ROW.format(*titles),
    ]
    for row in report["results"]:
        if "error" in row:
            lines.append(f"{row['loader']:<12}{row['workers']:>8}  failed: {row['error']}")
            continue
        line = _ROW.format(
            row["loader"],
            row["workers"],
            f"{row['samples_per_second']:,.0f}",
            f"{row['gigabytes_per_second']:.2f}",
            f"{row['cpu_seconds']:.1f}",
            format_size(row["peak_pss_bytes"]),
            format_size(row["peak_dev_shm_bytes"]),
        )
        by_rank = ", ".join(f"{rate:,.0f}" for rate in row["samples_per_second_by_rank"])
        lines.append(f"{line}  by rank: {by_rank}" if report["world_size"] > 1 else line)
    if (workers := report["recommended_workers"]) is not None:
        lines.append(f"Recommended: num_workers={workers}, the fewest within 10% of the fastest.")
        if workers == 0:
            lines.append("Without workers nothing is read during a training step: check stats().")
    return "\n".join(lines)
