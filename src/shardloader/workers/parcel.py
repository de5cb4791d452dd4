"""Give a new process the user's dataset, without hanging if that process dies first.

multiprocessing writes a spawned child's arguments to a pipe, and keeps both ends open. If they do
not fit in the pipe, and the child dies of a missing `__main__` guard, that write never returns.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

from shardloader import processes
from shardloader.ring.pages import Pages
from shardloader.ring.shared import SharedMemory
from shardloader.schema import Array

Contents = TypeVar("Contents")

_LARGE_BYTES = 8 << 20
_POLL_SECONDS = 0.01
# The shared memory holds a byte that the child sets once it has the contents, then their pickle.
_IS_OPENED, _PICKLE = 0, slice(1, None)


class Parcel(Generic[Contents]):
    """An argument of one child. A forked child inherits it, any other reads it from shared memory.

    Keep it until the child has started or ended: Windows frees memory that nobody has mapped.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._shared: SharedMemory | None = None
        self._memory: Array | None = None

    def start_child(self, context: Any, process: Any) -> None:
        """Start the process that has this among its arguments, and let go of the contents."""
        try:
            processes.start_child(context, process)
        finally:
            del self.contents
            if self._shared:
                self._shared.close()
        # Large ones go one at a time. Otherwise every child would need twice its memory at once.
        if self._memory is not None and len(self._memory) > _LARGE_BYTES:
            while not (self._memory[_IS_OPENED] or processes.has_ended(process)):
                process.join(_POLL_SECONDS)
            self._memory = None

    def __getstate__(self) -> tuple[SharedMemory, int]:
        # Not sooner: locks and queues can be pickled only while a process is being started.
        pickled = ForkingPickler.dumps(self.contents)
        nbytes = _PICKLE.start + len(pickled)
        self._shared = SharedMemory()
        self._memory = self._shared.allocate(nbytes)
        Pages(self._memory).reserve(nbytes)
        self._memory.data[_PICKLE] = pickled
        return self._shared, nbytes

    def __setstate__(self, state: tuple[SharedMemory, int]) -> None:
        shared, nbytes = state
        memory = shared.map(nbytes)
        shared.close()
        self.contents = pickle.loads(memory.data[_PICKLE])
        memory[_IS_OPENED] = True
