"""All who ask which voxels are labelled get one answer, however the mask is stored."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardloader import RandomPatches, ShardDataset, ShardLoader, convert
from shardloader.cli.preview import contact_sheet
from shardloader.report.review import review
from shardloader.shards.folder import ShardFolder
from tests.builders import write_format_1
from tests.roles.studies import SHAPE, cube, nifti, nnunet_task, said, scan

VALUES = cube()
VALUES[10, 8, 6] = 2
UNSURE = np.zeros(SHAPE, bool)
UNSURE[:, :, 7] = True
# Each holds the classes of VALUES. The second item is its ignore label.
ENCODINGS = {
    "floats": ((VALUES * 0.999)[None], None),
    "-1 outside": (np.where(UNSURE, -1, VALUES.astype(np.int8))[None], None),
    "ignore label": (np.where(UNSURE, 255, VALUES)[None], 255),
    "channels": (np.stack([VALUES == 1, VALUES == 2]), None),
    "channels of 255": (np.stack([VALUES == 1, VALUES == 2]) * np.uint8(255), None),
    "one-hot": (np.stack([VALUES == 0, VALUES == 1, VALUES == 2]).astype(np.float32), None),
}


def centres(data, mask="mask", **options):
    patches = RandomPatches(data, 1, 200, 1, **options)
    return next(iter(ShardLoader(patches, 200, seed=0, num_workers=0)))["origin"].numpy()


def answers(folder, mask, ignore=None):
    def converted(name, **steps):
        samples = [{"image": image, "mask": mask, "affine": np.eye(4)}]
        return convert(samples, folder / name, ignore_label=ignore, **steps)

    image = scan()[None]
    plain, measured = converted("plain"), converted("ct", normalize="ct")
    (case,) = review(ShardFolder(plain.path), 1, lambda _: None).cases
    image = np.zeros_like(image)
    return {
        "patches": centres(ShardDataset(plain)).tolist(),
        "scanned patches": centres(ShardDataset(plain, transform=dict)).tolist(),
        "figures": measured.source["figures"],
        "crop": converted("cropped", crop_foreground=True).fields["image"].shape,
        "report": case.measures.main_mask.voxels,
        "preview": contact_sheet(ShardFolder(plain.path)).tobytes(),
    }


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_answers_of_plain_values(tmp_path, encoding):
    assert answers(tmp_path / "a", *ENCODINGS[encoding]) == answers(tmp_path / "b", VALUES[None])


def test_each_class_has_the_same_chance(tmp_path):
    found = VALUES[tuple(np.transpose(answers(tmp_path, VALUES[None])["patches"]))]
    assert found.all() and 0.4 < (found == 2).mean() < 0.6


@pytest.mark.parametrize(
    ("mask", "ignore"), [(np.stack([VALUES < 9, VALUES > 9]), None), (UNSURE[None] * 4, 4)]
)
def test_a_mask_of_only_background_or_ignored_voxels_is_empty(tmp_path, mask, ignore):
    made = convert([{"image": scan()[None], "mask": mask}], tmp_path / "s", ignore_label=ignore)
    assert made.findings == review(ShardFolder(made.path), 1, lambda _: None).counts
    assert made.findings == {"empty mask": 1}


def test_nnunets_ignore_label_is_no_foreground(tmp_path):
    labels = {"background": 0, "lesion": 1, "ignore": 2}
    task = nnunet_task(tmp_path / "task", {"CT": 0}, labels, [cube() + UNSURE * np.uint8(2)])
    at = centres(ShardDataset(convert(task, tmp_path / "s", jobs=1)))
    assert cube()[tuple(at.T)].all()


def test_nnunets_regions_name_their_values(tmp_path):
    labels = {"background": 0, "whole": [1, 2], "core": [2]}
    task = nnunet_task(tmp_path / "task", {"CT": 0}, labels, [VALUES])
    classes = convert(task, tmp_path / "s", jobs=1).fields["mask"].classes
    assert classes == {1: "whole", 2: "whole + core"}


def test_a_file_for_each_class_is_a_mask_with_channels(tmp_path):
    for name, voxels in {"ct": scan(), "liver": VALUES == 1, "cyst": VALUES == 2}.items():
        nifti(tmp_path / f"in/a/{name}.nii", voxels.astype(np.int16))
    fields = {"image": "{id}/ct.nii", "organs": ["{id}/liver.nii", "{id}/cyst.nii"]}
    made = convert(tmp_path / "in", tmp_path / "s", fields=fields, roles={"organs": "mask"})
    assert made.fields["organs"].channels == ("liver", "cyst")
    assert centres(ShardDataset(made)).tolist() == answers(tmp_path, VALUES[None])["patches"]


def test_a_mask_without_an_index_gives_the_same_patches_and_says_that_it_is_slow(tmp_path):
    old = write_format_1(tmp_path / "old", [{"ct": scan()[None], "gtv": VALUES[None]}])
    data = ShardDataset(old, roles={"gtv": "mask"})
    with said() as texts:
        scanned = centres(data)
    assert len(texts) == 1 and "slow" in texts[0]
    with said() as texts:
        assert_array_equal(centres(ShardDataset(convert(data, tmp_path / "new"))), scanned)
    assert not texts


def test_one_of_several_masks_has_to_be_named(tmp_path):
    sample = {"image": scan()[None], "brain_mask": UNSURE[None], "seg": VALUES[None]}
    data = ShardDataset(convert([sample], tmp_path / "s"))
    with pytest.raises(ValueError, match="Pass around="):
        centres(data)
    assert VALUES[tuple(centres(data, around="seg").T)].all()
    with pytest.raises(TypeError, match="foreground is"):
        RandomPatches(data, 4, foreground="half")
