"""Find out where a worker is stuck, or where it was when it crashed."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import reduction
from typing import Any

_ANSWER_SECONDS = 1.0


def _scratch_file() -> Any:
    if hasattr(os, "memfd_create"):  # A locked-down container may have no folder to write in.
        return open(os.memfd_create("worker-stack"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class StackLog:
    """A self-deleting file in which a worker leaves its Python stack, even from a segfault."""

    def __init__(self) -> None:
        self._file = _scratch_file()
        self._fd: int = self._file.fileno()

    def read(self) -> str:
        self._file.seek(0)
        return str(self._file.read().decode(errors="replace").strip())

    def close(self) -> None:
        self._file.close()

    if sys.platform == "win32":

        def __getstate__(self) -> Any:
            return self._file.name

        def __setstate__(self, name: str) -> None:
            self._fd = os.open(name, os.O_WRONLY | os.O_TEMPORARY)

        def install(self) -> None:
            faulthandler.enable(self._fd)

        def watch(self, timeout: float) -> None:
            """Windows has no signal to ask with, so the worker reports just before time is up."""
            os.ftruncate(self._fd, 0)
            os.lseek(self._fd, 0, os.SEEK_SET)
            faulthandler.dump_traceback_later(timeout * 0.8, file=self._fd)

        def unwatch(self) -> None:
            faulthandler.cancel_dump_traceback_later()

        def ask(self, pid: int) -> str:
            return self.read()

    else:

        def __getstate__(self) -> Any:
            return reduction.DupFd(self._fd)

        def __setstate__(self, duplicate: Any) -> None:
            self._fd = duplicate.detach()

        def install(self) -> None:
            # Inherited, it may count as enabled with its handlers gone: Lightning resets them.
            faulthandler.disable()
            faulthandler.enable(self._fd)
            # Harmless by default and unused by schedulers, unlike SIGUSR1 and SIGUSR2. It goes to
            # the main thread, and the stacks of threads that keep running cannot be read safely.
            faulthandler.register(signal.SIGURG, self._fd, all_threads=False)

        def watch(self, timeout: float) -> None:
            """Nothing to prepare: `ask` sends a signal."""

        def unwatch(self) -> None:
            """Nothing to undo."""

        def ask(self, pid: int) -> str:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGURG)
            deadline = time.monotonic() + _ANSWER_SECONDS
            written = 0
            while time.monotonic() < deadline:
                time.sleep(0.02)
                before, written = written, os.fstat(self._fd).st_size
                if written and written == before:  # The worker has finished writing.
                    break
            stack = self.read()
            self._file.seek(0)  # The worker may live on, and its next stack must stand alone.
            self._file.truncate()
            return stack
