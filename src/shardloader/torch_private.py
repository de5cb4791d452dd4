"""Every private or legacy part of torch that this package uses. Check these on a new torch."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch.utils.data import dataloader as _dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

_segments: ContextVar[Callable[[int], Any] | None] = ContextVar("segments", default=None)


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
        if (new_bytes := _segments.get()) and torch.device(device).type == "cpu":
            return torch.from_numpy(new_bytes(size)).untyped_storage()
        return cls(size, device=device)

    torch.UntypedStorage._new_shared = classmethod(new_private)  # type: ignore[method-assign, assignment]


@contextmanager
def segments_from(new_bytes: Callable[[int], Any]) -> Iterator[None]:
    """After `forbid_shared_segments`: meanwhile, this thread gets such arrays in their place."""
    token = _segments.set(new_bytes)
    try:
        yield
    finally:
        _segments.reset(token)


def is_unshared_storage(value: object) -> bool:
    storage_type = getattr(torch, "TypedStorage", None)
    return bool(storage_type and isinstance(value, storage_type) and not value._is_shared())


def is_datapipe(dataset: object) -> bool:
    """Whether it is an IterDataPipe. Those are on their way out of torch, and need not exist."""
    return isinstance(dataset, getattr(torch.utils.data, "IterDataPipe", ()))


def is_any_datapipe(dataset: object) -> bool:
    return is_datapipe(dataset) or isinstance(dataset, getattr(torch.utils.data, "MapDataPipe", ()))


def shuffle_datapipe(datapipe: Any, shuffle: bool) -> Any:
    """Turn its shufflers on or off. One is added at the end if it has none."""
    return torch.utils.data.graph_settings.apply_shuffle_settings(datapipe, shuffle)


def seed_datapipe(datapipe: Any, seed: int) -> None:
    torch.utils.data.graph_settings.apply_random_seed(datapipe, torch.Generator().manual_seed(seed))


def shard_datapipe(datapipe: Any, share: int, shares: int) -> None:
    torch.utils.data.graph_settings.apply_sharding(datapipe, shares, share)


# What follows is for `shardloader run`.


class Changed(ImportError):
    """This torch lacks a private name, or uses it in another way."""


@contextmanager
def _noticing_changes() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise Changed(f"the inside of torch {torch.__version__} has changed ({error})") from error


def replace_iterator(
    make: Callable[[Any, Callable[[], Any]], Any], note_other: Callable[[Any, Any], None]
) -> Callable[[], None]:
    """Have `make(loader, make_stock)` give DataLoader's iterators. The result takes that back.

    `note_other(loader, iterator)` hears of each iterator with workers that is no StockIterator.
    """
    with _noticing_changes():
        _try_the_names()
        loader_type: Any = torch.utils.data.DataLoader
        base: Any = _dataloader._BaseDataLoaderIter
        get_iterator, initialise = loader_type._get_iterator, base.__init__

    def noting(iterator: Any, loader: Any, *more: Any, **keywords: Any) -> None:
        if loader.num_workers and not isinstance(iterator, StockIterator):
            note_other(loader, iterator)
        initialise(iterator, loader, *more, **keywords)

    def restore() -> None:
        loader_type._get_iterator, base.__init__ = get_iterator, initialise

    loader_type._get_iterator = lambda loader: make(loader, partial(get_iterator, loader))
    base.__init__ = noting
    return restore


def _try_the_names() -> None:
    """Those that only a worker would miss, and those that StockIterator overrides."""
    attrgetter("_reset", "_next_data", "_next_index", "_shutdown_workers")(_MultiProcessingIter)
    attrgetter("_sharding_worker_init_fn", "_utils.pin_memory.pin_memory")(_dataloader)
    attrgetter("_utils.ExceptionWrapper.reraise", "UntypedStorage._new_shared")(torch)
    _worker._generate_state(0, 0)
    _worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=[0])  # type: ignore[arg-type]
    kinds = _dataloader._DatasetKind
    kinds.create_fetcher(kinds.Map, [0], True, list, False).fetch([0])


@dataclass(frozen=True)
class StockWorkerSetup:
    """What torch tells its workers, and what they do with it."""

    dataset: Any
    is_iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    datapipe_seed: int
    world_size: int
    rank: int

    def become_worker(self, worker: int, workers: int, base_seed: int) -> None:
        seed = base_seed + worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(_worker._generate_state(base_seed, worker))
        self.seed_datapipe(self.datapipe_seed)
        set_worker_info(worker, workers, seed, self.dataset)
        if is_any_datapipe(self.dataset):
            _dataloader._sharding_worker_init_fn(None, self.world_size, self.rank, worker)

    def seed_datapipe(self, seed: int) -> None:
        if is_datapipe(self.dataset):
            seed_datapipe(self.dataset, seed)

    def fetcher(self, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Begins a pass, and returns the function from a sampler's indices to their batch."""
        kinds = _dataloader._DatasetKind
        kind = kinds.Iterable if self.is_iterable else kinds.Map
        fetcher = kinds.create_fetcher(kind, self.dataset, self.batched, collate, self.drop_last)
        return fetcher.fetch  # type: ignore[no-any-return]


