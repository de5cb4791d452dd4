"""What a field is, and which type holds several others."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, get_args

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Array | str | bytes

TEXT_TYPES = ("string", "bytes")
NUMBER_TYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

Role: TypeAlias = Literal["image", "mask", "target", "points", "boxes", "xyxy", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
VOXEL_ROLES, COORDINATE_ROLES = ("image", "mask", "target"), ("points", "boxes", "xyxy")
# None means that there is no channel axis, or that it is not sure.
ChannelAxis: TypeAlias = Literal["first", "last"] | None
MAIN_GRID = 0
_MAX_AXES = 64  # NumPy's limit.
# Where samples disagree about a field's encoding, the one that is later here wins.
ENCODINGS = ("raw", "chunks", "picture")
CODECS = ("deflate", "zstd", "lz4")

# One flag for each channel of `image`. A channel that was filled in with zeros stays zeros.
MODALITY_PRESENT = "modality_present"

# Fields with this prefix serve the package itself and are not part of a sample.
INTERNAL_PREFIX = "shardloader."
# int64 (n, 2), sorted: a mask class above 0, and the flat spatial index of one of its voxels.
FOREGROUND = INTERNAL_PREFIX + "foreground"
# The grid of the source file: float64 (4, 4) and int64 (3,). Absent when it is the stored grid.
SOURCE_AFFINE = INTERNAL_PREFIX + "source_affine"
SOURCE_SHAPE = INTERNAL_PREFIX + "source_shape"


@dataclass(frozen=True)
class Encoding:
    """How a field's values lie in a shard. `name` is one of ENCODINGS, and `codec` of CODECS."""

    name: str = "raw"
    codec: str | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.codec}" if self.codec else self.name


RAW = Encoding()


