"""shardloader report: find the faulty cases of a shard folder."""

from __future__ import annotations

from pathlib import Path

import click

from shardloader.cli.console import reporting, say
from shardloader.cli.locations import SHARDS
from shardloader.machine import usable_cores

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_MOST_THREADS = 8  # Each holds one sample and its temporaries, and more gain nothing.


@click.command()
@SHARDS
@click.option(
    "-o",
    "--output",
    metavar="PAGE.html",
    type=_FILE,
    default="report.html",
    show_default=True,
    help="Where to write the page. It is one file, and needs no network.",
)
@click.option(
    "--csv",
    "csv_path",
    metavar="CASES.csv",
    type=_FILE,
    help="Where to write the CSV, which has a row for each sample. Default: beside the page.",
)
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    help=f"How many samples to examine at once. Default: one for each core, up to {_MOST_THREADS}.",
)
def report(shards: Path | str, output: Path, csv_path: Path | None, jobs: int | None) -> None:
    """Examine every sample of SHARDS, and write a page and a CSV that list the faulty ones.

    SHARDS is a folder or its URL. The report flags constant images, NaN, extreme voxels, empty or
    displaced masks, stray mask values, duplicates, subjects in several splits, and outliers of
    spacing or intensity. It also gives each class's volume. Findings do not change the exit code.
    """
    with reporting():
        from shardloader.conversion.messages import progress_bar
        from shardloader.report.page import write_page
        from shardloader.report.review import review
        from shardloader.report.spreadsheet import write_csv
        from shardloader.shards.folder import ShardFolder
        from shardloader.shards.manifest import MANIFEST_NAME
        from shardloader.storage.locations import open_store

        folder = ShardFolder(open_store(shards))
        csv_path, taken = csv_path or output.with_suffix(".csv"), set()
        if (home := folder.store.folder) is not None:
            taken = {(home / name).resolve() for name in (MANIFEST_NAME, *folder.manifest.files)}
        for path in (output, csv_path):
            _require_free(path, taken)
            taken.add(path.resolve())
        with progress_bar("examining", folder.manifest.samples, "samples") as advance:
            found = review(folder, jobs or min(usable_cores(), _MOST_THREADS), advance)
        write_page(found, output)
        write_csv(found, csv_path)
        say(f"{found.flagged:,} of {len(found.cases):,} cases need a look")
        for kind, count in found.counts.items():
            say(f"  {count:>6,}  {kind}")
        say(f"wrote {output} and {csv_path}")


def _require_free(path: Path, taken: set[Path]) -> None:
    """Asked before the samples are read, which can take minutes."""
    if not path.parent.is_dir():
        raise click.UsageError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.resolve() in taken:
        raise click.UsageError(f"{path} is needed for something else. Choose another name.")
