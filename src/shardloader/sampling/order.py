"""Which sample stands at a position, computed and never stored.

Saved loader states rely on these exact results, so nothing here uses a library's generator,
whose stream may change between releases.
"""

import numpy as np

from shardloader.schema import Array

_MASK = 2**64 - 1
_GOLDEN, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
# A Feistel network over a few bits is visibly uneven. Up to here, sort random keys instead.
_SORTED_UP_TO = 4096
_ROUNDS = 6


def mix(*values: int) -> int:
    """One well-spread 64-bit key from several integers."""
    key = 0
    for value in values:
        key = ((key ^ value) + _GOLDEN) & _MASK
        key = (key ^ key >> 30) * _MIX_1 & _MASK
        key = (key ^ key >> 27) * _MIX_2 & _MASK
        key ^= key >> 31
    return key


def hashed(values: Array, key: int | Array) -> Array:
    """An independent-looking uint64 for each value."""
    bits = values.astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(key, np.uint64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(_MIX_1)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(_MIX_2)
    return np.asarray(bits ^ bits >> np.uint64(31))


def uniform(values: Array, key: int | Array) -> Array:
    """A float in [0, 1) for each value."""
    return (hashed(values, key) >> np.uint64(11)) * 2.0**-53


def draw(positions: Array, cumulative_weights: Array, key: int) -> Array:
    """One weighted draw, with replacement, for each position."""
    targets = uniform(positions, key) * cumulative_weights[-1]
    return np.asarray(cumulative_weights.searchsorted(targets, "right"), np.int64)


def permute(positions: Array, length: int, key: int) -> Array:
    """The entries at `positions` of a random permutation of range(length)."""
    if length <= _SORTED_UP_TO:
        return np.asarray(hashed(np.arange(length), key).argsort()[positions], np.int64)
    indices = _feistel(positions, length, key)
    # The network's domain is slightly larger than `length`: walk on until back inside.
    while len(outside := np.flatnonzero(indices >= length)):
        indices[outside] = _feistel(indices[outside], length, key)
    return indices


def _feistel(values: Array, length: int, key: int) -> Array:
    """Shuffle a near-square grid of rows x 2**bits cells, by turns along rows and columns."""
    bits = length.bit_length() // 2
    rows = np.uint32(-(-length >> bits))
    row, column = (values >> bits).astype(np.uint32), (values & (1 << bits) - 1).astype(np.uint32)
    for turn in range(0, _ROUNDS, 2):
        row += _scramble(column, mix(key, turn)) >> np.uint32(1)
        row -= row // rows * rows  # NumPy vectorises this division, but not `%`.
        column ^= _scramble(row, mix(key, turn + 1)) >> np.uint32(32 - bits)
    return np.asarray(row.astype(np.int64) << bits | column)


def _scramble(half: Array, key: int) -> Array:
    bits: Array = half + np.uint32(key >> 32)
    bits *= np.uint32(_MIX_1 & 0xFFFFFFFF)
    bits ^= bits >> np.uint32(15)
    bits ^= np.uint32(key & 0xFFFFFFFF)
    bits *= np.uint32(_MIX_2 & 0xFFFFFFFF)
    return bits
