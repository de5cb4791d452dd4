"""Augment's keywords, its draws, and the forms of batch that it takes."""

import copy
import inspect
import logging
import os
import pickle
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from shardloader import Augment
from shardloader.augmentation.steps import STEPS
from shardloader.kernels import compiling
from shardloader.kernels.values import rescale
from tests.augmentation.scans import drawn, plan_for, scan, stacked
from tests.builders import assert_same


@pytest.mark.parametrize(
    ("keywords", "error", "advice"),
    [
        ({"rotation": 15}, TypeError, "Did you mean rotate"),
        ({"scale": (1.2, 0.8)}, ValueError, r"Give scale=\(0.8, 1.2\)"),
        ({"scale": 1.2}, ValueError, r"stands for \(-0.2, 2.2\).*scale=\(0.9, 1.1\)"),
        ({"noise": -1}, ValueError, r"noise=\(0, 0.05\)"),
        ({"noise": float("nan")}, ValueError, "noise is nan"),
        ({"blur": (1, 2, 3)}, ValueError, r"\(low, high\)"),
        ({"elastic": True}, TypeError, r"elastic=\(0, 5\)"),
        ({"gamma": "0.3"}, TypeError, r"gamma=\(0.7, 1.5\)"),
        ({"low_resolution": (0.5, 2)}, ValueError, "0.01 to 1"),
        ({"rotate": (-15, 15)}, ValueError, "rotate=15 turns by -15 to 15"),
        ({"flip": (3,)}, ValueError, "from 0 to 2"),
        ({"flip": "up"}, ValueError, r'flip=\("AP", "SI"\)'),
        ({"flip": ("LR", "rl")}, ValueError, "each once"),
        ({"flip": 0.5}, TypeError, r"flip=\(0,\)"),
        ({"resized_crop": 0}, ValueError, "resized_crop=224"),
        ({"rotate": 5, "p": 50}, ValueError, "from 0 to 1"),
        ({"rotate": 5, "p": {"rotate": 1.5}}, ValueError, r"p\['rotate'\] is 1.5"),
        ({"rotate": 5, "p": {"rotat": 1}}, ValueError, "Did you mean rotate"),
        ({"rotate": 5, "p_channel": {"rotate": 1}}, ValueError, "no such intensity step"),
    ],
    ids=str,
)
def test_a_wrong_keyword_is_refused_with_what_to_type(keywords, error, advice):
    with pytest.raises(error, match=advice):
        Augment(**keywords)


def test_one_number_stands_for_a_range():
    short = Augment(scale=0.25, noise=0.05, low_resolution=0.5, flip=0, blur=np.float32(1))
    ranges = {"scale": [0.75, 1.25], "noise": (0, 0.05), "low_resolution": (0.5, 1), "blur": (0, 1)}
    assert short == Augment(**ranges, flip=(0,)) != Augment(**ranges)


def test_augment_has_a_keyword_for_each_step_in_the_order_in_which_they_run():
    keywords = [name for name in inspect.signature(Augment).parameters if name != "crop_area"]
    assert keywords[: len(STEPS)] == [step.name for step in STEPS]


PICTURES = (
    Augment(resized_crop=8, crop_area=0.2, saturation=0.4, hue=0.1, normalize=(0.5, [0.2, 0.3])),
    Augment(resize=9, center_crop=(4, 5), normalize=(torch.ones(3), np.ones(3)), noise=1, p=0.5),
)


def test_an_augment_is_an_immutable_value():
    chances = {"rotate": 0.5}
    augment = Augment.nnunet(p=chances, resized_crop=(4, 5), flip=(1,), noise=None)
    chances["rotate"] = 0
    assert "'rotate': 0.5" in repr(augment) and "'blur': 0.2" in repr(augment)
    for one in (augment, Augment(), Augment(flip="lr"), Augment(flip=("IS", 0, "pa")), *PICTURES):
        twins = [pickle.loads(pickle.dumps(one)), copy.deepcopy(one), eval(repr(one))]
        assert {one, *twins} == {one}
    with pytest.raises(AttributeError):
        augment.rotate = 5


