"""Tell a file's format from its first bytes, and what its extension promises."""

from __future__ import annotations

import re
import struct
from pathlib import Path

EXTENSIONS = {
    extension: name
    for name, extensions in {
        "nifti": ".nii .nii.gz",
        "analyze": ".hdr .hdr.gz",
        "mgh": ".mgh .mgz .mgh.gz",
        "npy": ".npy",
        "npz": ".npz",
        "hdf5": ".h5 .hdf5 .hdf .he5",
        "nrrd": ".nrrd .nhdr",
        "metaimage": ".mha .mhd",
        "dicom": ".dcm .dicom .ima .dcm.gz .dicom.gz .ima.gz",
        "tiff": ".tif .tiff .ome.tif .ome.tiff",
        "png": ".png",
        "jpeg": ".jpg .jpeg .jpe .jfif",
        "jpeg2000": ".jp2 .j2k",
        "bmp": ".bmp",
        "gif": ".gif",
        "webp": ".webp",
        "ppm": ".ppm .pgm .pbm .pnm",
    }.items()
    for extension in extensions.split()
}
PAIR_DATA = (".img", ".img.gz")
GZIPPED_FORMATS = ("nifti", "analyze", "mgh", "dicom")

_SIGNATURES = {
    # First, because a DICOM preamble may hold anything, often a TIFF header.
    "dicom": rb".{128}DICM",
    "nifti": rb".{344}n\+1\0|.{4}n\+2\0\r\n",
    "analyze": rb".{344}ni1\0|.{4}ni2\0\r\n|(?:\x5c\x01\0\0|\0\0\x01\x5c).{344}",
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "npy": rb"\x93NUMPY",
    "hdf5": rb"\x89HDF\r\n\x1a\n",
    "nrrd": rb"NRRD000\d",
    "metaimage": rb"(?:ObjectType *= *Image|NDims *= *\d)",
    "jpeg2000": rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF.{4}WEBP",
    "ppm": rb"P[4-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",
    # Old DICOM files have no preamble, and start with an element of group 2 or 8.
    "bare_dicom": rb"[\x02\x08]\0[\0\x01\x05\x08\x12\x16]\0(?:UL|OB|CS|DA|UI|[\x02-\x40]\0\0\0)",
}
_ANY_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)


def extension_of(path: Path) -> str:
    """The known extension that `path` ends in, in lower case, or ""."""
    parts = path.name.lower().split(".")[1:]
    for count in (2, 1):
        extension = "." + ".".join(parts[-count:])
        if extension in EXTENSIONS or extension in PAIR_DATA:
            return extension
    return ""


def format_of(start: bytes) -> str | None:
    """The format of a file that begins with `start`, if it can be told."""
    if match := _ANY_SIGNATURE.match(start):
        return str(match.lastgroup).removeprefix("bare_")
    if start.startswith(b"PK\x03\x04"):
        first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else None
    if len(start) >= 284:  # MGH has no signature, only a version and plausible numbers.
        version, *shape, code = struct.unpack(">6i", start[:24])
        plausible = all(0 < size < 2**24 for size in shape) and code in (0, 1, 3, 4, 10)
        if version == 1 and plausible and not any(start[200:284]):
            return "mgh"
    return None


def placeholder(path: Path) -> str | None:
    """What a failed download left in place of an image, if that is what the file holds."""
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "is empty (0 bytes)"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the data (run `git lfs pull`)"
    if start.startswith((b"/annex/objects/", b"../")) and b"annex/objects/" in start:
        return "is a git-annex pointer, not the data (run `datalad get` or `git annex get`)"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, probably from a failed download"
    return None
