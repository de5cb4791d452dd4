"""shuffle="blocks": an order that reads neighbours at about the same time.

A block is a run of neighbouring samples. The blocks are shuffled and dealt into groups, and each
group's samples are shuffled among themselves. So a reader needs one group at a time.

    stored    a a a b b b c c c d d d
    blocks    c c c a a a | d d d b b b      `unmixed`
    order     a c c a c a | b d b b d d      `shuffled`

The blocks' edges move with the key. Saved loader states rely on these exact results.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shardloader.sampling.order import mix, permute
from shardloader.schema import Array

# A larger block wastes less at its two ends, and a larger group mixes better.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 512 << 10, 4 << 20
_GROUP_BYTES = 512 << 20
_GROUPS_WANTED = 16
_BLOCKS_WANTED, _FEWEST_BLOCKS = 128, 4  # In a group.


@dataclass(frozen=True)
class BlockOrder:
    length: int
    block_samples: int
    group_blocks: int  # At most. The groups are made equal, as far as whole blocks allow.

    @classmethod
    def fitting(cls, length: int, nbytes: int) -> BlockOrder:
        """For `length` samples that take `nbytes` in all."""
        group_bytes = min(nbytes // _GROUPS_WANTED, _GROUP_BYTES)
        block_bytes = min(max(group_bytes // _BLOCKS_WANTED, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        block_samples = max(min(block_bytes * length // max(nbytes, 1), length), 1)
        return cls(length, block_samples, max(group_bytes // block_bytes, _FEWEST_BLOCKS))

    @property
    def group_samples(self) -> int:
        return self.block_samples * self.group_blocks

    def shuffled(self, positions: Array, key: int) -> Array:
        """The entries at `positions` of this key's permutation of range(length)."""
        groups, places = self._group_at(positions), np.empty_like(positions)
        for group in np.unique(groups).tolist():
            span, inside = self._span(group), groups == group
            within = permute(positions[inside] - span.start, len(span), mix(key, 1, group))
            places[inside] = span.start + within
        return self.unmixed(places, key)

    def unmixed(self, positions: Array, key: int) -> Array:
        """Like `shuffled`, and with the same samples in each group, but block after block."""
        blocks, rows = np.divmod(positions, self.block_samples)
        whole = blocks < self._blocks  # What is left over comes last.
        blocks[whole] = permute(blocks[whole], self._blocks, mix(key, 2))
        shift = mix(key, 3) % self.length  # Moves the blocks' edges.
        return np.asarray((blocks * self.block_samples + rows + shift) % self.length)

    def group_around(self, position: int) -> range:
        """The positions of the group that has this one."""
        return self._span(int(self._group_at(np.array([position]))[0]))

    @property
    def _blocks(self) -> int:
        return self.length // self.block_samples

    @property
    def _groups(self) -> int:
        return -(-self._blocks // self.group_blocks)

    def _span(self, group: int) -> range:
        first, end = (-(-n * self._blocks // self._groups) for n in (group, group + 1))
        stop = self.length if group == self._groups - 1 else end * self.block_samples
        return range(first * self.block_samples, stop)

    def _group_at(self, positions: Array) -> Array:
        blocks = np.minimum(positions // self.block_samples, self._blocks - 1)
        return np.asarray(blocks * self._groups // self._blocks)
