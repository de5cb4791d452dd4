"""Hand pictures to the kernel that resizes them. It needs Numba."""

import numpy as np

from shardloader.augmentation.scratch import scratch
from shardloader.kernels import pictures
from shardloader.kernels.intrinsics import LANES
from shardloader.kernels.strides import flat, lies_in_rows
from shardloader.schema import Array


def prepare() -> None:
    pictures.resize.compiled()


def resize(sources: Array, boxes: Array, windows: Array, fill: float, out: Array) -> None:
    """See `sampling.resize`."""
    (_, channels, _, width), (_, apart, pitch, step) = sources.shape, sources.strides
    together = channels if apart == 1 and step == channels and pitch > 0 else 1  # As in a JPEG.
    if together == 1 and not lies_in_rows(sources):
        sources = np.array(sources, order="C")
    size, spans = out.shape[2:], abs(windows[:, 1] - windows[:, 0]).max(0).tolist()
    working = []
    for length, span in zip(size, spans, strict=True):
        taps = 2 * int(span / length) + 4
        working += [np.empty((length, 2), np.int64), np.empty((length, taps), np.float32)]
    longest = (max(width * together, size[1]) // LANES + 1) * LANES
    lines = scratch("lines", (LANES, longest))
    lines.fill(0)  # What is left from other work could be a denormal float, which is slow.
    working += [lines, scratch("turned", (LANES * (longest + LANES),))]
    strides = np.array([*sources.strides[:3], together])
    pictures.resize(flat(sources), strides, boxes, windows, fill, out, *working)
