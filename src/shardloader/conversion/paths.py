"""The one reading of a local path that a user gives."""

import os
from pathlib import Path

from shardloader.storage.locations import Location, path_of


def local_path(location: Location) -> Path:
    """Absolute, and without `~`, `..` or `file://`. Links are not followed."""
    return Path(os.path.abspath(path_of(os.path.expanduser(location))))
