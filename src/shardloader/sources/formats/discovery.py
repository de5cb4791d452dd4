"""Sort one folder's files into items, their companions, and the rest."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardloader.errors import MissingExtra
from shardloader.extras import require
from shardloader.sources.formats import contents, detached, signatures
from shardloader.sources.formats.item import GET_IT_AGAIN, Found, Item, Refusal, name_under
from shardloader.sources.formats.quiet import quiet_decoders
from shardloader.sources.formats.signatures import EXTENSIONS, PAIR_DATA, extension_of

TARS_AND_ZIPS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ARCHIVE_SCRIPTS = "converters/archives.py (class folders) or converters/webdataset_tars.py"

# Their content may well be readable, but would give a duplicate or a misread.
_PASSED_OVER = {
    (".bak", ".old", ".orig", "~"): "a backup copy",
    (".part", ".partial", ".crdownload", ".tmp"): "an unfinished download",
    (".mnc", ".mnc.gz"): "MINC is not supported; convert it to NIfTI",
    (".7z", ".rar", ".tar.zst"): "an archive; unpack it first",
    TARS_AND_ZIPS: f"an archive; unpack it first, or use {ARCHIVE_SCRIPTS}",
    (".parquet", ".arrow"): "a table; for a Hugging Face dataset, use converters/hugging_face.py",
}
_COCO = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{.*"(file_name|image_id)"', re.DOTALL)
_JSON_BYTES_SEARCHED = 1 << 16


def find_items(root: Path, files: Sequence[Path]) -> Found:
    """The items among `files`, which all lie in one folder at or under `root`."""
    found = Found()
    by_name = {path.name.lower(): path for path in files}
    dicom: list[Path] = []
    unknown: list[Path] = []
    for path in files:
        if reason := reason_to_pass_over(path):
            found.ignored.append((path, reason))
            continue
        extension = extension_of(path)
        format_name = _format_of(path, extension)
        if format_name is None:
            unknown.append(path)
        elif format_name == "dicom":
            dicom.append(path)
        elif format_name == "analyze":
            _add_pair(found, root, path, extension, by_name)
        else:
            parts = (path, *_detached_data(path, format_name))
            found.items.append(Item(format_name, name_under(root, path, extension), path, parts))
    companions = {part for item in found.items for part in item.files[1:]}
    # A header stays even if another one names it as its data, or the two could hide each other.
    found.items = [item for item in found.items if item.path not in companions or item.files[1:]]
    _add_series(found, root, [path for path in dicom if path not in companions])
    slice_suffixes = {_plain_suffix(path) for path in dicom}
    for path in unknown:
        if path not in companions:
            _add_unknown(found, path, slice_suffixes)
    found.items.sort(key=lambda item: item.name)
    return found


def reason_to_pass_over(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith(".json") and _is_coco(path):
        return "COCO annotations; to keep their boxes, use converters/coco.py"
    return next((why for endings, why in _PASSED_OVER.items() if name.endswith(endings)), None)


def _is_coco(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_COCO.search(file.read(_JSON_BYTES_SEARCHED)))
    return False


def _format_of(path: Path, extension: str) -> str | None:
    """Content decides. Failing that the extension does, so that a broken image is reported."""
    promised = EXTENSIONS.get(extension)
    try:
        start, gzipped = contents.first_bytes(path, 512)
    except (OSError, EOFError, zlib.error):
        return promised
    actual = signatures.format_of(start)
    if gzipped and actual not in signatures.GZIPPED_FORMATS:
        return promised
    if actual == "nifti" and promised == "analyze" and path.stat().st_size <= 544:
        return promised  # The header of a pair, with the signature of a single file.
    if actual == "analyze" and promised != "analyze":  # Its signature is too weak to stand alone.
        return promised
    return actual or promised


def _add_pair(
    found: Found, root: Path, header: Path, extension: str, by_name: dict[str, Path]
) -> None:
    stem = header.name[: -len(extension)]

    def sibling(ending: str) -> Path | None:
        exact = header.with_name(stem + ending)
        return exact if exact.is_file() else by_name.get(exact.name.lower())

    endings = PAIR_DATA[::-1] if extension.endswith(".gz") else PAIR_DATA
    if data := sibling(endings[0]) or sibling(endings[1]):
        parts = (header, data, *filter(None, [sibling(".mat")]))
        found.items.append(Item("analyze", name_under(root, header, extension), header, parts))
    else:
        found.problems.append((header, f"has no {stem}.img with its voxels. Copy that beside it."))


def _detached_data(header: Path, format_name: str) -> list[Path]:
    with suppress(OSError, ValueError, Refusal):  # Reading the header will report it.
        if format_name == "nrrd":
            return detached.nrrd_data(header)
        if format_name == "metaimage":
            return detached.metaimage_data(header)
    return []


def _add_series(found: Found, root: Path, files: list[Path]) -> None:
    if not files:
        return
    with quiet_decoders():
        try:
            require("pydicom", "dicom")
        except MissingExtra as error:
            found.problems.append((files[0].parent, f"holds DICOM files, for which {error}"))
            found.missing_extras[files[0].parent] = error.extra
            return
        from shardloader.sources.formats.dicom.grouping import group_series

        series = group_series(root, files)
    found.items += series.items
    found.localizers += series.localizers
    found.structure_sets += series.structure_sets
    found.ignored += series.ignored
    found.problems += series.problems
    found.warnings += series.warnings


def _add_unknown(found: Found, path: Path, slice_suffixes: set[str]) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError as error:
        reason = f"cannot be opened ({error.strerror})"
        looks_like_image = _plain_suffix(path) in slice_suffixes or extension_of(path)
        (found.problems if looks_like_image else found.ignored).append((path, reason))
        return
    if extension_of(path) in PAIR_DATA:
        found.problems.append((path, "has no .hdr file that describes it. Copy that beside it."))
    elif _plain_suffix(path) in slice_suffixes and _is_lost_slice(path, start):
        found.problems.append((path, f"lies among DICOM slices but is empty. {GET_IT_AGAIN}."))
    elif _plain_suffix(path) in slice_suffixes and _is_broken_gzip(path):
        found.problems.append((path, f"lies among DICOM slices but is damaged. {GET_IT_AGAIN}."))
    elif start.startswith(contents.GZIP_MAGIC) and path.name.lower()[:-3].endswith(
        tuple(EXTENSIONS)
    ):
        found.problems.append((path, "is gzipped, which its format does not allow. Unpack it."))
    else:
        found.ignored.append((path, "not an image or array"))


def _plain_suffix(path: Path) -> str:
    """The suffix, unless it is a number, as in slices named after their UID."""
    return path.suffix.lower() if path.suffix[1:].isalpha() else ""


def _is_broken_gzip(path: Path) -> bool:
    try:
        contents.first_bytes(path)
    except (OSError, EOFError, zlib.error):
        return True
    return False


def _is_lost_slice(path: Path, start: bytes) -> bool:
    """Slices are numbered; an empty LOCKFILE or VERSION is not one."""
    return not any(start) and any(map(str.isdigit, path.name))
