"""Compile kernels once for a machine, and share them between processes.

Forked workers inherit what their parent compiled. Spawned workers, other ranks and later runs load
it from Numba's cache. Numba does not lock that cache, and by default puts it beside the source,
which may be read-only or on a shared file system. So it lives in a private folder on the machine's
own temporary disk, and one process uses it at a time.
"""

import logging
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from shardloader.extras import how_to_install
from shardloader.garbage import without_collections

logger = logging.getLogger("shardloader")

Function = Callable[..., Any]
_LOCK_SECONDS = 60
# These let sums be reordered and fused. Unlike fastmath=True, they keep NaN and infinity defined.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # No kernel allocates, and counting references is slow to compile.
}
_to_inline: list[Function] = []


@cache
def has_numba() -> bool:
    try:
        with without_collections():
            import_module("numba")
    except ImportError as error:
        if not _is_worker():  # Its parent has said it already.
            logger.warning(
                "Augmentation and axial slices are several times slower here, and take more "
                "memory, because Numba cannot be imported (%s). %s",
                error,
                how_to_install("augment"),
            )
        return False
    return True


def is_numba_loaded() -> bool:
    """For work that gains from a kernel, but too little to spend a second and 100 MB on Numba."""
    return sys.modules.get("numba") is not None and has_numba()


def _is_worker() -> bool:
    data = sys.modules.get("torch.utils.data")  # Conversion must not import it.
    return data is not None and data.get_worker_info() is not None


class Kernel:
    """A function that is compiled for one signature only, so that no call can start another.

    It may call only its own file and `intrinsics`, because Numba's cache would miss a change
    elsewhere. Its inner loop should run over consecutive memory with unsigned indices, which lets
    LLVM use vector instructions. Every constant is cast, or Numba would compute in 64 bits.
    """

    def __init__(self, function: Function, signature: str) -> None:
        self._function, self._signature = function, signature
        self.compiled = cache(self._compile)

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled()(*arguments)

    def _compile(self, voxel: np.dtype[np.generic] | None = None) -> Function:
        import numba

        while _to_inline:
            numba.extending.register_jitable(forceinline=True, **_OPTIONS)(_to_inline.pop())
        bits = 8 * voxel.itemsize if voxel is not None else 0
        signature = self._signature.format(voxel=voxel, bits=f"uint{bits}")
        arguments = tuple(map(_numba_type, signature.split(", ")))
        try:
            folder = _cache_folder()
            with filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS), without_collections():
                return _compile_through(folder, self._function, arguments)
        except Exception as error:  # A damaged cache file raises whatever unpickling it raises.
            compiled: Function = numba.njit(arguments, **_OPTIONS)(self._function)
            _say_once(f"{type(error).__name__}: {error}")
            return compiled


def kernel(signature: str) -> Callable[[Function], Kernel]:
    """A decorator. Numba is not imported until the kernel is called or compiled.

    A signature lists NumPy types. `float32[2]` is a C-contiguous array with two axes. After `in`,
    it may be read-only. `{voxel}` is the type given to `Kernel.compiled`, and `{bits}` the
    unsigned integer of its width.
    """
    return lambda function: Kernel(function, signature)


def inlined(function: Function) -> Function:
    """A decorator for a plain function that kernels call."""
    _to_inline.append(function)
    return function


def _compile_through(folder: Path, function: Function, arguments: tuple[Any, ...]) -> Function:
    import numba

    config: Any = numba.config
    shared = zlib.crc32(Path(__file__).with_name("intrinsics.py").read_bytes())
    usual, config.CACHE_DIR = config.CACHE_DIR, str(folder / f"{shared:x}")
    try:
        compiled: Function = numba.njit(arguments, cache=True, **_OPTIONS)(function)
        return compiled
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
    import numba

    access, _, kind = argument.rpartition(" ")
    name, _, axes = kind.rstrip("]").partition("[")
    scalar = numba.from_dtype(np.dtype(name))
    if not axes:
        return scalar
    return numba.types.Array(scalar, int(axes), "C", readonly=bool(access))
