"""Find out where a worker was, and why it died."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
from multiprocessing import reduction
from typing import Any

from shardloader.machine import oom_kills

_ANSWER_SECONDS = 1.0
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE"}


class StackLog:
    """A self-deleting file in which a worker leaves its Python stack, even from a segfault."""

    def __init__(self) -> None:
        self._file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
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
            os.kill(pid, signal.SIGURG)
            deadline = time.monotonic() + _ANSWER_SECONDS
            sizes = [0]
            while time.monotonic() < deadline and not (
                len(sizes) > 1 and sizes[-2] == sizes[-1] > 0
            ):
                time.sleep(0.02)
                sizes.append(os.fstat(self._fd).st_size)
            return self.read()


def cause_of_death(exit_code: int, oom_kills_before: int | None) -> str:
    if exit_code >= 0:
        if exit_code >= 0xC0000000:
            return f"crashed in native code with Windows status {exit_code:#x}"
        return f"exited with code {exit_code}"
    name = {int(known): known.name for known in signal.Signals}.get(-exit_code, "a signal")
    cause = f"was killed by {name} ({signal.strsignal(-exit_code)})"
    if name in _CRASHES:
        return f"{cause}: a crash in native code, not a lack of memory"
    if name == "SIGBUS":
        return f"{cause}: a mapped file shrank, or its storage failed"
    if name != "SIGKILL":
        return cause
    kills = oom_kills()
    if kills is None or oom_kills_before is None:
        return f"{cause}: probably out of memory, or else killed by a scheduler or a person"
    if kills > oom_kills_before:
        return f"{cause}: out of memory. Lower num_workers or memory_limit, or ask for more memory"
    return f"{cause} from outside: the kernel reports no out-of-memory kill"
