"""Compile kernels once for a machine, and share them between processes.

Forked workers inherit what their parent compiled. Spawned workers, other ranks and later runs load
it from Numba's cache. Numba does not lock that cache, and by default puts it beside the source,
which may be read-only or on a shared file system. So it lives in a private folder on the machine's
own temporary disk, and one process uses it at a time.
"""

import logging
import os
import stat
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import numba
import numpy as np

logger = logging.getLogger("shardloader")

Kernel = Callable[..., Any]
_LOCK_SECONDS = 60
# These let sums be reordered and fused. Unlike fastmath=True, they keep NaN and infinity defined.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}


@cache
def compiled(function: Kernel, signature: str) -> Kernel:
    """`function` for these arguments only, so that no call can start another compilation.

    A signature lists NumPy types. `float32[2]` is a C-contiguous array with two axes. After `in`,
    it may be read-only.
    """
    arguments = tuple(map(_numba_type, signature.split(", ")))
    try:
        folder = _cache_folder()
        with filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS):
            return _compile_through(folder, function, arguments)
    except Exception as error:  # A damaged cache file raises whatever unpickling it raises.
        kernel: Kernel = numba.njit(arguments, **_OPTIONS)(function)
        _say_once(f"{type(error).__name__}: {error}")
        return kernel


def _compile_through(folder: Path, function: Kernel, arguments: tuple[Any, ...]) -> Kernel:
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        kernel: Kernel = numba.njit(arguments, cache=True, **_OPTIONS)(function)
        return kernel
    finally:
        config.CACHE_DIR = usual


def _cache_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else None  # Windows's temporary folder is private.
    folder = Path(tempfile.gettempdir()) / f"shardloader-kernels-{user or 0}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    is_private = (
        status.st_uid == user and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o77
    )
    if user is not None and not is_private:  # The cache holds code, so nobody else may write it.
        raise PermissionError(f"{folder} is open to other users")
    return folder


@cache
def _say_once(reason: str) -> None:
    logger.warning(
        "The compiled augmentation cannot be cached (%s), so each new process compiles it again. "
        "Delete shardloader-kernels-* in the temporary folder, or set TMPDIR to another one.",
        reason,
    )


def _numba_type(argument: str) -> Any:
    access, _, kind = argument.rpartition(" ")
    name, _, axes = kind.rstrip("]").partition("[")
    scalar = numba.from_dtype(np.dtype(name))
    if not axes:
        return scalar
    return numba.types.Array(scalar, int(axes), "C", readonly=bool(access))
