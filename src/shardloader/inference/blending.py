"""The weighted mean of one volume's patches, in blocks that are handed over once complete.

    patches   |-----------|  |-----------|
                    |-----------|
    blocks    |-----|-----|--|--|--------|

A block takes memory from its first patch to its last. So if the blocks end where patches do, only
the voxels that a patch has covered and another has yet to cover are held.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

import torch

_SCORES_AT_ONCE = 1 << 18  # Bounds the float32 copies that blending makes.


class _Overlap(NamedTuple):
    """What a patch and a block share along one axis."""

    span: tuple[int, int]  # The block's start and stop.
    patches: int  # How many reach into that.
    in_block: slice
    in_patch: slice


@dataclass
class _Block:
    total: torch.Tensor
    weight: torch.Tensor
    missing: int


class Blend:
    """One volume in progress.

    Args:
        extent: That of the volume.
        starts: For each axis, where patches begin. There is a patch for each combination.
        windows: For each axis, the weights along a patch.
        dtype: That of the sums.
        device: Where they are held.
        in_blocks: Whether to cut the volume into blocks. If not, all of it is one.
        shared: How many layers of voxels neighbouring blocks have in common: 0 or 1.
    """

    def __init__(
        self,
        extent: Sequence[int],
        starts: Sequence[Sequence[int]],
        windows: Sequence[torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
        in_blocks: bool,
        shared: int,
    ) -> None:
        self.missing = set(product(*starts))  # The origins of the patches still to come.
        self._unfinished = len(self.missing)  # Those, and any that `add` has begun but not ended.
        self._dtype, self._device = dtype, device
        self._weights = list(map(_weights, extent, starts, windows))
        self._overlaps = [
            _overlaps(length, firsts, len(window), in_blocks, shared)
            for length, firsts, window in zip(extent, starts, windows, strict=True)
        ]
        self._blocks: dict[tuple[tuple[int, int], ...], _Block] = {}

    @property
    def is_complete(self) -> bool:
        """Never, if an error interrupted a patch."""
        return not self._unfinished

    def add(
        self, origin: tuple[int, ...], scores: torch.Tensor
    ) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        """Yields the box and the mean scores of each block that this patch completes."""
        self.missing.remove(origin)
        axes = (one[at].to(self._device) for one, at in zip(self._weights, origin, strict=True))
        window = reduce(lambda grid, axis: grid[..., None] * axis, axes)
        for parts in product(*(one[at] for one, at in zip(self._overlaps, origin, strict=True))):
            spans, counts, in_block, in_patch = zip(*parts, strict=True)
            if spans not in self._blocks:
                shape = [stop - start for start, stop in spans]
                total = window.new_zeros((len(scores), *shape), dtype=self._dtype)
                self._blocks[spans] = _Block(total, window.new_zeros(shape), math.prod(counts))
            block, weights = self._blocks[spans], window[in_patch]
            block.weight[in_block] += weights
            pairs = _split(block.total[(..., *in_block)]), _split(scores[(..., *in_patch)])
            for sums, some in zip(*pairs, strict=True):
                sums += some.to(self._device).float() * weights
            block.missing -= 1
            if not block.missing:
                yield tuple(slice(*span) for span in spans), _mean(self._blocks.pop(spans))
        self._unfinished -= 1


def _split(scores: torch.Tensor) -> Sequence[torch.Tensor]:
    return torch.split(scores, max(_SCORES_AT_ONCE // math.prod(scores.shape[1:]), 1))


def _mean(block: _Block) -> torch.Tensor:
    for sums in _split(block.total):
        sums /= block.weight
        if sums.dtype == torch.float16 and torch.stack(sums.aminmax()).isinf().any():
            raise ValueError(
                "Some scores lie beyond 65,504, which float16 cannot hold. Stitch their softmax, "
                "or pass dtype=torch.float32."
            )
    return block.total


def _weights(length: int, starts: Sequence[int], window: torch.Tensor) -> dict[int, torch.Tensor]:
    """By start, a patch's weights along one axis, scaled so that each voxel's add up to nearly 1.

    A Gaussian is 1e-10 in a patch's corner, where float16 would hold 0. The factors are powers of
    two, so that they change no digit of a mean in float32.
    """
    sums = window.new_zeros(length + len(window))
    for start in starts:
        sums[start : start + len(window)] += window
    factors = 2.0 ** -sums.frexp().exponent.float()
    return {start: window * factors[start : start + len(window)] for start in starts}


def _overlaps(
    length: int, starts: Sequence[int], width: int, in_blocks: bool, shared: int
) -> dict[int, list[_Overlap]]:
    """By start, the blocks that a patch reaches into along one axis."""
    spans = [(0, length)]
    if in_blocks and length > 1:
        # A shared layer lies just outside a patch, so that no block waits longer for it.
        cuts = {at for start in starts for at in (start - shared, start + width) if 0 < at < length}
        spans = [(a, b + shared) for a, b in pairwise(sorted({0, length - shared, *cuts}))]
    overlaps: dict[int, list[_Overlap]] = {start: [] for start in starts}
    for first, stop in spans:
        reaching = [start for start in starts if first - width < start < stop]
        for start in reaching:
            low, high = max(first, start), min(stop, start + width)
            in_block, in_patch = slice(low - first, high - first), slice(low - start, high - start)
            overlaps[start].append(_Overlap((first, stop), len(reaching), in_block, in_patch))
    return overlaps
