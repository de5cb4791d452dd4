"""Find the objects that a dataset or transform holds, in the same order in every process."""

import functools
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

_MAX_ITEMS = 256  # A longer list or dict holds data, not transforms.
_MAX_OBJECTS = 50_000
_ATOMS = (str, bytes, int, float, type, types.ModuleType, np.ndarray, torch.Tensor, type(None))


def reachable_from(*roots: object) -> Iterator[Any]:
    """Follows attributes, short lists and dicts, and the closures and globals of functions."""
    queue = [root for root in roots if not isinstance(root, _ATOMS)]
    seen = set(map(id, queue))
    for value in islice(queue, _MAX_OBJECTS):  # The queue grows while it is walked.
        yield value
        for part in _parts(value):
            if id(part) not in seen and not issubclass(type(part), _ATOMS):
                seen.add(id(part))
                queue.append(part)


def _parts(value: Any) -> list[Any]:
    kind = type(value)  # isinstance would wake lazy proxies.
    if issubclass(kind, dict | list | tuple):
        items = value.values() if issubclass(kind, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    if kind is types.FunctionType:
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*named, *_closure(value), value.__defaults__]
    if kind is types.MethodType:
        return [value.__self__, value.__func__]
    if issubclass(kind, functools.partial):
        return [value.func, value.args, value.keywords]
    methods = [getattr(kind, name, None) for name in ("__getitem__", "__iter__", "__call__")]
    try:
        return [*object.__getattribute__(value, "__dict__").values(), *methods]
    except AttributeError:
        return methods


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
