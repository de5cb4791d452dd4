"""ITK opens a saved prediction, and puts it where it puts the scan."""

import nibabel
import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from numpy.testing import assert_allclose

from shardloader import GridPatches, ShardDataset, ShardLoader, Stitcher, convert, save_nifti
from tests.itk_geometry import itk_affine
from tests.sources.formats.scanner import write_series

SCAN = np.arange(480, dtype=np.int16).reshape(6, 8, 10)
SIZES = [0.7, 0.9, 2.5]
OBLIQUE = from_matvec(euler2mat(0.3, -0.2, 0.5) * SIZES, [5, -60, 7])
GRIDS = {
    "oblique": OBLIQUE,
    "mirrored": OBLIQUE * [-1, 1, 1, 1],
    # A quaternion in single precision is a poor record of this.
    "nearly a half turn": from_matvec(euler2mat(np.pi - 4e-4) * SIZES),
    "microscopic": np.diag([2e-3, 2e-4, 2e-4, 1]),
}


def converted(folder, sform, qform, qform_code=1, **options):
    image = nibabel.Nifti1Image(SCAN, None)
    image.header.set_sform(sform, "scanner")
    image.header.set_qform(qform, qform_code)
    (folder / "in").mkdir()
    image.to_filename(folder / "in" / "a.nii")
    return ShardDataset(convert(folder / "in", folder / "out", jobs=1, **options))


def save(dataset, folder, channels=1):
    save_nifti(dataset[0]["image"].repeat(channels, 1, 1, 1), dataset, "a", folder / "a.nii.gz")


def stitch(dataset, folder):
    patches = GridPatches(dataset, 16)
    (batch,) = ShardLoader(patches, 1, num_workers=0)
    Stitcher(patches, argmax=True, save_to=folder).add(batch, torch.rand(1, 2, 16, 16, 16))


def tilted(affine, angle):
    """Each slice is shifted within its plane. The distance between their corners stays."""
    normal, down = affine[:, 2], affine[:, 1] * SIZES[2] / SIZES[1]
    sheared = affine.copy()
    sheared[:, 2] = normal * np.cos(angle) + down * np.sin(angle)
    return sheared


def assert_overlays(folder, sform):
    assert_allclose(itk_affine(folder / "a.nii.gz"), itk_affine(folder / "in" / "a.nii"), atol=1e-5)
    assert_allclose(nibabel.load(folder / "a.nii.gz").affine, sform, atol=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("grid", GRIDS)
def test_a_grid_at_right_angles_is_exact(tmp_path, grid, channels):
    save(converted(tmp_path, GRIDS[grid], GRIDS[grid], orient="RAS"), tmp_path, channels)
    assert_overlays(tmp_path, GRIDS[grid])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_slight_shear_needs_no_warning(tmp_path):
    save(converted(tmp_path, sform := tilted(OBLIQUE, 0.002), OBLIQUE), tmp_path)
    assert_overlays(tmp_path, sform)


@pytest.mark.parametrize("write", [save, stitch])
@pytest.mark.parametrize("grid", ["oblique", "mirrored"])
def test_a_tilted_gantry_is_saved_with_a_warning(tmp_path, grid, write):
    dataset = converted(tmp_path, sform := tilted(GRIDS[grid], 0.3), GRIDS[grid], orient="SAR")
    with pytest.warns(RuntimeWarning, match=r"a\.nii\.gz lies on a sheared.* 7\.7 voxels"):
        write(dataset, tmp_path)
    assert_overlays(tmp_path, sform)


def test_a_tilted_dicom_series_is_overlaid(tmp_path):
    (series := tmp_path / "in" / "a").mkdir(parents=True)
    write_series(series, [0, 2, 4], ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    dataset = ShardDataset(convert(tmp_path / "in", tmp_path / "out", jobs=1))
    with pytest.warns(RuntimeWarning, match="sheared"):
        save(dataset, tmp_path)
    scan = itk_affine(sorted(map(str, series.iterdir())))
    assert_allclose(itk_affine(tmp_path / "a.nii.gz"), scan, atol=1e-5)


def test_a_scan_whose_sform_lacks_the_voxel_size_is_overlaid(tmp_path):
    save(converted(tmp_path, OBLIQUE / [*SIZES, 1], OBLIQUE, 0, spacing=1.2), tmp_path)
    assert_overlays(tmp_path, OBLIQUE)
