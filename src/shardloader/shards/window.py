"""Many shards, mapped and seen as one array of bytes.

    |  shard 7  |......|  shard 2  |  shard 9  |......|  shard 0  |      dots: not ours
    ^ window.bytes[0]

One array lets a single NumPy call gather rows from any number of files. Only offsets checked
against the manifest are ever followed, so the gaps are never read.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.errors import FormatError
from shardloader.mapping import address_of, map_descriptor, view_addresses
from shardloader.schema import Array
from shardloader.shards.manifest import Shard

# Page tables take 1/512 of what was touched and are freed only by unmapping, so a process that
# may have touched this much starts afresh. That caps them at 32 MiB for any dataset.
MAX_TOUCHED_BYTES = 16 << 30
PAGE_TABLE_REACH = 2 << 20
MAX_MAPPED_SHARDS = 16384  # A quarter of Linux's usual vm.max_map_count.


@dataclass(frozen=True)
class Window:
    """Never changed once made, so that a reader on another thread keeps a valid one."""

    starts: Array  # For each shard, its position in `bytes`; -1 while it is not mapped.
    bytes: Array
    maps: list[Array]
    mapped_bytes: int = 0
    complete: bool = False
    _rows: dict[int, Array] = field(default_factory=dict)

    def rows(self, nbytes: int) -> Array:
        """An array whose item i is the `nbytes` that start at byte i."""
        if nbytes not in self._rows:
            kind = f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}"
            count = len(self.bytes) - nbytes + 1
            self._rows[nbytes] = np.ndarray((count,), kind, self.bytes, 0, (1,))
        return self._rows[nbytes]


class ShardFiles:
    """Checks the files' sizes at once, and maps each when it is first read."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self.paths = [os.path.join(folder, shard.file) for shard in shards]
        self._stamps = [check_size(*pair) for pair in zip(self.paths, shards, strict=True)]
        self._window: Window
        self._unmap()

    def __getstate__(self) -> dict[str, Any]:
        return {"paths": self.paths, "_stamps": self._stamps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._unmap()

    def window(self, shards: Array, nbytes_each: int) -> Window:
        """A window that shows `shards`, for reading about `nbytes_each` per entry."""
        self._touched += len(shards) * (nbytes_each + PAGE_TABLE_REACH)
        window = self._window
        touched = min(self._touched, window.mapped_bytes)
        if touched > MAX_TOUCHED_BYTES or len(window.maps) > MAX_MAPPED_SHARDS:
            window = self._unmap()
        if not window.complete and len(missing := shards[window.starts[shards] < 0]):
            window = self._window = self._extend(window, sorted(set(missing.tolist())))
        return window

    def _unmap(self) -> Window:
        self._touched = 0
        self._window = Window(np.full(len(self.paths), -1, np.int64), np.empty(0, np.uint8), [])
        return self._window

    def _extend(self, window: Window, shards: list[int]) -> Window:
        maps = [self._map(shard) for shard in shards]
        window.maps.extend(maps)
        parts = [*maps, window.bytes] if len(window.bytes) else maps
        addresses = [address_of(part) for part in parts]
        low = min(addresses)
        high = max(address + len(part) for address, part in zip(addresses, parts, strict=True))
        starts = np.where(window.starts < 0, -1, window.starts + (addresses[-1] - low))
        starts[shards] = [address - low for address in addresses[: len(maps)]]
        return Window(
            starts,
            view_addresses(low, high - low, window.maps),
            window.maps,
            window.mapped_bytes + sum(map(len, maps)),
            complete=bool(starts.min() >= 0),
        )

    def _map(self, shard: int) -> Array:
        path = self.paths[shard]
        try:
            with open(path, "rb", buffering=0) as file:
                stamp = _stamp(os.fstat(file.fileno()))
                if stamp == self._stamps[shard]:
                    return map_descriptor(file.fileno(), stamp[0])
        except FileNotFoundError:
            pass
        raise FormatError(f"{path} was changed or removed after it was opened. Open it again.")


def check_size(path: str | Path, shard: Shard) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise FormatError(f"{path} is missing. Copy or convert it again.") from None
    if status.st_size != shard.nbytes:
        raise FormatError(
            f"{path} has {status.st_size} bytes; the manifest says {shard.nbytes}. "
            "Copy or convert it again."
        )
    return _stamp(status)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
