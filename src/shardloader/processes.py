"""Child processes that leave signals to their parent, die with it, and can say why they ended."""

import ctypes
import multiprocessing
import multiprocessing.process
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from shardloader.machine import oom_kills

_PR_SET_PDEATHSIG = 1
_WINDOWS_CRASH = 0xC0000000
_WINDOWS_CAUSES = {
    0xC0000005: "an access violation in native code, not a lack of memory",
    0xC0000006: "a mapped file's storage failed",
    0xC0000017: "out of memory. Use fewer workers",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of memory. Use fewer workers, or enlarge the paging file",
}


def _signals(*names: str) -> frozenset[int]:
    return frozenset(int(getattr(signal, name)) for name in names if hasattr(signal, name))


_CRASHES = _signals("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE")
# Terminals and schedulers send these to every process of a job, and mean the script.
_FOR_THE_SCRIPT = _signals("SIGINT", "SIGBREAK", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A process causes these itself. A dataset that limits its time with an alarm needs its handler.
_OWN = _CRASHES | _signals("SIGBUS", "SIGCHLD", "SIGALRM", "SIGVTALRM", "SIGPROF")


def parent_signals() -> frozenset[int]:
    """The signals that are this process's business, and not that of a child it starts now."""
    handled = {
        int(number)
        for number in signal.valid_signals()
        if callable(handler := signal.getsignal(number)) or handler == signal.SIG_IGN
    }
    return _FOR_THE_SCRIPT | (handled - _OWN)


def start_child(context: Any, process: Any) -> None:
    """Start a process of `context` that begins by calling `ignore_signals`."""
    with _signals_held(context.get_start_method() == "fork"):
        process.start()
    # The child may outlast SIGTERM, and multiprocessing would then wait for it for ever at exit.
    process._popen.terminate = process._popen.kill


@contextmanager
def _signals_held(forking: bool) -> Iterator[None]:
    """A forked child has the script's handlers until it drops them, so its signals must wait."""
    if sys.platform == "win32" or not forking:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, parent_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_signals(numbers: frozenset[int]) -> None:
    """In a child: neither run the script's handlers for `parent_signals()` nor die of them."""
    signal.set_wakeup_fd(-1)
    numbers |= parent_signals()  # A spawned child may have set handlers by importing the script.
    for number in numbers:
        # Programs that the child runs would inherit SIG_IGN, and could not be terminated.
        signal.signal(number, _do_nothing if number == signal.SIGTERM else signal.SIG_IGN)
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGTERM, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _do_nothing(*_: object) -> None:
    """Unlike SIG_IGN, a handler is forgotten by exec."""


def die_with_parent(last_words: Callable[[], None] | None = None) -> None:
    """In a child: have a thread end this process once its parent has gone."""

    def watch() -> None:
        _wait_for_parent()
        if last_words:
            last_words()
        os._exit(1)

    threading.Thread(target=watch, name="shardloader-parent-watch", daemon=True).start()


def die_with_parent_thread() -> None:
    """In a child: have Linux kill this process when the thread that started it ends.

    This works even if native code hangs while holding the GIL, which stops `die_with_parent`.
    """
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent and parent.pid == os.getppid():  # Not a fork server's.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


if sys.platform == "win32":
    _KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
    _EXTENDED_LIMITS = 9
    _MAY_SET_QUOTA_AND_TERMINATE = 0x101

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on the 64-bit systems that torch runs on."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", ctypes.c_uint32),
            ("other_limits", ctypes.c_byte * 124),
        )

    def end_with_this_process(pid: int) -> None:
        """Have Windows end a child when this process ends, however that happens.

        The child's own children are left alone, as they would be if it had been killed itself.
        """
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # Open until this process ends.
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
        size = ctypes.sizeof(limits)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size)
        child = ctypes.c_void_p(kernel.OpenProcess(_MAY_SET_QUOTA_AND_TERMINATE, False, pid))
        kernel.AssignProcessToJobObject(job, child)  # This fails if the child has ended already.
        kernel.CloseHandle(child)


def _wait_for_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    first_parent_id, process = os.getppid(), None
    # `is_alive` is not enough: it watches a pipe that every fork of the parent holds open.
    while parent.is_alive() and os.getppid() == first_parent_id:
        try:
            process = process or psutil.Process(parent.pid)
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        except (OSError, MemoryError, psutil.AccessDenied):
            pass  # With no descriptor to spare, the two checks above still work.
        parent.join(1.0)


def has_ended(process: Any) -> bool:
    """Unlike `is_alive`, this is right where the script ignores SIGCHLD or reaps its children."""
    if not process.is_alive() or wait([process.sentinel], 0):
        return True
    if sys.platform != "win32":
        try:
            os.kill(process.pid, 0)  # The child's own children may hold the sentinel open.
        except (ProcessLookupError, PermissionError):
            return True
    return False


def end_child(process: Any) -> int | None:
    """Kill a process if it still runs, and free it. Returns its exit code, unless that is lost."""
    if not has_ended(process):
        process.kill()
    process.join()
    exit_code: int | None = process.exitcode
    if exit_code is None:
        forget_children(lambda child: child is process)  # At exit, its id may be another's.
    else:
        process.close()
    return exit_code


def forget_children(which: Callable[[Any], bool]) -> None:
    """Keep multiprocessing from terminating and joining these processes at exit."""
    children: set[Any] = getattr(multiprocessing.process, "_children", set())
    children -= set(filter(which, list(children)))


def cause_of_death(exit_code: int | None, oom_kills_before: int | None) -> str:
    """Words to follow a process's name, given `machine.oom_kills()` from when it started."""
    if exit_code is None:
        return "ended (the cause is lost, as the script ignores SIGCHLD or reaps its children)"
    if exit_code >= _WINDOWS_CRASH:
        meaning = _WINDOWS_CAUSES.get(exit_code, "a fault in native code")
        return f"crashed with Windows status {exit_code:#x}: {meaning}"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = "a signal"
    with suppress(ValueError):
        name = signal.Signals(-exit_code).name
    cause = f"was killed by {name} ({signal.strsignal(-exit_code)})"
    if -exit_code in _CRASHES:
        return f"{cause}: a crash in native code, not a lack of memory"
    if name == "SIGBUS":
        return f"{cause}: a mapped file shrank, or its storage failed"
    if name != "SIGKILL":
        return cause
    kills = oom_kills()
    if kills is None or oom_kills_before is None:
        return f"{cause}: probably out of memory, or else killed by a scheduler or a person"
    if kills > oom_kills_before:
        return f"{cause}: out of memory. Use fewer workers, or ask for more memory"
    return f"{cause} from outside: the kernel reports no out-of-memory kill"
