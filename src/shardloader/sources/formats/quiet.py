"""Keep decoders' chatter off the terminal. What matters is raised, or put in a Header."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_DECODERS = r"(PIL|pydicom|pylibjpeg|openjpeg|nibabel|nrrd|tifffile|h5py|numpy|scipy\.ndimage)\b"
# Where a warning with a stack level lands.
_CALLERS = r"shardloader\.(sources\.formats|conversion\.preprocess\.resample)\b"

_lock = threading.Lock()
_filters = ExitStack()
_readers = 0


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Warning filters are global, so the first thread in sets them and the last one restores."""
    global _readers
    with _lock:
        if not _readers:
            _filters.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=f"{_DECODERS}|{_CALLERS}")
        _readers += 1
    try:
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                _filters.close()
