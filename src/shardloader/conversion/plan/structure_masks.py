"""Draw a case's mask from its named structures, for --segments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardloader.conversion.plan.grids import VoxelGrid
from shardloader.conversion.plan.parts import Part, Target, mask_part, read_part
from shardloader.conversion.preprocess import regrid
from shardloader.conversion.preprocess.masks import as_mask
from shardloader.conversion.preprocess.side_effects import values_in
from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.schema import Array
from shardloader.sources.formats import Header, Item, Piece, read_structures
from shardloader.sources.layouts.cases import Case
from shardloader.sources.listing import some
from shardloader.sources.structures.names import Segments, place_of

_FEWEST_STRIPES = 3


class _File(NamedTuple):
    """`scan` is the one that its structures were drawn on. A file for one organ has none."""

    part: Part
    names: tuple[str, ...]
    scan: Header | None


@dataclass(frozen=True)
class StructureMask:
    files: Sequence[_File]
    segments: Segments
    grid: VoxelGrid
    shape: tuple[int, ...]

    @classmethod
    def planned(cls, case: Case, target: Target, segments: Segments) -> StructureMask:
        """Raises SourceError if a file cannot be placed on the target's grid."""
        files, shapes = [], set()
        for item, names in case.structures.items():
            if target.headers[item].structures:
                _require_affine(item, target)
                files.append(_File(Part(item), names, _drawn_on(item, case, target)))
                shapes.add((1, *target.grid.shape))
                continue
            part, shape = mask_part(item, target, is_stacked=False)
            files.append(_File(part, names, None))
            shapes.add(shape)
            is_plain = len(target.headers[item].arrays) == 1
            has_channels = target.headers[item].kind != "array" and shape[0] > 1
            if has_channels or len(shapes) > 1 or not is_plain:
                raise SourceError(
                    f"{item.path} has the shape {shape}, so it is not one structure on the grid of "
                    f"{target.item.path}. Save each structure in a file of its own."
                )
        return cls(files, segments, target.grid, shapes.pop())

    def draw(self, losses: list[str]) -> Array:
        """A voxel first gets the place of its last pattern, so the files' order plays no part."""
        places = np.zeros(self.shape, np.min_scalar_type(len(self.segments)), order="F")
        drawn = _Drawn({name for file in self.files for name in file.names})
        for part, names, scan in self.files:
            if scan is None:
                inside = _organ(part, losses)
                np.maximum(places, inside * self._place(names[0], places), out=places)
                if inside.any():
                    drawn.names.update(names)
                continue
            for piece in read_structures(part.item, names, scan):
                self._paint(places, piece, drawn)
        if drawn.outside and not places.any():
            raise SourceError(
                f"The structures {some(sorted(drawn.outside))} lie outside their image "
                f"({some(file.part.item.path for file in self.files)}). Check that they belong "
                "to it, and that the headers are right."
            )
        losses += drawn.warnings(values_in(places), self.segments)
        return np.asarray(as_mask(np.array([0, *self.segments.values()]))[places])

    def _place(self, name: str, places: Array) -> Array:
        return np.array(place_of(name, self.segments), places.dtype)

    def _paint(self, places: Array, piece: Piece, drawn: _Drawn) -> None:
        assert self.grid.affine is not None
        drawn.note(piece)
        if not piece.voxels.any():
            return
        voxels, affine = _cropped(piece)
        to_old, shape = np.linalg.solve(affine, self.grid.affine), self.grid.shape
        box, values, inside = regrid.reached(voxels, to_old, shape, nearest=True)
        part = places[0][box]
        np.maximum(part, (values & inside) * self._place(piece.name, places), out=part)
        if regrid.leaves(voxels, np.linalg.inv(to_old), shape):
            drawn.outside.add(piece.name)


class _Drawn:
    """What the files hold, to be held against what the mask has of it."""

    def __init__(self, wanted: set[str]) -> None:
        self._wanted = wanted
        self.names: set[str] = set()
        self.outside: set[str] = set()
        self._slices: dict[str, set[float]] = defaultdict(set)

    def note(self, piece: Piece) -> None:
        self.names.add(piece.name)
        if piece.across is not None:
            self._slices[piece.name].add(float(np.linalg.inv(piece.affine)[piece.across, 3]))

    def warnings(self, places_left: set[int], segments: Segments) -> Iterator[str]:
        missing = {name for name in self._wanted if place_of(name, segments) not in places_left}
        if empty := missing - self.names:
            yield f"its mask has nothing of {_listed(empty)}, which is empty in its file."
        if lost := missing & self.names:
            yield (
                f"its mask has nothing of {_listed(lost)}: that lies outside the image, between "
                "its voxels, or under a later name in --segments."
            )
        if cut := self.outside - lost:
            yield f"part of {_listed(cut)} lies outside the image, and is cut off."
        if striped := {name for name, slices in self._slices.items() if _are_apart(slices)}:
            yield f"{_listed(striped)} is never drawn on two slices in a row, so its mask has gaps."


def _are_apart(slices: set[float]) -> bool:
    gaps = np.diff(sorted({round(number, 1) for number in slices}))
    return len(gaps) + 1 >= _FEWEST_STRIPES and bool(gaps.min() > 1.5)


def _listed(names: set[str]) -> str:
    return some(map(repr, sorted(names)), 5)


def _require_affine(item: Item, target: Target) -> None:
    affine = target.grid.affine
    if affine is None or np.linalg.matrix_rank(affine) < 4:
        raise target.misfit(item, "that has no place in the patient", "Give it the scan itself.")


def _drawn_on(item: Item, case: Case, target: Target) -> Header:
    """The series that it refers to, which need not be the one whose grid counts."""
    wanted, headers = set(target.headers[item].series), target.headers
    scans = (headers[one] for one in case.all_items if one not in case.structures)
    return next((scan for scan in scans if wanted.intersection(scan.series)), target.header)


def _organ(part: Part, losses: list[str]) -> Array:
    values = read_part(MASK, part, losses)[MASK]
    if len(found := values_in(values)) > 1:
        raise SourceError(
            f"{part.item.path} holds the values {some(sorted(found), 5)}, so it is not one "
            "structure. Leave its name out of --segments, or save each class in a file of its own."
        )
    return np.asarray(values != 0)


def _cropped(piece: Piece) -> tuple[Array, Array]:
    """The box around its voxels, and the affine of that."""
    hits = [np.flatnonzero(piece.voxels.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    shift = np.eye(4)
    shift[:3, 3] = [own[0] for own in hits]
    return piece.voxels[tuple(slice(own[0], own[-1] + 1) for own in hits)], piece.affine @ shift
