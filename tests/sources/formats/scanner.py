"""Write small DICOM files."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

AXIAL = [1, 0, 0, 0, 1, 0]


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
        inner = Dataset()
        inner.update(tags)
        setattr(outer, sequence, [inner])
    return outer
