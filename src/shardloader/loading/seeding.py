"""Seed the generators that user code draws from, and put them back afterwards."""

import functools
import random
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardloader.sampling.order import mix

_MAX_ITEMS = 256  # A longer list or dict holds data, not transforms.
_MAX_OBJECTS = 50_000
_ATOMS = (str, bytes, int, float, type, types.ModuleType, np.ndarray, torch.Tensor, type(None))


class Seeder:
    """Covers the global generators, and those of the MONAI transforms reachable from `roots`."""

    def __init__(self, *roots: object) -> None:
        self._randomizables = _find_randomizables(roots)

    def seed(self, key: int) -> None:
        random.seed(key)
        np.random.seed(key >> 32)
        # torch.manual_seed would also seed every device, at a hundred times the cost.
        torch.default_generator.manual_seed(mix(key))
        for number, owner in enumerate(self._randomizables):
            owner.R.seed(mix(key, number) >> 32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        generators = [np.random, *(owner.R for owner in self._randomizables)]
        states = [generator.get_state() for generator in generators]
        python_state, torch_state = random.getstate(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            torch.set_rng_state(torch_state)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _find_randomizables(roots: tuple[object, ...]) -> list[Any]:
    """In an order that is the same in every process, since it decides who gets which seed."""
    monai = sys.modules.get("monai.transforms")
    if monai is None:
        return []
    found = [monai.Randomizable]  # Its class-level generator serves those without their own.
    queue = [root for root in roots if not isinstance(root, _ATOMS)]
    seen = set(map(id, queue))
    for value in islice(queue, _MAX_OBJECTS):  # The queue grows while it is walked.
        if isinstance(value, monai.Randomizable):
            found.append(value)
        for part in _parts(value):
            if id(part) not in seen and not isinstance(part, _ATOMS):
                seen.add(id(part))
                queue.append(part)
    return found


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*named, *_closure(value), value.__defaults__]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__")]
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
