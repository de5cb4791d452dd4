"""The SHARDS argument: a shard folder, or its URL."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click


class _FolderOrUrl(click.Path):
    """Gives a Path, or a URL as text."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from shardloader.storage.locations import open_store, path_of, url_of

        if url_of(value) is None:
            return super().convert(path_of(value) if "://" in str(value) else value, param, ctx)
        try:
            return open_store(value).path
        except ValueError as error:
            self.fail(str(error), param, ctx)


SHARDS = click.argument("shards", type=_FolderOrUrl(exists=True, file_okay=False, path_type=Path))
STAGING = click.option(
    "--staging",
    metavar="DIR",
    help="When writing to a URL, where the shards wait for their upload. It needs room for all of "
    "them.  [default: the temporary folder]",
)
