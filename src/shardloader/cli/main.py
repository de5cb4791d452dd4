"""shardloader: cure a training script, or look at, check and time a shard folder."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from shardloader import __version__
from shardloader.cli.bench import bench
from shardloader.cli.console import BAD_DATA, HELP_FLAGS, reporting, say
from shardloader.cli.locations import SHARDS
from shardloader.cli.nnunet import nnunet
from shardloader.cli.remove import remove
from shardloader.cli.report import report
from shardloader.cli.run import run
from shardloader.cli.selftest import selftest


@click.group("shardloader", context_settings=HELP_FLAGS)
@click.version_option(__version__)
def main() -> None:
    """Cure a training script, or look at, check and time what convert-dataset writes."""


@main.command()
@SHARDS
@click.option("--json", "wants_json", is_flag=True, help="Print JSON instead of text.")
@click.option(
    "--preview",
    metavar="OUT.png",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw mid-slices of some samples, with their masks overlaid.",
)
@click.option(
    "--augment",
    metavar="STEPS",
    help="Draw each sample of --preview as stored and then augmented. Give nnunet, or keywords of "
    'Augment, such as "rotate=15, flip=(0,)", or both, as in "nnunet, p=1".',
)
@click.option(
    "--patch",
    metavar="SIZE",
    type=click.IntRange(min=1),
    help="With --augment, draw augmented random patches of this size instead of whole samples.",
)
def inspect(
    shards: Path | str,
    wants_json: bool,
    preview: Path | None,
    augment: str | None,
    patch: int | None,
) -> None:
    """Print the fields, shapes, classes, splits and size of SHARDS, a folder or its URL."""
    if (augment is not None and not preview) or (patch and augment is None):
        raise click.UsageError("Give --preview OUT.png with --augment, and --augment with --patch.")
    with reporting():
        from shardloader.cli.describe import as_json, as_text
        from shardloader.conversion.summary import of_manifest
        from shardloader.shards.audit import require_every_shard
        from shardloader.shards.folder import ShardFolder
        from shardloader.shards.overview import overview_of
        from shardloader.storage.locations import open_store

        folder = ShardFolder(open_store(shards) if isinstance(shards, str) else shards)
        require_every_shard(folder)
        overview = overview_of(folder)
        summary = replace(of_manifest(shards, folder.manifest), findings=overview.findings)
        say((as_json if wants_json else as_text)(summary, overview))
        if preview:
            if augment is None:
                from shardloader.cli.preview import contact_sheet

                sheet = contact_sheet(folder)
            else:  # Only this needs torch.
                from shardloader.cli.preview_augmented import augmented_sheet

                sheet = augmented_sheet(folder, augment, patch)
            try:
                sheet.save(preview)
            except (KeyError, ValueError):  # Pillow only reads that format, or does not know it.
                problem = f"No picture can be written as {preview.name}. Use .png."
                raise click.BadParameter(problem, param_hint="--preview") from None
            say(f"wrote {preview}", err=True)


@main.command()
@SHARDS
def verify(shards: Path | str) -> None:
    """Check every byte of SHARDS against its manifest. Exits 1, naming each bad file.

    A URL's shards are downloaded one after another into the temporary folder, never from a cache.
    """
    with reporting(), ExitStack() as stack:
        from shardloader.conversion.messages import progress_bar
        from shardloader.shards.audit import shard_faults, verify_folder
        from shardloader.shards.folder import ShardFolder
        from shardloader.storage.locations import open_store

        if isinstance(shards, str):
            empty_cache = stack.enter_context(TemporaryDirectory(prefix="shardloader-"))
            folder = ShardFolder(open_store(shards, cache=empty_cache))
        else:
            folder = ShardFolder(shards)
        samples, total = folder.manifest.samples, len(folder.manifest.shards)
        with progress_bar("verifying", total, "shards") as advance:
            faults = [f"error: {fault}" for fault in shard_faults(folder, advance)]
        if faults:
            ending = (
                f"{len(faults)} of {total} shards are bad. Copy them again, or repeat the "
                "conversion with --overwrite, which keeps the splits but drops cases whose source "
                "is gone. To keep those too, move the bad shards away and repeat it with --update."
            )
            say("\n".join([*faults, ending]), err=True)
            sys.exit(BAD_DATA)
        verify_folder(folder)
        say(f"{shards}: ok, {samples:,} samples in {total:,} shard{'s' * (total != 1)}")


main.add_command(bench)
main.add_command(nnunet)
main.add_command(remove)
main.add_command(report)
main.add_command(run)
main.add_command(selftest)

if __name__ == "__main__":
    main()
