"""Each class's name, presence, volume and colour."""

import base64
import html
import io
import json
import re
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest
from PIL import Image, ImageColor

from shardloader import ShardDataset
from shardloader.report.classes import MOST_UNNAMED
from tests.builders import write_shards
from tests.report.cases import report
from tests.shards.cohorts import edit_manifest

AFFINE = np.array([[0, -2, 1, 0], [5, 0, 0, 0], [0, 0, 10, 0], [0, 0, 0, 1.0]])  # 0.1 ml, sheared.


def case(liver, lesion):
    """Rows of ten voxels, through the middle."""
    mask = np.zeros((1, 10, 10, 10), np.uint8)
    mask[0, :liver, 5], mask[0, 10 - lesion :, 5] = 1, 2
    return {
        "image": np.random.default_rng(liver).random(mask.shape),
        "mask": mask,
        "affine": AFFINE,
    }


def named(folder, **names):
    edit_manifest(folder, lambda manifest: manifest["fields"]["mask"].update(names))
    return folder


def volumes(rows):
    names = [name for name in rows[0] if re.match(r"mask_\d", name)]
    return {name: [row[name] and float(row[name]) for row in rows] for name in names}


def page_of(tmp_path):
    return (tmp_path / "report.html").read_text("utf-8")


def test_classes_have_their_names_presence_and_millilitres(tmp_path):
    samples = {"train": [case(1, 2), case(6, 0), case(2, 3)], "test": [case(4, 4)]}
    del samples["test"][0]["mask"]
    classes = {"1": "liver", "2": "lesion", "3": "spleen"}
    rows = report(named(write_shards(tmp_path / "s", samples), classes=classes))
    assert volumes(rows) == {
        "mask_1_liver_ml": [1, 6, 2, ""],
        "mask_2_lesion_ml": [2, 0, 3, ""],
        "mask_3_spleen_ml": [0, 0, 0, ""],
    }
    cells = re.findall("<td>(.*?)</td>", page_of(tmp_path).partition('id="classes"')[2])
    assert np.reshape(list(map(html.unescape, cells)), (3, -1)).tolist() == [
        ["1 liver", "3 of 3", "1 ml", "2 ml", "6 ml", ""],
        ["2 lesion", "2 of 3", "2 ml", "2.5 ml", "3 ml", "1"],
        ["3 spleen", "0 of 3", "", "", "", "0, 1, 2"],
    ]


def test_channels_name_their_classes_and_may_overlap(tmp_path):
    samples = [case(3, 0) for _ in range(5)] + [case(3, 1)]
    for sample in samples:
        mask = sample["mask"]
        sample["mask"] = np.concatenate([mask == 0, mask > 0, mask == 2])
    folder = named(write_shards(tmp_path / "s", samples), channels=["Background", "all", "rare"])
    rows = report(folder)
    assert volumes(rows[-2:]) == {"mask_1_all_ml": [3, 4], "mask_2_rare_ml": [0, 1]}
    assert "stray" not in rows[-1]["problems"]


def test_raters_are_no_classes_and_are_not_added_up(tmp_path):
    sample = case(1, 3) | {"mask": np.concatenate([case(1, 3)["mask"], case(2, 1)["mask"]])}
    folder = named(write_shards(tmp_path / "s", [sample]), channels=["ann", "bob"])
    assert volumes(report(folder)) == {"mask_1_ml": [2], "mask_2_ml": [3]}


def test_without_an_affine_voxels_are_counted_and_the_ignore_label_is_not(tmp_path):
    sample = {name: case(3, 1)[name] for name in ("image", "mask")}
    folder = named(write_shards(tmp_path / "s", [sample]), ignore=2)
    assert volumes(report(folder)) == {"mask_1_voxels": [30]}


def test_a_class_is_present_although_the_affine_gives_no_volume(tmp_path):
    report(write_shards(tmp_path / "s", [case(1, 0), case(2, 0) | {"affine": np.zeros((4, 4))}]))
    assert "<td>2 of 2</td><td>1 ml</td><td>1 ml</td><td>1 ml</td>" in page_of(tmp_path)


@pytest.mark.parametrize("first", [1, 10**6])
def test_of_thousands_of_instances_the_commonest_are_listed(tmp_path, first):
    mask = np.arange(first, first + 3600).reshape(1, 60, 60)
    samples = [{"image": mask * 0.5, "mask": one} for one in (mask, mask * (mask == mask.max()))]
    found = volumes(report(write_shards(tmp_path / "s", samples)))
    assert len(found) == MOST_UNNAMED
    assert (found[f"mask_{first}_pixels"], found[f"mask_{mask.max()}_pixels"]) == ([1, 0], [1, 1])
    assert f"the {MOST_UNNAMED} commonest" in page_of(tmp_path)


def test_a_class_has_the_colour_of_the_legend_in_every_case(tmp_path):
    report(write_shards(tmp_path / "s", [case(3, 0), case(0, 3)]))
    data = json.loads(re.search(r'application/json">(.*?)</script>', page_of(tmp_path))[1])
    assert len(set(data["colours"])) == 2
    for one, colour in zip(data["cases"], data["colours"], strict=True):
        overlay = Image.open(io.BytesIO(base64.b64decode(one["thumbnail"][1]))).convert("RGBA")
        drawn = {pixel for _, pixel in overlay.getcolors() if pixel[3]}
        assert drawn == {ImageColor.getcolor(colour, "RGBA")}


def test_a_folder_of_the_first_format_has_its_classes_measured(tmp_path):
    folder = copytree(Path(__file__).parents[1] / "fixtures/shards-v1/arrow", tmp_path / "s")
    expected = [
        np.count_nonzero(one["mask"] == 2) * np.diag(one["affine"]).prod() / 1000
        for one in ShardDataset(folder, split="all")
    ]
    assert volumes(report(folder))["mask_2_ml"] == pytest.approx(expected)
