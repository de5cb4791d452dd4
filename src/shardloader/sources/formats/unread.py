"""Images in formats that are not read. A warning names them, as their samples would be missed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardloader.sources.listing import some

# By the endings of their names: the format, and the way out.
_FORMATS = {
    (".par", ".rec"): ("PAR/REC", "Convert them to NIfTI with dcm2niix"),
    (".head", ".brik", ".brik.gz"): ("AFNI", "Convert them to NIfTI with 3dAFNItoNIFTI"),
    (".mrc", ".mrcs", ".mrc.gz"): ("MRC", "Save them as NIfTI, TIFF or .npy"),
    (".v", ".ecat"): ("ECAT", "Convert them to NIfTI with dcm2niix"),
    (".mnc", ".mnc.gz"): ("MINC", "Convert them to NIfTI with mnc2nii"),
    (".czi", ".lif", ".nd2"): ("a microscope's own format", "Export them as OME-TIFF"),
}
_ZARR = ("Zarr", "Give convert() a dataset that opens them")
_MARKS_OF_ZARR = (".zarray", ".zgroup", "zarr.json")


def about_unread_images(ignored: Iterable[Path]) -> Iterator[str]:
    found: dict[tuple[str, str], dict[Path, None]] = defaultdict(dict)
    for path in ignored:
        name = path.name.lower()
        if name in _MARKS_OF_ZARR:
            stores = [folder for folder in path.parents if folder.suffix.lower() == ".zarr"]
            found[_ZARR][stores[-1] if stores else path.parent] = None
        elif name == "dataset_fingerprint.json" and (path.parent / "gt_segmentations").is_dir():
            yield (
                f"{path.parent} holds nnU-Net's preprocessed data, and gt_segmentations only its "
                "masks. To train on it, use `shardloader nnunet`. For a loop of your own, convert "
                "the dataset's folder in nnUNet_raw."
            )
        elif not name.startswith("."):
            for kind in (kind for endings, kind in _FORMATS.items() if name.endswith(endings)):
                found[kind][path] = None
    for (format_name, way_out), paths in found.items():
        yield f"Left out, since {format_name} is not read: {some(paths, 3)}. {way_out}."
