"""A mask file's values as class numbers, in the narrowest type."""

import numpy as np

from shardloader.schema import Array

_MASK_TYPES = (np.uint8, np.int16, np.int32)
# Masks saved as scaled integers come back a hair off their whole numbers.
_WHOLE_NUMBER_TOLERANCE = 1e-3


def as_mask(array: Array) -> Array:
    """Cast to the first of uint8, int16 and int32 that holds it. Raises ValueError if none does."""
    if array.dtype.kind == "c":
        raise ValueError("it holds complex numbers")
    if array.dtype in (np.uint8, np.bool_) or not array.size:
        return array.astype(np.uint8, copy=False)
    whole = array
    if array.dtype.kind == "f":
        whole = np.rint(array)
        with np.errstate(invalid="ignore"):
            near = np.abs(array - whole) <= _WHOLE_NUMBER_TOLERANCE
        if not near.all():
            raise ValueError(f"it holds {array[~near][0]:g}, which is not a whole number")
    low, high = int(whole.min()), int(whole.max())
    for dtype in _MASK_TYPES:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return whole.astype(dtype, copy=False)
    raise ValueError(f"its values run from {low} to {high}, beyond int32")


def as_grey(picture: Array) -> Array:
    """The first channel. Raises ValueError if the others show something that it does not."""
    grey, colours = picture[0], 3 if len(picture) >= 3 else 1
    if (picture[1:colours] != grey).any():
        raise ValueError("it is in colour")
    # Alpha that only hides the background is harmless, but some tools draw in alpha alone.
    behind = picture[colours:, grey == grey.min()]
    if (behind != behind[:, :1]).any():
        raise ValueError("it is drawn in its alpha or another extra channel")
    return picture[:1]