@dataclass(frozen=True)
class Field:
    """What a field holds, and what that means. The roles package says how it is settled.

    Attributes:
        dtype: The type of the decoded values, whatever the encoding.
        shape: Their shape, with None on each axis that varies.
        max_shape: Sizes that no sample exceeds.
        role: How the values behave when a sample is cropped, resampled or augmented.
        encoding: How they lie in a shard.
        grid: Fields with the same number here move together. None for the role "other".
        rank: How many spatial axes that grid has. They are the last ones, but for `channel_axis`.
        channel_axis: Where the channels are.
        is_main: Whether the grid is this field's, which the others on it have to fit.
        has_affine: Whether the field `affine` places the grid in the world.
        is_stated: Whether the user gave the role, so that it is no guess.
        channels: The channels' names, if they have any.
        classes: For a mask, the names of its values. The background has none.
        ignore: For a mask, the value of voxels that nobody has labelled.
        is_indexed: For a mask, whether the field `foreground_key(name)` lists its voxels.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    max_shape: tuple[int, ...] = ()
    role: Role = "other"
    encoding: Encoding = RAW
    grid: int | None = None
    rank: int = 0
    channel_axis: ChannelAxis = None
    is_main: bool = False
    has_affine: bool = False
    is_stated: bool = False
    channels: tuple[str, ...] = ()
    classes: Mapping[int, str] = dataclasses.field(default_factory=dict, hash=False)
    ignore: int | None = None
    is_indexed: bool = False

    @classmethod
    def of(cls, value: Value) -> Field:
        if isinstance(value, str | bytes):
            return cls("string" if isinstance(value, str) else "bytes")
        return cls.of_array(value.dtype, value.shape)

    @classmethod
    def of_array(cls, dtype: DTypeLike, shape: tuple[int, ...]) -> Field:
        return _field_of_array(name_of(np.dtype(dtype)), shape)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Field:
        """Raises ValueError or msgspec's ValidationError if no field can be like that."""
        stated = {key: value for key, value in entry.items() if value is not None}
        stated["encoding"] = {"name": entry.get("encoding"), "codec": entry.get("codec")}
        field = msgspec.convert({"shape": None, "max_shape": None, **stated}, cls, str_keys=True)
        shape, max_shape = field.shape, field.max_shape
        axes = zip(shape, max_shape, strict=False)
        fits = all(0 <= most < 2**62 and size in (None, most) for size, most in axes)
        if not fits or len(shape) != len(max_shape):
            raise ValueError(f"a field has shape {shape} but max_shape {max_shape}")
        if field.is_encoded != bool(field.encoding.codec) or (field.is_encoded and not shape):
            raise ValueError(f"a field of {field} has the encoding {field.encoding}")
        most_axes = 0 if field.is_text else _MAX_AXES
        is_storable = field.varies or 0 < math.prod(max_shape) < 2**30
        if len(shape) > most_axes or not (is_storable and 0 <= field.rank <= _MAX_AXES):
            raise ValueError(f"a field cannot be {field} with {field.rank} spatial axes")
        return field

    def to_json(self) -> dict[str, Any]:
        """Without the keys that say nothing."""
        entry = {key: getattr(self, key) for key in ("dtype", "shape", "max_shape", "role")}
        entry["encoding"] = self.encoding.name
        if self.is_encoded:
            entry["codec"] = self.encoding.codec
        plain = self.unsettled
        settled = [key for key in _MEANING if getattr(self, key) != getattr(plain, key)]
        return entry | {key: getattr(self, key) for key in settled}

    @property
    def unsettled(self) -> Field:
        """With only what the stored values say by themselves."""
        return Field(self.dtype, self.shape, self.max_shape, encoding=self.encoding)

    def meaning_as(self, settled: Field) -> Field:
        """This field's values, with the role and all else that was settled for another."""
        return replace(self, **{key: getattr(settled, key) for key in _MEANING})

    @property
    def has_voxels(self) -> bool:
        return self.role in VOXEL_ROLES

    @property
    def has_coordinates(self) -> bool:
        return self.role in COORDINATE_ROLES

    @property
    def is_consistent(self) -> bool:
        """Whether the shape has room for what was settled."""
        if self.channels and self.shape[:1] != (len(self.channels),):
            return False
        if self.has_coordinates:
            width = self.rank if self.role == "points" else 2 * self.rank
            return self.grid is not None and self.max_shape[1:] == (width,)
        return not self.has_voxels or (self.grid is not None and 0 < self.rank <= len(self.shape))

    @property
    def channel_count(self) -> int:
        """Of a field with voxels: the most that a sample has."""
        if self.channel_axis == "last":
            return self.max_shape[-1]
        return math.prod(self.max_shape[: len(self.shape) - self.rank])

    @property
    def possible_ranks(self) -> tuple[int, ...]:
        """The numbers of spatial axes that a user may go by, where the channel axis is not sure."""
        if self.channel_axis == "first":
            return (self.rank,)
        axes = len(self.shape)
        if self.channel_axis == "last":
            return (axes,)  # Only a box through all its axes keeps the colours together.
        return tuple(dict.fromkeys(rank for rank in (self.rank, axes, axes - 1) if rank))

    @cached_property
    def is_encoded(self) -> bool:
        return self.encoding.name != "raw"

    @property
    def is_text(self) -> bool:
        return self.dtype in TEXT_TYPES

    @cached_property
    def varies(self) -> bool:
        return None in self.shape

    @cached_property
    def max_nbytes(self) -> int:
        """An upper bound on one array of this field; 0 for text."""
        return 0 if self.is_text else math.prod(self.max_shape) * np.dtype(self.dtype).itemsize

    def stored_like(self, other: Field) -> bool:
        """Whether the two have the same columns on disk."""
        if self.encoding != other.encoding:
            return False
        if self.is_encoded or (self.varies and other.varies):
            return (self.dtype, len(self.shape)) == (other.dtype, len(other.shape))
        return (self.dtype, self.shape) == (other.dtype, other.shape)

    def merge(self, other: Field) -> Field:
        """The narrowest that holds both, with this one's meaning. May raise ValueError."""
        if self is other or self == other or (self.is_text and self.dtype == other.dtype):
            return self
        if self.is_text or other.is_text:
            raise ValueError(f"it is {self.dtype} in some samples and {other.dtype} in others")
        if self._holds(other):
            return self
        rank = max(len(self.shape), len(other.shape))
        shape: tuple[int | None, ...] = (None,) * rank
        if len(self.shape) == len(other.shape):
            pairs = zip(self.shape, other.shape, strict=True)
            shape = tuple(mine if mine == theirs else None for mine, theirs in pairs)
        bounds = (field.max_shape + (1,) * (rank - len(field.shape)) for field in (self, other))
        dtype = common_dtype(self.dtype, other.dtype).name
        encoding = max(self.encoding, other.encoding, key=lambda one: ENCODINGS.index(one.name))
        max_shape = tuple(map(max, *bounds))
        return replace(self, dtype=dtype, shape=shape, max_shape=max_shape, encoding=encoding)

    def _holds(self, other: Field) -> bool:
        """As is usual after a few samples of varying shapes. It is much quicker than merging."""
        if (self.dtype, len(self.shape)) != (other.dtype, len(other.shape)):
            return False
        axes = zip(self.shape, other.shape, self.max_shape, other.max_shape, strict=True)
        fits = all(mine in (None, theirs) and most >= size for mine, theirs, most, size in axes)
        return fits and other.encoding.name == RAW.name

    def __str__(self) -> str:
        axes = zip(self.shape, self.max_shape, strict=True)
        shape = ", ".join(f"<={most}" if size is None else str(size) for size, most in axes)
        return f"{self.dtype} ({shape})" if shape else self.dtype


