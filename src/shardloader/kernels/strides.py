"""Kernels take a strided array as one run of memory, and step through it themselves."""

from numpy.lib.stride_tricks import as_strided

from shardloader.schema import Array


def lies_in_rows(array: Array) -> bool:
    """Whether a kernel can step through `flat(array)`."""
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return is_regular and array.strides[-1] == array.itemsize


def span(array: Array) -> int:
    """How many items lie in memory from its first to its last."""
    axes = zip(array.shape, array.strides, strict=True)
    return int(1 + sum((n - 1) * stride for n, stride in axes) // array.itemsize)


def flat(array: Array) -> Array:
    """All memory from its first item to its last."""
    if array.flags.c_contiguous:
        return array.reshape(-1)
    return as_strided(array, (span(array),), (array.itemsize,))
