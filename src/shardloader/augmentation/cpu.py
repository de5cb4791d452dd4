"""Copy, resample or resize some samples on the CPU: with the kernels, or without Numba in torch."""

import numpy as np
import torch

from shardloader.augmentation import tensors
from shardloader.augmentation.geometry import VoxelMaps
from shardloader.augmentation.layout import Layout
from shardloader.augmentation.step import SizeStep
from shardloader.augmentation.steps.elastic import Elastic
from shardloader.augmentation.steps.flip import Flip
from shardloader.kernels import compiling, mirroring
from shardloader.schema import Array
from shardloader.shards.samples import copy_array


def prepare(layout: Layout) -> None:
    """Compile what it takes to read and move these fields. It needs Numba."""
    flips = any(isinstance(step, Flip) for step in layout.recipe.spatial)
    for name, voxels in layout.voxels.items():
        stored = np.dtype(layout.fields[name].dtype)
        delivered = np.dtype(voxels.delivered_type or stored)
        if not voxels.is_encoded:
            if flips and stored == delivered:
                mirroring.prepare(stored)
        elif stored.kind == "f" or stored.itemsize == 2:
            from shardloader.kernels import unpacking

            unpacking.prepare(delivered)
    moves = [step for step in layout.recipe.spatial if step.blends]
    if not moves:
        return
    from shardloader.augmentation import resampling

    resizes = [step for step in moves if isinstance(step, SizeStep)]
    bends = any(isinstance(step, Elastic) for step in moves)
    for name, voxels in layout.voxels.items():
        if voxels.kind == "picture" and resizes:
            resampling.prepare_resize()
        if voxels.kind != "picture" or moves != resizes:
            dtype = np.dtype(layout.fields[name].dtype)
            resampling.prepare(dtype, voxels.kind == "mask", voxels.rank == 3, bends)


def copy(source: Array, out: Array) -> None:
    """Into a view that may be mirrored, casting to its type."""
    if compiling.has_numba() and mirroring.suits(source, out):
        mirroring.copy(source, out)
    else:
        copy_array(out, source)


def resample(
    sources: Array, maps: VoxelMaps, fill: float, out: Array, nearest: bool, is_3d: bool
) -> None:
    """From (N, C, D, H, W) of any strides, into contiguous `out`: float32, unless `nearest`."""
    if compiling.has_numba():
        from shardloader.augmentation import resampling

        resampling.resample(sources, maps, fill, out, nearest, is_3d)
        return
    sources = sources.astype(out.dtype)
    if nearest:  # torch cannot gather every type, but it can gather their bits.
        bits = f"i{out.itemsize}"
        fill = np.full(1, fill, out.dtype).view(bits).item()
        sources, out = sources.view(bits), out.view(bits)
    volumes, sizes = torch.from_numpy(sources), np.array([out.shape[2:]])
    at = VoxelMaps(maps.matrices, maps.offsets, sizes, maps.knots).beside(volumes).all_positions()
    extents = tensors.upload([sources.shape[2:]], volumes.device)
    out[...] = tensors.sample(volumes, at, extents, fill, nearest).numpy()


def resize(pictures: Array, boxes: Array, windows: Array, fill: float, out: Array) -> None:
    """From uint8 (N, C, H, W) into contiguous float32 `out`, rounded.

    `boxes` (N, 2, 2) has the corner and the size of what may be read. `windows` has the first and
    the last edges of what is shown, counted from that corner. Swapped edges mirror an axis.
    """
    if compiling.has_numba():
        from shardloader.augmentation import resampling

        resampling.resize(pictures, boxes, windows, fill, out)
        return
    for n, ((top, left), (height, width)) in enumerate(boxes.tolist()):
        box = torch.from_numpy(pictures[n, :, top : top + height, left : left + width].copy("K"))
        edges, size = np.sort(windows[n], 0), out.shape[2:]
        if np.allclose(edges, [(0, 0), (height, width)]):
            resized = tensors.resize_picture(box, size)
        else:
            window, extent = (tensors.upload([a], box.device) for a in (edges, (height, width)))
            resized = tensors.resize_windows(box[None], window, extent, size, fill)[0]
        mirrored = np.flatnonzero(windows[n, 0] > windows[n, 1])
        out[n] = np.flip(resized.numpy(), tuple(1 + mirrored))
