import pytest

from shardloader.roles.names import is_mask


@pytest.mark.parametrize(
    "name", ["mask", "brainmask", "labels", "tumour_seg", "GT", "gt_2", "lbl", "dseg", "annotation"]
)
def test_names_of_masks(name):
    assert is_mask(name)


@pytest.mark.parametrize("name", ["image", "t1_masked", "unlabelled", "length", "thyroid", "T1w"])
def test_names_of_other_things(name):
    assert not is_mask(name)
