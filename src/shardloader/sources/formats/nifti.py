"""NIfTI-1, NIfTI-2 and Analyze. nibabel interprets the header; the voxels are inflated here."""

from __future__ import annotations

import itertools
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats import contents, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Refusal

_SILENT = logging.Logger("nibabel's header repairs", logging.CRITICAL + 1)
_CIFTI_INTENTS = range(3000, 3100)
_VECTOR_INTENTS = (1006, 1007, 2006)  # A displacement, any vector, and FSL's warp.
_SAME_PLACE_MM = 0.5
_SAME_SIZE = 1e-3  # As a share of the voxel size.
_SCANNER, _ALIGNED = 1, 2  # Codes of an sform. Higher ones name a template.
_UNITS = {1: ("metres", 1000.0), 3: ("micrometres", 0.001)}


@dataclass(frozen=True)
class _Voxels:
    """Where the voxels lie and how they are stored."""

    path: Path
    gzipped: bool
    offset: int
    shape: tuple[int, ...]  # With at least three axes.
    dtype: np.dtype[Any]
    colours: int
    scaling: tuple[float, float] | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.colours * self.dtype.itemsize


def read_header(item: Item) -> Header:
    header, voxels = _parse(item)
    shape = (*voxels.shape, voxels.colours)
    dtype = volumes.scaled_dtype(voxels.dtype) if voxels.scaling else voxels.dtype
    if isinstance(header, nibabel.Nifti1Header):
        mended, notes = _reconcile_voxel_size(header)
        affine, warnings = _nifti_affine(mended)
        described = volumes.volume_header(shape, dtype, affine, notes + warnings)
        if mended is not header:
            described = replace(described, plain_affine=_nifti_affine(header)[0])
        if int(header["intent_code"]) in _VECTOR_INTENTS:
            described = volumes.as_vectors(described)
    else:
        described = volumes.volume_header(shape, dtype, *_analyze_affine(header, item))
    contents.check_length(voxels.path, voxels.offset + voxels.nbytes, voxels.gzipped)
    return described


def read(item: Item, colours: Colours) -> dict[str, Array]:
    _, voxels = _parse(item)
    data = contents.read_bytes(voxels.path, voxels.offset, voxels.nbytes, voxels.gzipped)
    flat = data.view(voxels.dtype)
    flat = volumes.scale(flat, *voxels.scaling) if voxels.scaling else volumes.native(flat)
    array = flat.reshape((voxels.colours, *voxels.shape), order="F")
    return {"image": volumes.channels_first(np.moveaxis(array, 0, -1))}


def _parse(item: Item) -> tuple[Any, _Voxels]:
    start, gzipped = contents.first_bytes(item.files[0], 540)
    paired = item.format == "analyze"
    header = _header_from(start, paired)
    if isinstance(header, nibabel.Nifti1Header) and int(header["intent_code"]) in _CIFTI_INTENTS:
        raise Refusal("is a CIFTI file, which is not a volume", "Export its data as .npy")
    offset = int(header.get_data_offset())
    path = item.files[1] if paired else item.files[0]
    if paired:
        _, gzipped = contents.first_bytes(path)
    elif offset == 0:  # Some writers leave it unset.
        offset = int(header.single_vox_offset)
    if offset < 0:
        raise Refusal(f"has a damaged header, which puts the voxels at byte {offset}")
    shape = tuple(map(int, header.get_data_shape()))
    volumes.check_has_voxels(shape)
    shape, dtype = volumes.at_least_3d(shape), header.get_data_dtype()
    if dtype.names:  # RGB or RGBA, which the standard exempts from scaling.
        colours = len(dtype.names)
        return header, _Voxels(path, gzipped, offset, shape, np.dtype(np.uint8), colours, None)
    return header, _Voxels(path, gzipped, offset, shape, dtype, 1, _scaling(header))


def _header_from(start: bytes, paired: bool) -> Any:
    kind: Any
    if start[4:8] in (b"n+2\0", b"ni2\0"):
        kind = nibabel.nifti2.Nifti2PairHeader if paired else nibabel.Nifti2Header
    elif start[344:348] in (b"n+1\0", b"ni1\0"):
        kind = nibabel.nifti1.Nifti1PairHeader if paired else nibabel.Nifti1Header
    elif paired and start[:4] in (b"\x5c\x01\0\0", b"\0\0\x01\x5c"):
        kind = nibabel.Spm2AnalyzeHeader
    elif len(start) < 348:
        raise Refusal(f"is truncated or not NIfTI: {len(start)} bytes are too few for a header")
    else:
        raise Refusal("is not a NIfTI or Analyze file: its header has no signature")
    contents.check_holds(kind.sizeof_hdr, len(start))
    header = kind(start[: kind.sizeof_hdr], check=False)
    header.check_fix(logger=_SILENT, error_level=40)
    return header


