"""Small sources whose right answers are known."""

import json
import logging
import warnings
from contextlib import contextmanager

import nibabel
import numpy as np

SHAPE = (12, 10, 8)


def scan(level=400, shape=SHAPE):
    return np.random.default_rng(level).normal(level, 40, shape).astype(np.int16)


def cube(value=1, start=2, shape=SHAPE):
    mask = np.zeros(shape, np.uint8)
    mask[start : start + 4, 2:6, 2:6] = value
    return mask


def ruler(shape):
    """Each voxel holds its own indices, one in each channel."""
    return np.indices(shape).astype(np.float32)


def nifti(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)


def nnunet_task(root, channels, labels, masks, first=0):
    """`channels` gives each modality's level, and `masks` has one for each case."""
    for number, mask in enumerate(masks, first):
        for place, level in enumerate(channels.values()):
            nifti(root / f"imagesTr/c{number}_{place:04}.nii", scan(level))
        nifti(root / f"labelsTr/c{number}.nii", mask)
    description = {"channel_names": dict(enumerate(channels)), "labels": labels}
    (root / "dataset.json").write_text(json.dumps(description))
    return root


@contextmanager
def said():
    """Every warning, whether it is logged or raised."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("shardloader").addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: texts.append(str(message))
            yield texts
    finally:
        logging.getLogger("shardloader").removeHandler(handler)
