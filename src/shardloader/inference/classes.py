"""From scores to classes, on the scores' own grid or on that of the source file."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch

from shardloader.inference.placing import Placing, positions
from shardloader.schema import Array

_VOXELS_AT_ONCE = 1 << 20
_SCORES_AT_ONCE = 1 << 20
_DISPUTED = -1


def class_type(count: int) -> torch.dtype:
    """The type that holds the numbers of `count` classes."""
    if count < 2:
        raise ValueError(
            f"argmax=True chooses among channels, but the scores have {count}. For one sigmoid "
            "output p, give torch.cat([1 - p, p]) along the channel axis."
        )
    return torch.uint8 if count <= 256 else torch.int32


def classes_of(scores: torch.Tensor) -> torch.Tensor:
    """`scores.argmax(0)`, which on a CPU takes five times as long as this loop."""
    best = scores[0].to(torch.promote_types(scores.dtype, torch.float32), copy=True)
    classes, is_better = torch.zeros_like(best), torch.empty_like(best)
    for number in range(1, len(scores)):
        channel = scores[number].to(best.dtype)
        torch.gt(channel, best, out=is_better)
        torch.maximum(classes, is_better.mul_(number), out=classes)
        torch.maximum(best, channel, out=best)
    if best.isnan().any():
        raise ValueError("Some scores are NaN, so no class is the best. Check the model's output.")
    return classes.to(class_type(len(scores)))


class SourceClasses:
    """The class of each voxel of a source file: the best of its interpolated scores.

    It is filled in from blocks of scores. If the placing interpolates, neighbouring blocks must
    share a layer of voxels, so that each position lies within one.
    """

    def __init__(self, placing: Placing, count: int) -> None:
        self.placing = placing
        self._classes = torch.zeros(placing.source.extent, dtype=class_type(count)).numpy()

    def add(self, scores: torch.Tensor, classes: torch.Tensor, start: Sequence[int]) -> None:
        """Take a block (C, X, Y, Z) that begins at `start`, and its `classes_of`."""
        placing, scores = self.placing, scores.contiguous()
        agreed = classes.numpy(force=True)
        if placing.interpolates:
            agreed = _where_neighbours_agree(agreed)
        for box in _slabs(placing.source_box(start, agreed.shape)):
            places, is_within = [], np.ones((), bool)
            for axis, at in enumerate(positions(placing.to_predicted, box)):
                at = at if placing.interpolates else at.round()
                at = at.clip(0, placing.predicted.extent[axis] - 1) - start[axis]
                places.append(at.clip(0, agreed.shape[axis] - 1))
                is_within = is_within & (places[axis] == at)
            found = agreed[tuple(at.astype(np.intp) for at in places)]
            if placing.interpolates:
                is_disputed = (found == _DISPUTED) & is_within
                points = [np.broadcast_to(at, found.shape)[is_disputed] for at in places]
                found[is_disputed] = _interpolated_classes(scores, np.array(points))
            np.copyto(self._classes[box], found, "unsafe", is_within)

    def finished(self) -> Array:
        return self.placing.without_cropped(self._classes)


def _where_neighbours_agree(classes: Array) -> Array:
    """A class that wins at all eight corners of a cell wins within it. Most cells are such."""
    agreed = classes.astype(np.int32)
    for axis in range(3):
        layers = np.moveaxis(agreed, axis, 0)
        layers[:-1][layers[:-1] != layers[1:]] = _DISPUTED
    return agreed


def _slabs(box: tuple[slice, ...]) -> Iterator[tuple[slice, ...]]:
    planes, rows, columns = box
    area = (rows.stop - rows.start) * (columns.stop - columns.start)
    step = max(_VOXELS_AT_ONCE // max(area, 1), 1)
    for first in range(planes.start, planes.stop if area else 0, step):
        yield slice(first, min(first + step, planes.stop)), rows, columns


def _interpolated_classes(scores: torch.Tensor, points: Array) -> Array:
    """The best class at each of the points (3, N), by linear interpolation."""
    classes, step = np.empty(points.shape[1], np.int32), max(_SCORES_AT_ONCE // len(scores), 1)
    for first in range(0, len(classes), step):
        some = points[:, first : first + step]
        ways = (some % 1).astype(np.float32)
        sides = (np.floor(some).astype(np.intp), 1 - ways), (np.ceil(some).astype(np.intp), ways)
        total = torch.zeros((len(scores), some.shape[1]), dtype=torch.float32, device=scores.device)
        for corner in product(sides, repeat=3):
            voxels = [voxel[axis] for axis, (voxel, _) in enumerate(corner)]
            weights = np.prod([weight[axis] for axis, (_, weight) in enumerate(corner)], axis=0)
            flat = torch.as_tensor(np.ravel_multi_index(voxels, scores.shape[1:]))
            values = scores.flatten(1).gather(1, flat.to(scores.device).expand(len(scores), -1))
            total.addcmul_(values.float(), torch.as_tensor(weights, device=scores.device))
        classes[first : first + step] = classes_of(total).numpy(force=True)
    return classes
