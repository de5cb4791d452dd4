"""Compare a DICOM series with what dcm2niix makes of it."""

import dcm2niix
import nibabel
import numpy as np
from numpy.testing import assert_allclose


def assert_as_dcm2niix(image, affine, folder, scratch):
    """The same values at the same places in the world, whichever way the axes are stored."""
    options = ["-g", "i", "-b", "n", "-z", "n", "-f", "theirs", "-o", str(scratch)]
    dcm2niix.main([*options, str(folder)], check=True, capture_output=True)
    theirs = nibabel.as_closest_canonical(nibabel.load(scratch / "theirs.nii"))
    ours = nibabel.Nifti1Image(np.moveaxis(image, 0, -1).astype(np.float64), affine)
    ours = nibabel.as_closest_canonical(ours)
    assert ours.shape[:3] == theirs.shape[:3]
    assert_allclose(ours.get_fdata(), theirs.get_fdata().reshape(ours.shape), rtol=1e-5, atol=1e-4)
    assert_allclose(ours.affine, theirs.affine, atol=2e-3)