def _scaling(header: Any) -> tuple[float, float] | None:
    if isinstance(header, nibabel.Nifti1Header) and np.isnan(header["scl_inter"]):
        header["scl_inter"] = 0
    slope, intercept = header.get_slope_inter()
    scaling = (1.0 if slope is None else float(slope), float(intercept or 0))
    return None if scaling == (1, 0) else scaling


def _nifti_affine(header: Any) -> tuple[Array, list[str]]:
    affine, warnings = header.get_best_affine(), []
    if not header["sform_code"] and not header["qform_code"]:
        warnings.append("has neither sform nor qform, so its orientation is a guess (LAS, centred)")
    elif header["sform_code"] and header["qform_code"]:
        qform_handedness = -1 if header["pixdim"][0] < 0 else 1
        if np.linalg.det(affine[:3, :3]) * qform_handedness < 0:
            warnings.append("has an sform and a qform that mirror each other; the sform is used")
        elif _distance_between_forms(header) > _SAME_PLACE_MM:
            warnings.append(
                "has an sform and a qform that disagree; the sform is used, as in nibabel, "
                "while ITK may use the qform"
            )
    if unit := _UNITS.get(int(header["xyzt_units"]) & 7):
        name, millimetres = unit
        affine[:3] *= millimetres
        warnings.append(f"is measured in {name}; its affine is converted to millimetres")
    return affine, warnings


def _reconcile_voxel_size(header: Any) -> tuple[Any, list[str]]:
    """The header, or a copy with pixdim put into an sform of bare directions, and any warning."""
    sform, pixdim = header.get_sform(), header["pixdim"][1:4]
    axes = sform[:3, :3]
    steps = np.linalg.norm(axes, axis=0)
    has_length = np.array(volumes.at_least_3d(header.get_data_shape())[:3]) > 1
    differs = has_length & (np.abs(steps - pixdim) > _SAME_SIZE * steps)
    is_usable = header["sform_code"] and np.isfinite([steps, pixdim]).all() and steps.all()
    if not (is_usable and differs.any()):
        return header, []
    in_sform, in_pixdim = (" x ".join(f"{n:.4g}" for n in sizes) for sizes in (steps, pixdim))
    found = f"has voxels of {in_sform} in its sform, but of {in_pixdim} in pixdim"
    # Beside a template's sform, 1 mm is likely to be true, and pixdim to be left over.
    if header["sform_code"] > _ALIGNED or not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4):
        return header, [
            f"{found}; the sform is used, as in nibabel, while ITK and MONAI go by pixdim. "
            "If pixdim is right, save the file again with SimpleITK"
        ]
    sform[:3, :3] *= pixdim
    used = "pixdim"
    if header["qform_code"] and header["sform_code"] != _SCANNER:
        with suppress(ValueError):  # The qform is no rotation.
            sform, used = header.get_qform(), "the qform, with pixdim,"
    mended = header.copy()
    mended.set_sform(sform)
    return mended, [f"{found}; {used} is used, as in ITK. If the sform is right, set pixdim to 1"]


def _distance_between_forms(header: Any) -> float:
    """How far apart the sform and the qform put a corner of the volume, at most."""
    try:
        difference = header.get_sform() - header.get_qform()
    except ValueError:  # The qform is no rotation, so nobody can use it.
        return 0.0
    sides = volumes.at_least_3d(header.get_data_shape())[:3]
    corners = np.array(list(itertools.product(*((0, side - 1) for side in sides), [1])))
    return float(np.linalg.norm(corners @ difference.T, axis=1).max())


def _analyze_affine(header: Any, item: Item) -> tuple[Array, list[str]]:
    if len(item.files) < 3:  # It has a header and voxels, but no .mat file.
        warning = "is Analyze 7.5, which has no reliable orientation; left and right are a guess"
        return header.get_best_affine(), [warning]
    require("scipy.io", "resample")  # SPM keeps the affine in a MATLAB file.
    names = dict(zip(("header", "image", "mat"), map(str, item.files), strict=True))
    kind: Any = nibabel.Spm2AnalyzeImage
    return kind.from_file_map(kind.make_file_map(names)).affine, []
