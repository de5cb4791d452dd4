"""Replace the iterator that DataLoader makes, and leave to torch whatever cannot be served."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from shardloader.errors import WorkerError

_active: DataLoaderPatch | None = None


def patch_dataloader() -> DataLoaderPatch:
    """Have every DataLoader with workers deliver through the ring, from its next pass on.

    It does for this process what `shardloader run` does for a whole command. Persistent workers
    that are running already stay as they are. Calling it again changes nothing.

    Returns:
        An object whose `undo()` takes it back.
    """
    # Not at the top: under `shardloader run`, importing torch calls this very function.
    import torch  # noqa: F401

    global _active
    _active = _active or DataLoaderPatch()
    return _active


class DataLoaderPatch:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._explained: set[int] = set()  # The ids of loaders that are being handed to torch.
        self._restore: Callable[[], None] | None = None
        try:
            from shardloader.torch_private import replace_iterator

            self._restore = replace_iterator(self._iterator, self._note_other)
        except ImportError as error:
            self._warn("every DataLoader", f"{error}. Upgrade shardloader")

    def undo(self) -> None:
        """Passes that are under way, and persistent workers, go on through the ring."""
        global _active
        restore, self._restore = self._restore, None
        if restore:
            restore()
        if _active is self:
            _active = None

    def _iterator(self, loader: Any, make_stock: Callable[[], Any]) -> Any:
        if not (loader.num_workers and loader.prefetch_factor):  # Without the latter, torch raises.
            return make_stock()
        from torch import default_generator

        generator = loader.generator or default_generator
        before = generator.get_state()
        try:
            _require_processes(loader)
            from shardloader.dataloader.iterator import RingIterator  # Not before it is needed.

            iterator = RingIterator(loader)
        except (ImportError, WorkerError) as error:
            self._warn(f"this {type(loader).__name__}", str(error))
        else:
            return iterator.begun(loader)
        generator.set_state(before)  # torch draws the workers' seed again.
        self._explained.add(id(loader))
        try:
            return make_stock()
        finally:
            self._explained.discard(id(loader))

    def _note_other(self, loader: Any, iterator: Any) -> None:
        if id(loader) not in self._explained:
            reason = f"it makes its own {type(iterator).__name__}"
            self._warn(f"this {type(loader).__name__}", reason)

    def _warn(self, what: str, reason: str) -> None:
        """Once, although a loader makes an iterator for each pass."""
        if what not in self._said:
            self._said.add(what)
            message = f"shardloader leaves {what} to torch, and to /dev/shm: {reason.rstrip('.')}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _require_processes(loader: Any) -> None:
    """MONAI's ThreadDataLoader, for one, can pass threads off as processes."""
    kind = (loader.multiprocessing_context or multiprocessing).Process
    if not (isinstance(kind, type) and issubclass(kind, BaseProcess)):
        raise WorkerError("its workers are not processes")
