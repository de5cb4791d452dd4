"""A shuffled order of slices that keeps neighbours together. Like `order`, it is computed."""

import numpy as np

from shardloader.sampling.order import hashed, mix, permute
from shardloader.schema import Array


class GroupedOrder:
    """Volumes come in random order, `at_once` at a time. Their slices come in shuffled groups.

    A group is up to `group` neighbouring slices. Where the groups begin changes with the key.
    Slices are numbered volume after volume, and `counts` says how many each volume has.
    """

    def __init__(self, counts: Array, group: int, at_once: int) -> None:
        self._counts, self._group = counts, group
        self._firsts = np.cumsum(counts) - counts
        self._rounds = max(-(-len(counts) // at_once), 1)
        self._dealt: tuple[int, list[Array], Array] | None = None
        self._last_round: tuple[int, Array] | None = None

    def indices(self, positions: Array, key: int) -> Array:
        volumes, starts = self._deal(key)
        rounds = starts.searchsorted(positions, "right") - 1
        indices = np.empty(len(positions), np.int64)
        for number in np.unique(rounds).tolist():
            inside, order = rounds == number, self._round(volumes[number], mix(key, number))
            indices[inside] = order[positions[inside] - starts[number]]
        return indices

    def _deal(self, key: int) -> tuple[list[Array], Array]:
        """The volumes of each round, and the position at which each round starts."""
        dealt = self._dealt
        if dealt is None or dealt[0] != key:
            count = len(self._counts)
            volumes = np.array_split(permute(np.arange(count), count, key), self._rounds)
            starts = np.cumsum([0, *(self._counts[some].sum() for some in volumes)])
            dealt = self._dealt = key, volumes, starts
        return dealt[1:]

    def _round(self, volumes: Array, key: int) -> Array:
        last = self._last_round
        if last is None or last[0] != key:
            counts = self._counts[volumes]
            numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            indices = np.repeat(self._firsts[volumes], counts) + numbers
            phases = (hashed(volumes, key) % np.uint64(self._group)).astype(np.int64)
            past_start = (numbers + np.repeat(phases, counts)) % self._group
            group_starts = indices - np.minimum(past_start, numbers)
            order = hashed(group_starts, mix(key)).argsort(kind="stable")
            last = self._last_round = key, indices[order]
        return last[1]
