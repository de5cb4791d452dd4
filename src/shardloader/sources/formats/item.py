"""What the readers take and give."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardloader.schema import NUMBER_TYPES, Array

Kind = Literal["volume", "picture", "array"]

GET_IT_AGAIN = "Copy or export it again"
STRUCTURE_SETS = ("seg", "rtstruct")  # The formats that hold nothing but named structures.


@dataclass(frozen=True)
class Item:
    """One volume, picture or array file, or one DICOM series."""

    format: str
    name: str  # The posix path under the root, without its extension.
    path: Path  # What messages name: the file, or the series' folder.
    files: tuple[Path, ...]  # Every file that is read; a header comes before its data.
    subject: str | None = None  # A hash of the DICOM patient id.
    study: str | None = None  # A hash of that and the study's UID.
    series: str | None = None  # For a stack of slices, a hash of those and the series' UID.
    data: bytes | None = field(default=None, repr=False)  # A picture in memory has no `files`.

    @property
    def size(self) -> int:
        return sum(f.stat().st_size for f in self.files) if self.data is None else len(self.data)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.data is None else io.BytesIO(self.data)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.data is None else self.data

    def __hash__(self) -> int:
        return hash(self.name)  # Hashing its paths took a twentieth of planning.


@dataclass
class Found:
    """A folder's files, sorted out. The text beside a path is the reason, without the path."""

    items: list[Item] = field(default_factory=list)
    localizers: list[Item] = field(default_factory=list)  # One for each file.
    structure_sets: list[Item] = field(default_factory=list)
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    problems: list[tuple[Path, str]] = field(default_factory=list)
    missing_extras: dict[Path, str] = field(default_factory=dict)  # Behind some of the problems.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ArrayInfo:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: DTypeLike) -> ArrayInfo:
        """With plain integers and native byte order. Refuses what a shard cannot hold."""
        native = np.dtype(dtype).newbyteorder("=")
        if native.name not in NUMBER_TYPES:
            raise Refusal(f"holds values of type {native}", "Save it with a plain number type")
        if any(size < 0 for size in shape):
            raise Refusal(f"has a damaged header, which gives the shape {shape}")
        return cls(tuple(map(int, shape)), np.dtype(native.name))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_nbytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


@dataclass(frozen=True)
class Header:
    """What `read` will return for an item.

    A format's warnings have no subject and no final full stop. `read_header` adds the item's path.
    """

    kind: Kind
    arrays: dict[str, ArrayInfo]
    affine: Array | None = None
    warnings: tuple[str, ...] = ()
    picture_mode: str | None = None  # grey, grey-alpha, rgb, rgba, cmyk or palette
    channels: tuple[str, ...] = ()  # Their names, if the file gives any.
    # Without the voxel size, if most programs miss that. Masks that they write have this affine.
    plain_affine: Array | None = None
    structures: tuple[str, ...] = ()  # The names of those that it holds.
    structure_values: tuple[int, ...] = ()  # What stands for each in a Slicer file's voxels.
    series: tuple[str, ...] = ()  # Hashes of DICOM UIDs: a scan's own, or those it was drawn on.
    modality: str = ""  # DICOM's.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class Piece(NamedTuple):
    """Some voxels of a structure: booleans (X, Y, Z). A slice is flat along the axis `across`."""

    name: str
    voxels: Array
    affine: Array
    across: int | None = None


class RowReader(NamedTuple):
    """Reads a range of an open array's first axis. `together` rows cost no more than one."""

    read: Callable[[int, int], Array]
    together: int


@dataclass(frozen=True)
class Colours:
    """How a picture's colours are wanted. Other kinds ignore it."""

    rgb: bool = False
    raw_palette: bool = False


class Refusal(Exception):
    """Why a file cannot be read. `cause` continues a sentence that starts with the file's name."""

    def __init__(self, cause: str, way_out: str = GET_IT_AGAIN) -> None:
        super().__init__(f"{cause}. {way_out}")


def digest_of(*texts: str) -> str:
    """For DICOM's ids, which can be traced back to the patient."""
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


def name_under(root: Path, path: Path, extension: str = "") -> str:
    """`path` as an item's name. The root itself goes by its own name."""
    parts = path.parts[len(root.parts) :]
    name = "/".join(parts) or root.resolve().name or "root"
    return name[: len(name) - len(extension)]
