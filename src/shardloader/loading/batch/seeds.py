"""Seed the generators that user code draws from, and put them back afterwards."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardloader.loading.batch.reachable import reachable_from
from shardloader.sampling.order import mix

_INT64_MAX = 2**63 - 1  # So that torch.initial_seed() fits into a tensor.


class Seeder:
    """Covers the global generators, and those of the MONAI transforms reachable from `roots`."""

    def __init__(self, *roots: object) -> None:
        self._transforms = _monai_transforms(roots)
        # Users keep an image's and a mask's transforms in step by giving them one seed. So those
        # that are in the same state now get the same seeds from here on.
        states = [_state(transform.R) for transform in self._transforms]
        numbers = {state: number for number, state in enumerate(states)}
        self._numbers = [numbers[state] for state in states]

    @property
    def generators(self) -> list[object]:
        """All that `seed` reaches."""
        shared = (random.random, np.random.rand)
        owners: list[object] = [function.__self__ for function in shared]  # type: ignore[attr-defined]
        return [*owners, torch.default_generator, *(each.R for each in self._transforms)]

    def seed(self, key: int) -> None:
        random.seed(key)
        np.random.seed(key >> 32)
        # torch.manual_seed would also seed every device, at a hundred times the cost.
        torch.default_generator.manual_seed(mix(key) & _INT64_MAX)
        for number, transform in zip(self._numbers, self._transforms, strict=True):
            transform.R.seed(mix(key, number) >> 32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        generators = [np.random, *(transform.R for transform in self._transforms)]
        states = [generator.get_state() for generator in generators]
        python_state, torch_state = random.getstate(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            torch.set_rng_state(torch_state)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _monai_transforms(roots: tuple[object, ...]) -> list[Any]:
    monai = sys.modules.get("monai.transforms")
    if monai is None:
        return []
    found = (value for value in reachable_from(*roots) if monai.Randomizable in type(value).__mro__)
    return [monai.Randomizable, *found]  # The class's generator serves those without their own.


def _state(generator: np.random.RandomState) -> str:
    state: Any = generator.get_state(legacy=False)["state"]
    return repr({name: np.asarray(value).tolist() for name, value in state.items()})
