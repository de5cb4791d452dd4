"""Tiny files that claim huge images, in formats where that may be true.

Some codecs put a blank image of any size into a few bytes. A damaged header and a nearly empty
mask then look alike, but the mask has an image of its own size somewhere in the tree.
"""

from __future__ import annotations

from collections.abc import Mapping

from shardloader.sizes import format_size
from shardloader.sources.formats.contents import is_believable
from shardloader.sources.formats.item import Header, Item

# The memory that decoding takes, as a multiple of the result. Other formats have a best ratio.
_DECODING_COST = {"dicom": 1, "hdf5": 1, "nrrd": 1, "tiff": 1, "jpeg2000": 4, "webp": 4}


def unbacked_claims(headers: Mapping[Item, Header], sizes: Mapping[Item, int]) -> dict[Item, str]:
    """A message for each item whose size neither its own bytes nor another item bear out."""
    doubtful = {
        item
        for item, header in headers.items()
        if not is_believable(header.nbytes * _DECODING_COST.get(item.format, 0), sizes[item])
    }
    if not doubtful:
        return {}
    backed = {_grid(header) for item, header in headers.items() if item not in doubtful}
    return {
        item: f"{item.path} claims {format_size(headers[item].nbytes)} in {sizes[item]:,} bytes, "
        "and no other file has its shape, so its header is probably damaged. If it really is that "
        "large and nearly blank, put it beside its image, or save it as NIfTI, PNG or .npy."
        for item in doubtful
        if _grid(headers[item]) not in backed
    }


def _grid(header: Header) -> tuple[int, ...]:
    """The largest array's spatial axes. A mask may have them in another order than its image."""
    arrays = sorted(header.arrays.values(), key=lambda array: -array.nbytes)
    shape = arrays[0].shape if arrays else ()
    spatial = shape[-2:] if header.kind == "picture" else shape[-3:]
    return tuple(sorted(size for size in spatial if size > 1))