@lru_cache(maxsize=1024)  # Most samples are like another.
def _field_of_array(dtype: str, shape: tuple[int, ...]) -> Field:
    # Arrow's fixed-size lists can be neither empty nor this long, even as complex pairs.
    fixed = 0 < math.prod(shape) < 2**30
    return Field(dtype, shape if fixed else (None,) * len(shape), shape)


# The attributes that are settled for a folder, and cannot be read off a shard.
_MEANING = [
    one.name
    for one in dataclasses.fields(Field)
    if one.name not in ("dtype", "shape", "max_shape", "encoding")
]


def numpy_type(arrow_type: object) -> np.dtype[Any]:
    """For Arrow's numbers and booleans. Its own to_pandas_dtype needs pandas in some releases."""
    floats = {"halffloat": "float16", "float": "float32", "double": "float64"}
    return np.dtype(floats.get(str(arrow_type), str(arrow_type)))


def common_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """The type that holds all of `dtypes`. Unlike in NumPy, integers never force float64."""
    types = [np.dtype(dtype).newbyteorder("=") for dtype in dtypes]
    inexact = [dtype for dtype in types if dtype.kind in "fc"]
    if inexact:
        return np.result_type(*inexact, *([np.float32] if len(inexact) < len(types) else []))
    common = np.result_type(*types)
    return np.dtype(np.int64) if common.kind == "f" else common  # uint64 beside a signed type


def may_round(source: str, target: str) -> bool:
    """Whether `source` has integers that are too long for the floats of `target`."""
    if source in ("int64", "uint64"):
        return target.startswith(("float", "complex"))
    return source in ("int32", "uint32") and target in ("float32", "complex64")


def dtype_holding(dtype: DTypeLike, arrays: Iterable[Any]) -> np.dtype[Any]:
    """`dtype`, or its double precision if single would round an integer in one of the arrays.

    Raises ValueError if that would round it too.
    """
    target = np.dtype(dtype)
    for array in map(np.asarray, arrays):
        if not may_round(array.dtype.name, target.name):
            continue
        with np.errstate(invalid="ignore"):
            if (rounded := array[array.astype(np.float64).astype(array.dtype) != array]).size:
                raise ValueError(
                    f"it has fractions, and the integer {rounded[0]}, which no float holds. Give "
                    "all samples one type, or store such numbers as text"
                )
        if (array.astype(np.float32) != array).any():
            target = np.result_type(target, np.float64)
    return target


def exact_cast(array: Array, dtype: DTypeLike) -> Array:
    """Cast, or raise ValueError if a value would change by more than the target's rounding."""
    target = np.dtype(dtype)
    if np.can_cast(array.dtype, target):
        return array.astype(target, copy=False)
    with np.errstate(all="ignore"):
        cast = array.astype(target)
        changed = np.isinf(cast) & ~np.isinf(array) if target.kind in "fc" else cast != array
    if changed.any():
        raise ValueError(f"the value {array[changed][0]} does not fit {target.name}")
    return cast


def can_hold(dtype: DTypeLike, number: float) -> bool:
    """Whether `exact_cast` would take it."""
    try:
        exact_cast(np.array([number]), dtype)
    except ValueError:
        return False
    return True


def as_value(value: object) -> Value:
    """Turn a number, text, list, array or CPU tensor into what a shard stores."""
    if isinstance(value, str | bytes):
        return value
    if hasattr(value, "detach"):  # A tensor, recognised without importing torch.
        value = value.detach().cpu().resolve_conj()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it cannot be made an array ({error})") from None
    if name_of(array.dtype) not in NUMBER_TYPES:
        raise ValueError(
            f"it is a {type(value).__name__} that NumPy reads as {array.dtype}; "
            "store numbers, arrays of numbers, one string or bytes"
        )
    return array


@lru_cache(maxsize=64)
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a type's name out anew each time, which is slow."""
    return dtype.name


def is_internal(name: str) -> bool:
    return name.startswith(INTERNAL_PREFIX)


def foreground_key(mask: str) -> str:
    """The internal field that lists some labelled voxels of this mask."""
    return FOREGROUND if mask == "mask" else f"{FOREGROUND}.{mask}"


def is_index(name: object) -> bool:
    """Whether it is the `foreground_key` of some mask."""
    return str(name).startswith(FOREGROUND)


def shape_key(name: str) -> str:
    """Where the true shapes of a varying field go, in a batch and in an Arrow shard."""
    return f"{name}_shape"


def public(fields: Mapping[str, Field]) -> dict[str, Field]:
    return {name: field for name, field in fields.items() if not is_internal(name)}
