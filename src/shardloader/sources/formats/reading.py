"""Hand an item to its format's reader, and make every failure a SourceError that names it."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from shardloader.errors import SourceError
from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sizes import format_size
from shardloader.sources.formats.item import (
    GET_IT_AGAIN,
    STRUCTURE_SETS,
    Colours,
    Header,
    Item,
    Piece,
    Refusal,
    RowReader,
)
from shardloader.sources.formats.named_arrays import rows_hint
from shardloader.sources.formats.quiet import quiet_decoders
from shardloader.sources.formats.signatures import placeholder

# For each format: its name in messages, and the module that reads it.
_READERS = {
    "nifti": ("NIfTI", "nifti"),
    "analyze": ("Analyze", "nifti"),
    "mgh": ("MGH", "mgh"),
    "npy": ("NumPy", "npy"),
    "npz": ("NumPy", "npy"),
    "hdf5": ("HDF5", "hdf5"),
    "nrrd": ("NRRD", "nrrd"),
    "metaimage": ("MetaImage", "metaimage"),
    "dicom": ("DICOM", "dicom.series"),
    "seg": ("DICOM SEG", "dicom.seg"),
    "rtstruct": ("DICOM RTSTRUCT", "dicom.rtstruct"),
    "tiff": ("TIFF", "tiff"),
    "png": ("PNG", "pictures"),
    "jpeg": ("JPEG", "pictures"),
    "jpeg2000": ("JPEG 2000", "pictures"),
    "bmp": ("BMP", "pictures"),
    "gif": ("GIF", "pictures"),
    "webp": ("WebP", "pictures"),
    "ppm": ("Netpbm", "pictures"),
}
PICTURE_FORMATS = frozenset(name for name, (_, module) in _READERS.items() if module == "pictures")
_OPTIONAL_MODULES = {"dicom": "pydicom", "nrrd": "nrrd"}  # Each extra is named as its format.


class _Reader(Protocol):
    def read_header(self, item: Item) -> Header: ...
    def read(self, item: Item, colours: Colours) -> dict[str, Array]: ...
    def open_rows(self, item: Item, stack: ExitStack) -> dict[str, RowReader]: ...  # Array files.
    def read_structures(
        self, item: Item, names: Collection[str], scan: Header
    ) -> Iterator[Piece]: ...


def read_header(item: Item, max_bytes: int, *, rows: bool = False) -> Header:
    """Describe `item` without decoding it. Refuses a sample that would exceed `max_bytes`.

    With `rows`, a sample is one index of each array's first axis.
    """
    with reading(item) as reader:
        header = reader.read_header(item)
        nbytes = sum(one.row_nbytes for one in header.arrays.values()) if rows else header.nbytes
        hint = rows_hint(header.arrays) if header.kind == "array" and not rows else ()
        if nbytes > max_bytes:
            raise Refusal(
                f"claims {format_size(nbytes)}, more than the limit of "
                f"{format_size(max_bytes)} for one sample",
                f"It {hint[0]}" if hint else "If that is its true size, raise --max-sample-size",
            )
    warnings = tuple(f"{_title(item)} {text}." for text in (*header.warnings, *hint))
    return replace(header, warnings=warnings)


def read(item: Item, *, rgb: bool = False, raw_palette: bool = False) -> dict[str, Array]:
    """The real-world values that `read_header` describes, in any memory order.

    `rgb` gives any picture three channels. `raw_palette` gives a palette picture's indices, and a
    1-bit picture's bits, as (1, H, W).
    """
    with reading(item) as reader:
        return reader.read(item, Colours(rgb, raw_palette))


def read_structures(item: Item, names: Collection[str], scan: Header) -> Iterator[Piece]:
    """Those that are drawn, of the header's `structures`. `scan` is the one they were drawn on."""
    with reading(item) as reader:
        yield from reader.read_structures(item, names, scan)


def read_tags(item: Item, names: Sequence[str]) -> dict[str, str]:
    """DICOM tags of a series' first file, by keyword or as "0018,0050". An absent tag gives ""."""
    if not names or item.format in STRUCTURE_SETS:
        return dict.fromkeys(names, "")
    with reading(item):
        if item.format != "dicom":
            raise Refusal("is not DICOM, so it has no tags", "Ask for tags only of DICOM trees")
        from shardloader.sources.formats.dicom.files import tag_texts

        return tag_texts(item.files[0], names)


@contextmanager
def reading(item: Item) -> Iterator[_Reader]:
    """The reader of its format. Whatever fails meanwhile becomes a SourceError."""
    label, module = _READERS[item.format]
    try:
        with quiet_decoders():
            if item.format in _OPTIONAL_MODULES:
                require(_OPTIONAL_MODULES[item.format], item.format)
            yield cast(_Reader, import_module(f"{__package__}.{module}"))
    except SourceError as error:
        raise SourceError(f"{_title(item)} is {label}, for which {error}") from None
    except Exception as error:  # Decoders raise every kind there is.
        reason = _placeholder_among(item) or explain(error, label)
        raise SourceError(f"{_title(item)} {reason}.") from error


def explain(error: Exception, label: str) -> str:
    """The cause of `error` and the way out, to follow a file's name."""
    detail = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, MemoryError):
        return "does not fit in memory. Use fewer --jobs or a larger machine"
    if isinstance(error, PermissionError | FileNotFoundError):
        return f"cannot be opened ({error.strerror}). Check that it exists and may be read"
    if isinstance(error, EOFError):
        return f"is truncated ({detail}). {GET_IT_AGAIN}"
    if isinstance(error, zlib.error | gzip.BadGzipFile):
        return f"is corrupt: its compressed data are damaged ({detail}). {GET_IT_AGAIN}"
    if isinstance(error, KeyError):
        detail = f"missing or unknown header entry {detail}"
    return f"is damaged, or is not {label} ({detail}). {GET_IT_AGAIN}"


def _placeholder_among(item: Item) -> str | None:
    for path in item.files:
        with suppress(OSError):
            if cause := placeholder(path):
                part = "" if path == item.path else f"needs {path.name}, which "
                return f"{part}{cause}. {GET_IT_AGAIN}"
    return None


def _title(item: Item) -> str:
    """The item's path, and which series is meant where a folder holds several."""
    last = item.name.rpartition("/")[2]
    shares_folder = item.format == "dicom" and last.startswith("series-") and last != item.path.name
    return f"{item.path} ({last})" if shares_folder else str(item.path)