def as_reraised(error: BaseException, trace: str, worker: int) -> BaseException:
    """What the stock loader raises for a worker's `error`."""
    where = f"in DataLoader worker process {worker}"
    wrapper = torch._utils.ExceptionWrapper((type(error), error, None), where)
    wrapper.exc_msg = trace
    try:
        wrapper.reraise()
    except Exception as reraised:
        return reraised.with_traceback(None)
    return error


_MultiProcessingIter: Any = getattr(_dataloader, "_MultiProcessingDataLoaderIter", object)


class StockIterator(_MultiProcessingIter):  # type: ignore[misc]
    """The stock iterator without its queues and processes, which a subclass supplies.

    It is of torch's type because Lightning and many scripts stop workers through that.
    """

    def __init__(self, loader: Any) -> None:
        _dataloader._BaseDataLoaderIter.__init__(self, loader)  # This draws the seeds.
        with _noticing_changes():
            self.world_size: int = self._world_size
            self.base_seed: int = self._base_seed
            self.pin_function: Callable[[Any], Any] | None = None
            if self._pin_memory:
                pin_memory = _dataloader._utils.pin_memory.pin_memory  # type: ignore[attr-defined]
                self.pin_function = partial(pin_memory, device=self._pin_memory_device)
            self.worker_setup = StockWorkerSetup(
                dataset=self._dataset,
                is_iterable=self._dataset_kind == _dataloader._DatasetKind.Iterable,
                batched=self._auto_collation,
                collate_fn=self._collate_fn,
                drop_last=self._drop_last,
                datapipe_seed=self.datapipe_seed,
                world_size=self._world_size,
                rank=self._rank,
            )

    def begin_pass(self, loader: Any) -> None:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def stop_workers(self) -> None:
        raise NotImplementedError

    def worker_processes(self) -> list[Any]:
        raise NotImplementedError

    def begun(self, loader: Any) -> StockIterator:
        """Begin the first pass, as the end of torch's constructor does."""
        self._reset(loader, first_iter=True)
        return self

    def next_indices(self) -> Any:
        """From the sampler. Raises StopIteration at its end."""
        return self._next_index()

    @property
    def datapipe_seed(self) -> int:
        """Of the present pass."""
        return self._shared_seed or 0

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        _dataloader._BaseDataLoaderIter._reset(self, loader, first_iter)
        self.begin_pass(loader)

    def _next_data(self) -> Any:
        return self.next_batch()

    def _shutdown_workers(self) -> None:
        self.stop_workers()

    @property
    def _workers(self) -> list[Any]:
        return self.worker_processes()
