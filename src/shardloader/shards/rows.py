"""Which rows of a table a view has. It stays small, also in a worker that got it by pickle."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from shardloader.schema import Array


class Rows(Protocol):
    """Some of a table's rows, in the table's order."""

    def __len__(self) -> int: ...

    def take(self, indices: Array) -> Array:
        """The table's row, as int64, for each position among these rows."""

    @property
    def index(self) -> slice | Array:
        """What picks these rows from a column."""


def rows_where(chosen: Array) -> Rows:
    """The rows for which a boolean array is true."""
    count = int(np.count_nonzero(chosen))
    first = int(chosen.argmax()) if count else 0
    if chosen[first : first + count].all():
        return RowRange(first, first + count)
    return _ListedRows(chosen)


class RowRange:
    """Consecutive rows, as a split usually is."""

    def __init__(self, start: int, stop: int) -> None:
        self.index = slice(start, stop)

    def __len__(self) -> int:
        return int(self.index.stop - self.index.start)

    def take(self, indices: Array) -> Array:
        return indices + self.index.start if self.index.start else indices


class _ListedRows:
    """Eight bytes a row, which forked workers share. Spawned ones get one bit a row instead."""

    def __init__(self, chosen: Array) -> None:
        self.index = np.flatnonzero(chosen)
        self._bits = np.packbits(chosen)

    def __len__(self) -> int:
        return len(self.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedRows, (self._bits,)

    def take(self, indices: Array) -> Array:
        return self.index.take(indices)


class _PackedRows:
    """A bit for each row of the table, in words of 64, and a running count of the set ones."""

    def __init__(self, bits: Array) -> None:
        self._words = np.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
        ones = np.array([byte.bit_count() for byte in range(256)], np.uint8)
        self._ends = ones[self._words].sum(axis=1, dtype=np.int64).cumsum()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def take(self, indices: Array) -> Array:
        words = self._ends.searchsorted(indices, "right")
        counts = np.unpackbits(self._words[words], axis=1).cumsum(axis=1, dtype=np.int8)
        earlier_in_word = indices - self._ends[words] + counts[:, -1]
        rows: Array = 64 * words + (counts > earlier_in_word[:, np.newaxis]).argmax(axis=1)
        return rows

    @property
    def index(self) -> Array:
        return np.flatnonzero(np.unpackbits(self._words))
