"""Which fields of a sample move together when it is cropped, resampled or augmented."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from shardloader.schema import Field, Role


@dataclass(frozen=True)
class Grid:
    """The fields on one grid of voxels, whose `rank` axes are the last ones of each of `voxels`.

    `main` is the field whose shape counts, and the first of `voxels`. `coordinates` are the points
    and boxes. `has_affine` says whether the field `affine` places this grid in the world.
    """

    main: str
    rank: int
    voxels: tuple[str, ...]
    coordinates: Mapping[str, Role]
    has_affine: bool

    @classmethod
    def of(cls, fields: Mapping[str, Field], chosen: Collection[str] = ()) -> Grid | None:
        """The main grid, unless all the `chosen` fields lie on others. None if there is none."""
        with_voxels = {name: field for name, field in fields.items() if field.has_voxels}
        if not with_voxels:
            return None
        grids = {field.grid or 0 for field in with_voxels.values()}
        wanted = grids.intersection(fields[name].grid for name in chosen if name in fields)
        number = min(wanted or grids)
        voxels = [name for name, field in with_voxels.items() if field.grid == number]
        voxels.sort(key=lambda name: not fields[name].is_main)
        coordinates = {
            name: field.role
            for name, field in fields.items()
            if field.has_coordinates and field.grid == number
        }
        main = fields[voxels[0]]
        return cls(voxels[0], main.rank, tuple(voxels), coordinates, main.has_affine)

    def __contains__(self, name: object) -> bool:
        return name in self.voxels or name in self.coordinates
