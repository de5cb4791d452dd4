"""An image whose voxel size most programs miss still fits the masks that they write."""

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from shardloader import ShardDataset, SourceError, convert

SCAN = np.arange(210, dtype=np.int16).reshape(5, 6, 7)
MASK = (SCAN % 3).astype(np.uint8)


@pytest.fixture
def tree(tmp_path):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / "in" / folder).mkdir(parents=True)
    return tmp_path / "in"


def write_stacks(tree, key="a"):
    sizes = {"axes": "ZYX", "PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    tifffile.imwrite(tree / "imagesTr" / f"{key}.tif", SCAN, ome=True, metadata=sizes)
    tifffile.imwrite(tree / "labelsTr" / f"{key}.tif", MASK)


@pytest.mark.parametrize("writer", ["nibabel", "ITK"])
def test_a_mask_fits_an_image_whose_sform_lacks_the_voxel_size(tree, writer):
    image = nibabel.Nifti1Image(SCAN, None)
    image.header.set_zooms((1.5, 1.5, 10))
    image.header.set_sform(sform := np.diag([-1, -1, 1, 1]), "aligned")
    image.to_filename(tree / "imagesTr" / "a.nii")
    if writer == "nibabel":
        nibabel.Nifti1Image(MASK, sform).to_filename(tree / "labelsTr" / "a.nii")
    else:
        mask = SimpleITK.GetImageFromArray(MASK.T)
        mask.CopyInformation(SimpleITK.ReadImage(tree / "imagesTr" / "a.nii"))
        SimpleITK.WriteImage(mask, tree / "labelsTr" / "a.nii")
    (sample,) = ShardDataset(convert(tree, tree.parent / "out", jobs=1))
    assert_array_equal(sample["mask"][0], MASK)
    assert_allclose(sample["affine"], np.diag([-1.5, -1.5, 10, 1]))


def test_a_plain_stack_fits_an_ome_stack_also_in_an_update(tree):
    for key in "ab":
        write_stacks(tree, key)
        dataset = ShardDataset(convert(tree, tree.parent / "out", jobs=1, update=key == "b"))
        (tree / "imagesTr" / f"{key}.tif").unlink()
    assert len(dataset) == 2
    for sample in dataset:
        assert_array_equal(sample["mask"][0], MASK)
        assert_allclose(sample["affine"], np.diag([0.002, 0.0005, 0.0005, 1]))


def test_a_spacing_that_leaves_one_voxel_is_refused(tree):
    write_stacks(tree)
    with pytest.raises(SourceError, match=r"a\.tif.*0\.002 x 0\.0005 x 0\.0005 mm.*only one"):
        convert(tree, tree.parent / "out", jobs=1, spacing=0.5)
