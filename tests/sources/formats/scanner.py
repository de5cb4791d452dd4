"""Write small DICOM files."""

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset

AXIAL = [1, 0, 0, 0, 1, 0]
PHILIPS_BLOCKS = {"Philips MR Imaging DD 005": 0x14, "Philips MR Imaging DD 006": 0x15}


def plane(value=0, dtype=np.int16, shape=(4, 6)):
    return (np.arange(np.prod(shape)).reshape(shape) + value).astype(dtype)


def dataset(pixels, z=0.0, photometric="MONOCHROME2", **tags):
    """An axial MR slice at height `z`. A tag given as None is left out."""
    ds = Dataset()
    ds.file_meta = FileMetaDataset()
    ds.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    ds.set_pixel_data(pixels, photometric, pixels.dtype.itemsize * 8)
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "patient-17",
        "PatientName": "Doe^Jane",
        "SeriesInstanceUID": "1.2.3",
        "SeriesNumber": 3,
        "ImageOrientationPatient": AXIAL,
        "ImagePositionPatient": [10, 20, z],
        "PixelSpacing": [0.5, 0.75],
    }
    for keyword, value in {**defaults, **tags}.items():
        if value is not None:
            setattr(ds, keyword, value)
    return ds


def compress(ds, syntax):
    """`ds.compress`, but JPEG-LS does without pyjpegls, which Python 3.14 lacks."""
    if syntax != uid.JPEGLSLossless:
        ds.compress(syntax)
        return
    frames = ds.pixel_array if int(ds.get("NumberOfFrames") or 1) > 1 else [ds.pixel_array]
    unsigned = f"uint{ds.BitsAllocated}"
    ds.PixelData = encaps.encapsulate(
        [imagecodecs.jpegls_encode(frame.view(unsigned)) for frame in frames]
    )
    ds.file_meta.TransferSyntaxUID = syntax


def save(path, ds):
    ds.save_as(path, enforce_file_format=True)


def write_slice(path, pixels, z=0.0, **tags):
    save(path, dataset(pixels, z, **tags))


def write_series(folder, heights, prefix="s", **tags):
    for index, z in enumerate(heights):
        write_slice(folder / f"{prefix}{index}.dcm", plane(100 * index), z, **tags)


def group(**sequences):
    """A functional group, from each sequence's keyword and its tags."""
    outer = Dataset()
    for sequence, tags in sequences.items():
        setattr(outer, sequence, [item(**tags)])
    return outer


def item(**tags):
    entry = Dataset()
    entry.update(tags)
    return entry


def add_private(ds, group, creator, offset, vr, value):
    """In the block that the vendor really uses, since dcm2niix looks nowhere else."""
    block = PHILIPS_BLOCKS.get(creator, 0x10)
    ds.add_new((group, block), "LO", creator)
    ds.add_new((group, block << 8 | offset), vr, value)


def write_philips_diffusion(folder, numbers):
    """Four volumes of four slices; volume `v` starts at 100 * v. Two of them have b = 0."""
    b_values = [0.0, 1000.0, 1000.0, 0.0]
    directions = [[0.0, 0.0, 0.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    for (volume, z), number in zip(np.ndindex(4, 4), numbers, strict=True):
        ds = dataset(plane(100 * volume + z), 2 * z, InstanceNumber=int(number))
        ds.Manufacturer, ds.SoftwareVersions = "Philips", "5.6.1"
        ds.DiffusionBValue, ds.DiffusionGradientOrientation = b_values[volume], directions[volume]
        add_private(ds, 0x2005, "Philips MR Imaging DD 005", 0x12, "IS", volume + 1)
        add_private(ds, 0x2005, "Philips MR Imaging DD 005", 0x13, "IS", volume + 1)
        save(folder / f"IM_{number:04}", ds)


def write_spect(path, step=-4, **tags):
    """Three slices, whose geometry lies in the detector's tags."""
    defaults = {
        "SOPClassUID": uid.NuclearMedicineImageStorage,
        "Modality": "NM",
        "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        "ImagePositionPatient": None,
        "ImageOrientationPatient": None,
        "SpacingBetweenSlices": step,
        "SliceThickness": abs(step),
        "DetectorInformationSequence": [
            item(ImagePositionPatient=[10, 20, 30], ImageOrientationPatient=AXIAL)
        ],
        "pixels": np.stack([plane(100 * z) for z in range(3)]),
    }
    write_slice(path, **{**defaults, **tags})


def write_united_imaging(folder, with_tiles=True):
    """Two volumes of five slices, each tiled three across and two down."""
    for volume in range(2):
        tiles = [plane(1000 * volume + 100 * z, shape=(4, 4)) for z in range(6)]
        ds = dataset(np.block([tiles[:3], tiles[3:]]), ImagePositionPatient=None)
        ds.Manufacturer, ds.InstanceNumber, ds.SpacingBetweenSlices = "UIH", volume + 1, 3
        ds.ImageType, ds.SliceThickness = ["ORIGINAL", "PRIMARY", "M", "VFRAME"], 3
        places = [item(ImagePositionPatient=[10, 20, 3 * z]) for z in range(5)]
        if with_tiles:
            add_private(ds, 0x65, "Image Private Header", 0x50, "DS", 5)
            add_private(ds, 0x65, "Image Private Header", 0x51, "SQ", places)
        save(folder / f"{volume}.dcm", ds)
