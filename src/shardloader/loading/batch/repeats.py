"""Notice when workers draw the same numbers from a generator that the user's code owns.

Every worker starts with a copy of it, as under the stock loader. Some datasets rely on that, so
it is not reseeded. A worker reports the starting state of each one that it has really drawn
from, and the training process warns when it hears of the same state twice.
"""

import copy
import pickle
import random
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from shardloader.loading.batch.reachable import reachable_from

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_WORDS_SEARCHED = 1 << 20

Stream: TypeAlias = tuple[str, int]  # A generator's type, and a hash of its starting state.


class OwnedGenerators:
    """In a worker: the generators reachable from `roots`, apart from the `seeded` ones."""

    def __init__(self, roots: Iterable[object], seeded: Iterable[object]) -> None:
        known = set(map(id, seeded))
        self._unused = [
            (value, _state(value))
            for value in reachable_from(*roots)
            if issubclass(type(value), _KINDS)
            and not isinstance(value, random.SystemRandom)
            and id(value) not in known
        ]
        self._batches = 0

    def newly_used(self) -> list[Stream]:
        """Call after each batch. It looks after the first, second, fourth and so on."""
        self._batches += 1
        if not self._unused or self._batches.bit_count() != 1:
            return []
        streams, unused = [], []
        for generator, start in self._unused:
            if _digest(now := _state(generator)) == _digest(start):
                unused.append((generator, start))
            elif _follows(now, start):
                streams.append((type(generator).__name__, _digest(start)))
        self._unused = unused
        return streams


class RepeatWatch:
    """In the training process, for the loader's whole life: later epochs' workers repeat too."""

    def __init__(self) -> None:
        self._seen: set[Stream] = set()
        self._warned = False

    def note(self, streams: list[Stream]) -> None:
        repeated = self._seen.intersection(streams)
        self._seen.update(streams)
        if repeated and not self._warned:
            self._warned = True
            warnings.warn(
                f"The dataset or transform owns a random generator (a {repeated.pop()[0]}), and "
                "each worker starts with the same copy of it, so they draw the same numbers. Seed "
                "it in worker_init_fn from get_worker_info().seed, or draw from the global "
                "generators of random, NumPy or torch, which are seeded for each batch.",
                RuntimeWarning,
                stacklevel=2,
            )


def _state(generator: Any) -> dict[str, Any]:
    """In the form that NumPy gives it, which says which algorithm it belongs to."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state().numpy()
        return {"bit_generator": "torch", "seed": generator.initial_seed(), "state": state}
    if isinstance(generator, random.Random):
        *key, position = generator.getstate()[1]
        return {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    return copy.deepcopy(dict(generator.bit_generator.state))


def _follows(now: dict[str, Any], start: dict[str, Any]) -> bool:
    """Whether it got there by drawing. One that the dataset seeds for each sample is fine."""
    if start["bit_generator"] != "MT19937":  # NumPy's newer ones have no method to seed them again.
        return now.get("seed") == start.get("seed")
    ahead, here = np.random.MT19937(), np.random.MT19937()
    ahead.state, here.state = start, now  # type: ignore[assignment]
    return here.random_raw(2).tobytes() in ahead.random_raw(_WORDS_SEARCHED).tobytes()


def _digest(state: dict[str, Any]) -> int:
    return xxhash.xxh3_64_intdigest(pickle.dumps(state))
