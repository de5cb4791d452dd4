"""Random numbers, computed from each sample's draw: one 64-bit number.

A resumed run must see the same samples, so nothing here uses a library's generator. Each step has
a stream of numbers of its own, so adding or removing a step leaves the others' values alone.
"""

from __future__ import annotations

import math
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from shardloader.sampling.order import hashed, mix, uniform
from shardloader.schema import Array

_ONE = np.ones((), np.uint64)
_FEW_KEYS = 10  # Up to here, Python's integers are faster than NumPy's calls.


def fresh_draws(count: int) -> Array:
    """For where no loader hands out draws. Like any augmentation, they follow torch's generator."""
    draws: Array = torch.randint(2**62, (count,), device="cpu").numpy()
    return draws.astype(np.uint64)


def mixed(keys: Array) -> Array:
    """`sampling.order.mix` of each key. `mixed(mixed(a) ^ b)` is `mix(a, b)`."""
    if keys.size > _FEW_KEYS:
        return hashed(_ONE, keys)
    return np.array(list(map(mix, keys.ravel().tolist())), np.uint64).reshape(keys.shape)


@cache
def key_of(name: str) -> np.uint64:
    return np.uint64(zlib.crc32(name.encode()))


class Streams(NamedTuple):
    """One step's random numbers, with a row for each sample or channel that it draws for.

    `bits` and `shares` are the same numbers. `sample_keys` is the step's key for the row's sample.
    """

    bits: Array
    shares: Array
    sample_keys: Array

    @classmethod
    def of(cls, keys: Array, count: int, sample_keys: Array) -> Streams:
        """The first numbers of each key's stream. `keys` may have a first axis of steps."""
        bits = mixed(keys[..., np.newaxis] + np.arange(1, count + 1, dtype=np.uint64))
        return cls(bits, (bits >> 11) * 2.0**-53, sample_keys)

    def of_step(self, number: int) -> Streams:
        """Without the first number, which decides whether the step is taken."""
        own = number, slice(None), slice(1, None)
        return Streams(self.bits[own], self.shares[own], self.sample_keys[number])

    def between(self, low: float, high: float, columns: int | slice = 0) -> Array:
        return low + (high - low) * self.shares[:, columns]

    def around_one(self, low: float, high: float) -> Array:
        """As often below 1 as above it, as nnU-Net draws its factors."""
        if not low < 1 < high:
            return self.between(low, high)
        side, share = self.shares[:, 0], self.shares[:, 1]
        return np.where(side < 0.5, low + (1 - low) * share, 1 + (high - 1) * share)

    def knots(self, shape: tuple[int, ...], low: float, high: float) -> Array:
        """For each row, evenly drawn values within plus and minus a limit from this range."""
        shares = uniform(np.arange(math.prod(shape)), self.bits[:, 1:2])
        return np.reshape((2 * shares - 1) * self.between(low, high, slice(1)), (-1, *shape))

    def shared(self, name: str) -> Streams:
        """One more number, which is the same for all channels and fields of a sample."""
        return Streams.of(mixed(self.sample_keys ^ key_of(name)), 1, self.sample_keys)
