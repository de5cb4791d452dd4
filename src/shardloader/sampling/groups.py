"""A shuffled order of slices that keeps neighbours together. Like `order`, it is computed."""

import numpy as np

from shardloader.sampling.order import mix, permute
from shardloader.schema import Array


class GroupedOrder:
    """Lays the volumes' slices in one line, cuts that into groups, and shuffles the groups.

    The volumes are in random order, and the line starts at a random slice. Groups are shuffled
    within stretches of about `at_once` volumes, so that only those need to be in memory. Slices are
    numbered volume after volume, and `counts` says how many each volume has.
    """

    def __init__(self, counts: Array, group: int, at_once: int) -> None:
        self._counts, self._group, self._total = counts, group, int(counts.sum())
        self._firsts = np.cumsum(counts) - counts
        stretches = max(len(counts) // at_once, 1)
        # The first group of each stretch. A last, short group is in none, and stays where it is.
        self._bounds = np.arange(stretches + 1) * (self._total // group) // stretches
        self._last_line: tuple[int, Array, Array] | None = None

    def indices(self, positions: Array, key: int) -> Array:
        groups, within = np.divmod(positions, self._group)
        stretches = self._bounds.searchsorted(groups, "right") - 1
        for stretch in np.unique(stretches[groups < self._bounds[-1]]).tolist():
            first, end = self._bounds[stretch : stretch + 2].tolist()
            inside = stretches == stretch
            groups[inside] = first + permute(groups[inside] - first, end - first, mix(key, stretch))
        places = (groups * self._group + within + mix(key) % self._group) % max(self._total, 1)
        volumes, starts = self._line(key)
        at = starts.searchsorted(places, "right") - 1
        return np.asarray(self._firsts[volumes[at]] + places - starts[at], np.int64)

    def _line(self, key: int) -> tuple[Array, Array]:
        """The volumes in order, and the place where each starts."""
        line = self._last_line
        if line is None or line[0] != key:
            volumes = permute(np.arange(len(self._counts)), len(self._counts), key)
            counts = self._counts[volumes]
            line = self._last_line = key, volumes, np.cumsum(counts) - counts
        return line[1:]
