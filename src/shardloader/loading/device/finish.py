"""What is done to a batch on the consumer's stream, where it is ordered with the model's work."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from shardloader.datasets.tensors import map_leaves
from shardloader.loading.batch.seeds import Seeder
from shardloader.loading.device import backend as devices
from shardloader.loading.order.plan import BatchRequest
from shardloader.sampling.order import mix


class Finish:
    """`casts` is keyed by field name, or by place where batches are tuples."""

    def __init__(
        self,
        device: torch.device | None,
        casts: Mapping[Any, torch.dtype],
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self._device, self._casts, self._transform = device, casts, transform
        self._seeder = Seeder(transform)

    def __call__(self, batch: Any, request: BatchRequest) -> Any:
        if self._casts:  # Before MPS, which is moved to below, can narrow a float64.
            batch = self._cast(batch)
        if self._device:  # What the side stream left: all on MPS, and objects with their own to().
            batch = map_leaves(batch, partial(devices.move, device=self._device))
        if self._transform is None:
            return batch
        if request.indices is None:  # An IterableDataset has no position to seed from.
            return self._transform(batch)
        key = mix(request.key)
        on_device = devices.seeded(self._device, key >> 1) if self._device else nullcontext()
        with self._seeder.preserved(), on_device:
            self._seeder.seed(key)
            return self._transform(batch)

    def _cast(self, batch: Any) -> Any:
        casts = self._casts
        if isinstance(batch, Mapping):
            return {
                **batch,
                **{name: batch[name].to(casts[name]) for name in casts if name in batch},
            }
        if isinstance(batch, tuple | list) and all(isinstance(place, int) for place in casts):
            return type(batch)(v.to(casts[n]) if n in casts else v for n, v in enumerate(batch))
        raise TypeError("dtype= names fields, so the transform must return a dict of them.")
