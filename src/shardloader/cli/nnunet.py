"""shardloader nnunet: nnUNetv2_train, fed from shards."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Literal

import click

from shardloader.cli.console import BAD_DATA, reporting_numpy_1, say
from shardloader.errors import ShardLoaderError


# No -h, which click would find inside nnU-Net's -pretrained_weights.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--shards",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the shards in this folder.  [default: shardloader, in the preprocessed dataset's]",
)
@click.option("--compress", is_flag=True, help="Make the shards smaller, and loading slower.")
@click.option(
    "--codec",
    type=click.Choice(["zstd", "lz4"]),
    help="Compress with this codec. lz4 loads faster but is larger.",
)
def nnunet(
    arguments: tuple[str, ...],
    shards: Path | None,
    compress: bool,
    codec: Literal["zstd", "lz4"] | None,
) -> None:
    """Train as `nnUNetv2_train ARGUMENTS` does, with shardloader's loaders.

    It first makes shards of nnU-Net's preprocessed data, unless it has them already. Checkpoints
    and results are nnU-Net's own. `shardloader nnunet -h` lists nnU-Net's arguments.
    """
    with reporting_numpy_1():
        from shardloader.frameworks.nnunet.launch import train
        from shardloader.frameworks.nnunet.shards import Storage

    try:
        train(arguments, Storage(shards, compress, codec))
    except ShardLoaderError as error:  # nnU-Net's own errors keep their tracebacks.
        say(f"error: {error}", err=True)
        sys.exit(BAD_DATA)
