"""The preview and the report go by roles."""

import numpy as np
import pytest
from PIL.ImageColor import getrgb

from shardloader import convert
from shardloader.cli.preview import TILE, contact_sheet
from shardloader.report.drawing import colour_of
from shardloader.report.review import review
from shardloader.shards.folder import ShardFolder
from tests.roles.studies import SHAPE, cube, scan

CYAN, YELLOW = (0, 255, 255), (255, 255, 0)


def sheet(folder, sample, roles):
    made = convert([{"key": "a", **sample}], folder, roles=roles)
    return np.asarray(contact_sheet(ShardFolder(made.path)))[10 : 10 + TILE, 10:-10]


def extent_of(is_set):
    at = np.argwhere(is_set)
    return np.array([*at.min(0), *at.max(0)])


@pytest.mark.parametrize("affine", [np.eye(4), np.diag([-1.0, 2, 1, 1])[[2, 0, 1, 3]]])
def test_points_and_boxes_are_drawn_on_what_they_mark(tmp_path, affine):
    sample = {"image": cube(start=3)[None] * 9.0, "affine": affine}
    bare = sheet(tmp_path / "bare", sample, {})
    marks = {"at": [[4.5, 3.5, 3.5]], "around": [[3, 2, 2, 7, 6, 6]]}
    marked = sheet(tmp_path / "marked", sample | marks, {"at": "points", "around": "boxes"})
    for view in np.split(np.arange(3 * TILE), 3):
        bright = extent_of(bare[:, view, 0] > 200)
        assert np.abs(extent_of((marked[:, view] == YELLOW).all(2)) - bright).max() <= 2
        dot = extent_of((marked[:, view] == CYAN).all(2))
        assert np.abs(dot[:2] + dot[2:] - bright[:2] - bright[2:]).max() <= 3


def test_a_mask_is_drawn_alike_under_any_name_and_a_target_beside_it(tmp_path):
    named = sheet(tmp_path / "a", {"image": scan()[None], "mask": cube()[None]}, {})
    sample = {"dose": scan(1)[None], "x": cube()[None], "label_map": scan()[None]}
    stated = sheet(tmp_path / "b", sample, {"dose": "target", "x": "mask", "label_map": "image"})
    assert np.array_equal(stated[:, : 3 * TILE], named) and stated.shape[1] == 4 * TILE


def test_a_target_may_be_constant_but_not_nan(tmp_path):
    doses = [np.zeros((1, *SHAPE)), np.full((1, *SHAPE), np.nan)]
    samples = [{"image": scan(n)[None], "dose": dose} for n, dose in enumerate(doses)]
    made = convert(samples, tmp_path / "s", roles={"dose": "target"})
    assert made.findings == review(ShardFolder(made.path), 1, lambda _: None).counts
    assert made.findings == {"NaN or infinity": 1}


def test_a_channel_is_outlined_although_a_later_one_covers_it(tmp_path):
    mask = np.stack([cube(), np.ones(SHAPE, np.uint8)])
    drawn = sheet(tmp_path / "s", {"image": scan()[None], "mask": mask}, {})
    assert all((drawn == getrgb(colour_of(value))).all(2).any() for value in (1, 2))


def test_one_labelled_pixel_shows_in_a_picture_that_is_shrunk(tmp_path):
    mask = np.zeros((1, 3 * TILE, 3 * TILE), np.uint8)
    mask[0, 30, 60] = 1
    drawn = sheet(tmp_path / "s", {"image": 0.0 * mask, "mask": mask}, {})
    assert np.argwhere((drawn == getrgb(colour_of(1))).all(2)).tolist() == [[10, 20]]
