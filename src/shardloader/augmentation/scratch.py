"""Working memory that is kept between samples, since fresh pages cost as much as the work."""

import math
import threading

import numpy as np
from numpy.typing import DTypeLike

from shardloader.schema import Array

_buffers = threading.local()


def scratch(purpose: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """An uninitialised array, valid until this thread asks for the same purpose again."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer: Array | None = getattr(_buffers, purpose, None)
    if buffer is None or len(buffer) < nbytes:
        buffer = np.empty(nbytes, np.uint8)
        setattr(_buffers, purpose, buffer)
    return np.ndarray(shape, dtype, buffer)
