"""shardloader remove."""

from __future__ import annotations

from pathlib import Path

import click

from shardloader.cli.console import reporting, say
from shardloader.cli.locations import SHARDS, STAGING


@click.command()
@SHARDS
@click.option(
    "--subject",
    "subjects",
    multiple=True,
    metavar="NAME",
    help="Erase all samples of this subject, and leave out its later scans too. Repeatable.",
)
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Erase one sample. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Only list what would be erased.")
@STAGING
def remove(
    shards: Path | str,
    subjects: tuple[str, ...],
    keys: tuple[str, ...],
    dry_run: bool,
    staging: str | None,
) -> None:
    """Erase subjects or samples from SHARDS. No later update brings them back."""
    with reporting(after_interrupt="Run the same command again to finish."):
        from shardloader import conversion
        from shardloader.cli.describe import as_removal

        try:
            removal = conversion.remove(
                shards, subjects=subjects, keys=keys, dry_run=dry_run, staging=staging
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        say(as_removal(removal))