def test_nnunet_has_nnunets_chances_and_ranges():
    recipe, draws = Augment.nnunet().recipe, range(3000)
    taken = Counter(name for draw in draws for name in recipe.taken(draw))
    chances = {"rotate": 0.2, "scale": 0.2, "flip": 1, "noise": 0.1, "blur": 0.2, "gamma": 0.3}
    chances |= {"brightness": 0.15, "contrast": 0.15, "low_resolution": 0.25, "inverted_gamma": 0.1}
    assert {name: count / 3000 for name, count in taken.items()} == pytest.approx(chances, abs=0.02)

    always, sample = Augment.nnunet(p=1), scan()
    moves, by_step = plan_for(always, sample, range(500)).spatial, drawn(always, sample, range(500))
    angles = Rotation.from_matrix(moves.rotations).as_euler("xyz", degrees=True)
    for values, low, median, high in [
        (angles, -30, 0, 30),
        (abs(moves.strides), 0.7, 1.05, 1.4),
        (by_step["noise"][:, 0], 0, 0.05, 0.1),
        *((by_step[name], 0.5, 0.75, 1) for name in ("blur", "low_resolution")),
        *((by_step[name], 0.75, 1, 1.25) for name in ("brightness", "contrast")),
        *((by_step[name], 0.7, 1, 1.5) for name in ("gamma", "inverted_gamma")),
    ]:
        assert low <= np.min(values) and np.max(values) <= high
        found = np.percentile(values, [0, 50, 100])
        assert found == pytest.approx([low, median, high], abs=0.08 * (high - low))
    shares = [len(by_step[name]) / 1000 for name in ("blur", "low_resolution")]
    assert [*shares, *(moves.strides < 0).mean(0)] == pytest.approx([0.5] * 5, abs=0.06)


def test_one_steps_values_do_not_depend_on_the_other_steps_or_samples():
    alone = plan_for(Augment(rotate=30, p=0.2), scan(), range(20)).spatial.rotations
    among_others = plan_for(Augment.nnunet(elastic=3), scan(), range(40)).spatial.rotations
    np.testing.assert_array_equal(alone, among_others[:20])


def test_crops_have_torchvisions_areas_and_ratios():
    augment = Augment(resized_crop=8)
    crops = plan_for(augment, scan((400, 400)), range(400)).spatial.crops
    (_, tops, lefts), (_, bottoms, rights) = crops.transpose(1, 2, 0)
    areas, ratios = (
        (bottoms - tops) * (rights - lefts) / 400**2,
        (rights - lefts) / (bottoms - tops),
    )
    assert min(*tops, *lefts) == 0 and max(*bottoms, *rights) == 400
    assert 0.079 < areas.min() < 0.1 and areas.max() > 0.9
    assert 0.74 < ratios.min() < 0.77 and 1.3 < ratios.max() < 1.35
    (narrow,) = plan_for(augment, scan((3, 400)), [0]).spatial.crops
    assert narrow.tolist() == [[0, 0, 198], [1, 3, 202]]


def test_a_call_follows_torchs_generator_and_leaves_its_batch_alone():
    augment, batch = Augment(rotate=20, noise=3), stacked([scan()] * 2)
    batch |= {"key": ["a", "b"], "label": torch.tensor([0, 1])}
    before, results = copy.deepcopy(batch), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(augment(batch))
    assert_same(batch, before)
    assert_same(results[0], results[1])
    assert not torch.equal(results[0]["mask"], results[2]["mask"])
    assert not torch.equal(*results[0]["mask"])
    assert results[0]["key"] == ["a", "b"] and results[0]["label"] is batch["label"]


