"""Many shards, mapped and seen as one array of bytes.

    |  shard 7  |......|  shard 2  |  shard 9  |......|  shard 0  |      dots: not ours
    ^ window.bytes[0]

One array lets a single NumPy call gather rows from any number of files. Only offsets checked
against the manifest are ever followed, so the gaps are never read.
"""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np

from shardloader.machine import available_memory, describe_limits
from shardloader.mapping import address_of, view_addresses
from shardloader.schema import Array
from shardloader.sizes import format_size

# Page tables take 1/512 of what was touched, and only unmapping frees them. A process may touch
# this much, or four times the free memory if that is more, before some shards are unmapped. By then
# most reads wait for the disk, beside which mapping again costs nothing.
MIN_TOUCHED_BYTES = 16 << 30
PAGE_TABLE_REACH = 2 << 20
MAX_MAPPED_SHARDS = 16384  # A quarter of Linux's usual vm.max_map_count.

# Bytes of some files: the files' numbers, offsets in those files, and sizes above 0.
Ranges: TypeAlias = tuple[Array, Array, Array]


class Gate(Protocol):
    """Comes with a window whose bytes must be fetched or checked before they are read."""

    def require(self, ranges: Ranges) -> None:
        """When this returns, the window has the right bytes there, and keeps them."""

    def prefetch(self, ranges: Ranges) -> None:
        """Get them into the cache, for a later window."""


class Window:
    """Never changed once made, so that a reader on another thread keeps a valid one."""

    def __init__(self, maps: Mapping[int, Array], addresses: Array, sizes: Array) -> None:
        """`maps` has the mapped shards. The others have the size 0."""
        self.maps, self._addresses, self._sizes = maps, addresses, sizes
        mapped = sizes > 0
        self.complete = bool(mapped.all())
        self.address = int(addresses[mapped].min()) if maps else 0
        # For each shard, its position in `bytes`; -1 while it is not mapped.
        self.starts = np.where(mapped, addresses - self.address, -1)
        self._rows: dict[int, Array] = {}

    @classmethod
    def empty(cls, shards: int) -> Window:
        return cls({}, np.zeros(shards, np.int64), np.zeros(shards, np.int64))

    @cached_property
    def bytes(self) -> Array:
        if not self.maps:
            return np.empty(0, np.uint8)
        return view_addresses(self.address, int((self.starts + self._sizes).max()), self.maps)

    def rows(self, nbytes: int) -> Array:
        """An array whose item i is the `nbytes` that start at byte i."""
        if nbytes not in self._rows:
            kind = f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}"
            count = max(len(self.bytes) - nbytes + 1, 0)
            self._rows[nbytes] = np.ndarray((count,), kind, self.bytes, 0, (1,))
        return self._rows[nbytes]

    def missing(self, shards: Array) -> list[int]:
        return [] if self.complete else sorted(set(shards[self.starts[shards] < 0].tolist()))

    def adding(self, maps: Mapping[int, Array]) -> Window:
        addresses, sizes = self._addresses.copy(), self._sizes.copy()
        addresses[list(maps)] = [address_of(memory) for memory in maps.values()]
        sizes[list(maps)] = [len(memory) for memory in maps.values()]
        return Window({**self.maps, **maps}, addresses, sizes)

    def dropping(self, shards: list[int]) -> Window:
        sizes = self._sizes.copy()
        sizes[shards] = 0
        kept = {shard: memory for shard, memory in self.maps.items() if sizes[shard]}
        return Window(kept, self._addresses, sizes)


class MappedShards:
    """Keeps shards mapped, up to a limit on their number and on their page tables.

    At a limit, only the few with the most page tables are dropped. The others stay, so a dataset
    a little over the limit pays only for that little.
    """

    def __init__(self, sizes: Array) -> None:
        self._sizes = sizes
        self._window = Window.empty(len(sizes))
        self._touched = np.zeros(len(sizes), np.int64)
        self._max_touched = max(MIN_TOUCHED_BYTES, 4 * available_memory())
        self._has_limit = sizes.sum() > self._max_touched or len(sizes) > MAX_MAPPED_SHARDS
        self._lock = threading.RLock()

    def window(
        self,
        shards: Array,
        nbytes_each: int,
        map_shard: Callable[[int], Array | None],
        let_go: Callable[[], None] = lambda: None,
    ) -> Window:
        """A window on `shards`, for reading about `nbytes_each` per entry.

        A shard for which `map_shard` gives None is left out. When the address space runs out,
        every shard is dropped, and `let_go` must release the maps that the caller still holds.
        """
        window = self._window
        if not self._has_limit and not window.missing(shards):
            return window
        del window  # It would keep the maps that are dropped below.
        with self._lock:
            if self._has_limit:
                self._make_room()
                counts = np.bincount(shards, minlength=len(self._sizes))
                self._touched += counts * (nbytes_each + PAGE_TABLE_REACH)
                np.minimum(self._touched, self._sizes, out=self._touched)
            if not self._extend(shards, map_shard):
                self.drop(list(self._window.maps))
                let_go()
                if not self._extend(shards, map_shard):
                    raise MemoryError(
                        f"There is no address space left to map the "
                        f"{format_size(self._sizes[np.unique(shards)].sum())} of shards that one "
                        f"batch is read from. {describe_limits()} Raise the limit, or convert "
                        "with a smaller --shard-size."
                    )
            return self._window

    def drop(self, shards: list[int]) -> None:
        """They are unmapped when the last window or view that shows them is gone."""
        with self._lock:
            self._window = self._window.dropping(shards)
            self._touched[shards] = 0

    def _extend(self, shards: Array, map_shard: Callable[[int], Array | None]) -> bool:
        """False if the address space is used up."""
        try:
            tried = {shard: map_shard(shard) for shard in self._window.missing(shards)}
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return False
        if maps := {shard: memory for shard, memory in tried.items() if memory is not None}:
            self._window = self._window.adding(maps)
        return True

    def _make_room(self) -> None:
        maps = self._window.maps
        if self._touched.sum() <= self._max_touched and len(maps) <= MAX_MAPPED_SHARDS:
            return
        least_first = sorted(maps, key=self._touched.item)
        touched = self._touched[least_first].cumsum()
        within_bytes = int(touched.searchsorted(self._max_touched * 7 // 8))
        kept = min(within_bytes, MAX_MAPPED_SHARDS * 7 // 8)
        self.drop(least_first[kept:])
        self._touched[self._window.starts < 0] = 0
