"""Every private or legacy part of torch that this package uses. Check these on a new torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.data
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker


def collate_with(samples: Sequence[Any], handlers: Mapping[type, Callable[..., Any]]) -> Any:
    """torch's default_collate, with `handlers` in place of its own for those types."""
    all_handlers: dict[Any, Any] = {**_collate.default_collate_fn_map, **handlers}
    return _collate.collate(samples, collate_fn_map=all_handlers)


def collate_tensors(tensors: list[Any], handlers: Any) -> Any:
    return _collate.collate_tensor_fn(tensors, collate_fn_map=handlers)


def collate_arrays(arrays: list[Any], handlers: Any) -> Any:
    return _collate.collate_numpy_array_fn(arrays, collate_fn_map=handlers)


def set_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    """Make get_worker_info() answer in this process as it does in a stock worker."""
    _worker._worker_info = _worker.WorkerInfo(
        id=worker, num_workers=workers, seed=seed, dataset=dataset
    )


def forbid_shared_segments() -> None:
    """In a worker, default_collate and its imitators ask for a shared segment for each batch."""

    def new_private(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        return cls(size, device=device)

    torch.UntypedStorage._new_shared = classmethod(new_private)  # type: ignore[method-assign, assignment]


def is_unshared_storage(value: object) -> bool:
    storage_type = getattr(torch, "TypedStorage", None)
    return bool(storage_type and isinstance(value, storage_type) and not value._is_shared())


def is_datapipe(dataset: object) -> bool:
    """Whether it is an IterDataPipe. Those are on their way out of torch, and need not exist."""
    return isinstance(dataset, getattr(torch.utils.data, "IterDataPipe", ()))


def shuffle_datapipe(datapipe: Any, shuffle: bool) -> Any:
    """Turn its shufflers on or off. One is added at the end if it has none."""
    return torch.utils.data.graph_settings.apply_shuffle_settings(datapipe, shuffle)


def seed_datapipe(datapipe: Any, seed: int) -> None:
    torch.utils.data.graph_settings.apply_random_seed(datapipe, torch.Generator().manual_seed(seed))


def shard_datapipe(datapipe: Any, share: int, shares: int) -> None:
    torch.utils.data.graph_settings.apply_sharding(datapipe, shares, share)
