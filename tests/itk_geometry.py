"""Where ITK puts a file's voxels: a second opinion on geometry."""

import numpy as np
import SimpleITK


def itk_affine(path):
    """In RAS+. `path` may be a list of DICOM files."""
    image = SimpleITK.ReadImage(path)
    rank, affine = image.GetDimension(), np.eye(4)
    affine[:3, :3] = (np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return np.diag([-1, -1, 1, 1]) @ affine