def test_a_tensor_that_carries_its_own_affine_comes_back_plain():
    class Placed(torch.Tensor):
        """Like MONAI's MetaTensor, it passes its class on through every operation."""

    result = Augment(rotate=20)({"image": torch.ones(2, 1, 4, 4).as_subclass(Placed)})
    assert type(result["image"]) is torch.Tensor


def test_tuples_tensors_and_masks_without_channels_are_batches_too():
    augment, batch = Augment(rotate=20, gamma=0.3), stacked([scan()] * 2)

    def seeded(batch):
        torch.manual_seed(0)
        return augment(batch, pad={"image": -1})

    expected = seeded(batch)
    assert_same(seeded(tuple(batch.values())), tuple(expected.values()))
    assert_same(seeded({**batch, "mask": batch["mask"][:, 0]})["mask"], expected["mask"][:, 0])
    assert_same(seeded(batch["image"]), seeded({"image": batch["image"]})["image"])


@pytest.mark.parametrize(
    ("augment", "batch", "advice"),
    [
        (Augment(flip=0), {"key": "a", "image": torch.ones(1, 4, 4, 4)}, "one sample.*augment="),
        (Augment(flip=0), torch.ones(2, 5), r"\(N, C, H, W\)"),
        (Augment(flip=2), torch.ones(2, 1, 4, 4), "2 spatial axes. Give flip="),
        (Augment(noise=1), torch.ones(2, 1, 4, 4, dtype=torch.complex64), "complex"),
        (partial(Augment(), pad=-1), {"mask": torch.ones(2, 1, 4, 4).byte()}, "cannot hold"),
    ],
)
def test_a_batch_that_does_not_suit_is_refused(augment, batch, advice):
    with pytest.raises(ValueError, match=advice):
        augment(batch)


def test_without_numba_one_line_says_what_is_lost(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "numba", None)
    with caplog.at_level(logging.WARNING, "shardloader"):
        assert not compiling.has_numba.__wrapped__()
    (record,) = caplog.records
    assert "slower" in record.message and 'pip install "numba' in record.message


def test_workers_do_not_repeat_that_numba_is_missing(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    assert not compiling.has_numba.__wrapped__() and not caplog.records


def test_numba_is_not_imported_for_a_batch_on_a_device():
    program = (
        "import sys, torch, shardloader.datasets.slices;"
        "shardloader.Augment.nnunet(elastic=1, p=1)(torch.ones(1, 1, 4, 4));"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_false_leaves_a_step_out_of_nnunets_recipe_as_none_does():
    assert Augment.nnunet(blur=False) == Augment.nnunet(blur=None) != Augment.nnunet()


@pytest.fixture
def compile_anew(tmp_path, monkeypatch):
    """As a new process would, with a temporary folder of its own."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda: rescale.compiled.__wrapped__()


def doubled(kernel):
    values = np.float32([[1, 3]])
    kernel(values, np.arange(1), np.array([[2, 0, -np.inf, np.inf]]))
    return values.tolist()


def test_a_kernel_is_compiled_once_and_again_only_if_its_cache_is_damaged(
    compile_anew, tmp_path, caplog
):
    assert not compile_anew().stats.cache_hits
    assert compile_anew().stats.cache_hits
    (saved,) = tmp_path.rglob("*.nbc")
    saved.write_bytes(b"torn")
    assert doubled(compile_anew()) == [[2, 6]]
    assert "cannot be cached" in caplog.text


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="Windows has no shared temporary folder")
def test_code_is_never_loaded_from_a_folder_that_others_can_write(compile_anew, tmp_path, caplog):
    (folder := tmp_path / f"shardloader-kernels-{os.getuid()}").mkdir()
    folder.chmod(0o777)
    assert doubled(compile_anew()) == [[2, 6]]
    assert not list(folder.iterdir()) and "open to other users" in caplog.text


def test_an_augment_lists_its_steps():
    assert [step.name for step in Augment(noise=0.1, flip=(0,)).steps] == ["flip", "noise"]
