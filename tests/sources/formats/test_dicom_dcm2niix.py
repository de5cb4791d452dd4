"""dcm2niix, the field's reference converter, as a second opinion."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.sources.formats import scanner
from tests.sources.formats.reading import load
from tests.sources.formats.second_opinion import assert_as_dcm2niix


def oblique_and_rescaled(folder):
    axes = Rotation.from_euler("xz", [70, 25], degrees=True).as_matrix().round(8)
    for z in range(4):
        tags = {
            "ImageOrientationPatient": axes[:, :2].T.ravel().tolist(),
            "ImagePositionPatient": (axes[:, 2] * z * -2.5 + 10).round(6).tolist(),
            "RescaleSlope": 0.5 + z,
            "RescaleIntercept": -1024,
        }
        scanner.write_slice(folder / str(z), scanner.plane(100 * z), InstanceNumber=z + 1, **tags)


def time_series(folder):
    for number, (time, z) in enumerate(np.ndindex(3, 4), 1):
        pixels = scanner.plane(100 * time + z)
        scanner.write_slice(folder / str(number), pixels, 2 * z, InstanceNumber=number)


def scrambled_philips_diffusion(folder):
    scanner.write_philips_diffusion(folder, np.random.default_rng(0).permutation(16) + 1)


def value_mapping(folder):
    mapping = scanner.item(RealWorldValueSlope=0.5, RealWorldValueIntercept=-200.0)
    for z in range(3):
        tags = {"Manufacturer": "Philips", "RealWorldValueMappingSequence": [mapping]}
        scanner.write_slice(folder / str(z), scanner.plane(z), z, InstanceNumber=z + 1, **tags)


def spect(folder):
    """dcm2niix ignores the sign of the slice spacing, so only a positive one can be compared."""
    scanner.write_spect(folder / "spect.dcm", step=4)


@pytest.mark.parametrize(
    "write",
    [
        oblique_and_rescaled,
        time_series,
        scrambled_philips_diffusion,
        value_mapping,
        spect,
        scanner.write_united_imaging,
    ],
)
def test_values_and_geometry_are_those_of_dcm2niix(tmp_path, write):
    (folder := tmp_path / "series").mkdir()
    write(folder)
    image, header = load(folder)
    assert_as_dcm2niix(image, header.affine, folder, tmp_path)
