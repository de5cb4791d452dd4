import itertools
from pathlib import Path

import numpy as np
import pytest
from nibabel import aff2axcodes
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

from shardloader import convert
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.sources.formats import find_items, read, read_header
from tests.conversion.preprocessing import applied, predicted
from tests.conversion.trees import stored, tree, without_spawning  # noqa: F401

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xz", [100, -160], degrees=True).as_matrix() * [1, -1.5, 2.5]
OBLIQUE[:3, 3] = [10, -20, 30]


def blob():
    image = np.zeros((2, 21, 18, 12), np.int16)
    image[:, 5:15, 4:13, 3:9] = np.random.default_rng(0).integers(50, 99, (2, 10, 9, 6))
    mask = np.zeros((1, 21, 18, 12), np.uint8)
    mask[:, 8:12, 6:10, 4:8] = 4
    mask[:, 8:10, 6:10, 4:8] = 1
    return {"key": "a", "image": image, "affine": OBLIQUE, "mask": mask, "label": np.int64(3)}


def from_corpus(name):
    path = CORPUS / name
    if not path.exists():
        pytest.skip("the corpus of real files is not beside this checkout")
    (item,) = find_items(path.parent, [path]).items
    image = read(item)["image"]
    mask = (image[:1] > image.mean()).astype(np.uint8) * 3
    return {"image": image, "affine": read_header(item, 2**30).affine, "mask": mask}


@pytest.fixture(
    params=[
        None,
        "seg_hippocampus/imagesTr/hippocampus_003.nii.gz",
        "brains/single_subject/someones_epi.nii.gz",
        "nifti_variants/example_nifti2.nii.gz",
    ]
)
def sample(request):
    return from_corpus(request.param) if request.param else blob()


def centre(sample, name):
    weights = sample[name][0].astype(float)
    index = [(axis * weights).sum() / weights.sum() for axis in np.indices(weights.shape)]
    return sample["affine"] @ [*index, 1]


STEPS = {
    "orient": "LPI",
    "spacing": (0.5, 0.5, 0.5),
    "crop_foreground": True,
    "size": (44, 36, 35),
    "dtype": "float64",
}
COMBINATIONS = [c for count in (1, 2, 5) for c in itertools.combinations(STEPS, count)]


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_nothing_moves_in_the_world_and_headers_foretell_the_result(names):
    steps, before = Preprocess(**{name: STEPS[name] for name in names}), blob()
    after = applied(steps, before, "volume")
    for name in ("image", "mask"):
        assert_allclose(centre(after, name), centre(before, name), atol=0.02)
        shape, dtype = predicted(steps, before, "volume")[name]
        assert after[name].dtype == dtype
        assert np.less_equal(after[name].shape, shape).all()
        assert after[name].shape == shape or "crop_foreground" in names
    assert np.unique(after["mask"]).tolist() == [0, 1, 4]
    assert (after["key"], after["label"]) == ("a", 3)
    assert_array_equal(before["image"], blob()["image"])


@pytest.mark.parametrize("code", ["RAS", "LPS", "SLA", "PIR"])
def test_orientation_is_monais(sample, code):
    monai = pytest.importorskip("monai")
    ours = applied(Preprocess(orient=code.lower()), sample, "volume")
    tensor = monai.data.MetaTensor(sample["image"].astype(np.float32), affine=sample["affine"])
    theirs = monai.transforms.Orientation(code, labels=("LR", "PA", "IS"))(tensor)
    assert "".join(aff2axcodes(ours["affine"])) == code
    assert_array_equal(ours["image"], theirs.numpy())
    assert_allclose(ours["affine"], theirs.affine, atol=1e-6)


@pytest.mark.parametrize("spacing", [(0.93,), (2.31, 1.17, 3.71)])
def test_resampling_is_monais_on_the_same_grid(sample, spacing):
    monai = pytest.importorskip("monai")
    ours = applied(Preprocess(spacing=spacing), sample, "volume")
    assert_allclose(np.linalg.norm(ours["affine"][:3, :3], axis=0), np.resize(spacing, 3))
    target = monai.data.MetaTensor(ours["image"], affine=ours["affine"])
    for name, mode in (("image", "bilinear"), ("mask", "nearest")):
        tensor = monai.data.MetaTensor(sample[name].astype(np.float32), affine=sample["affine"])
        theirs = monai.transforms.ResampleToMatch(mode, "border")(tensor, target).numpy()
        assert_allclose(ours[name], theirs, atol=1e-5 * np.abs(theirs).max())


def test_the_new_grid_is_torchios():
    torchio = pytest.importorskip("torchio")
    upright = np.diag([1, 1.5, 2.5, 1])
    ours = applied(Preprocess(spacing=(0.5, 3, 2)), {**blob(), "affine": upright}, "volume")
    source = torchio.ScalarImage(tensor=blob()["image"].astype(np.float32), affine=upright)
    theirs = torchio.Resample((0.5, 3, 2))(source)
    assert_allclose(ours["affine"], theirs.affine, atol=1e-6)
    assert_allclose(ours["image"], theirs.numpy(), atol=1e-3)


def test_the_spacing_it_has_changes_no_value():
    after = applied(Preprocess(spacing=(1.0000001, 1.5, 2.5)), blob(), "volume")
    assert_array_equal(after["image"], blob()["image"])
    assert_array_equal(after["affine"], OBLIQUE)


def test_one_slice_stays_one_slice_in_its_plane():
    before = {"image": np.ones((1, 4, 4, 1)), "affine": np.diag([1, 1, 5, 1])}
    after = applied(Preprocess(spacing=0.5), before, "volume")
    assert after["image"].shape == (1, 8, 8, 1) and after["affine"][2, 3] == 0


@pytest.mark.parametrize("background", [0, -1024, np.nan])
def test_the_foreground_includes_every_labelled_voxel(background):
    before = blob()
    before["image"] = np.where(before["image"], before["image"] - 80.5, background)
    before["mask"][0, 19, 5, 5] = 2
    after = applied(Preprocess(crop_foreground=True), before, "volume")
    assert_array_equal(after["mask"], before["mask"][:, 5:20, 4:13, 3:9])


def test_an_empty_volume_is_left_whole():
    before = {"image": np.zeros((1, 3, 4, 5)), "affine": OBLIQUE}
    assert applied(Preprocess(crop_foreground=True), before, "volume")["image"].shape == (
        1,
        3,
        4,
        5,
    )


def test_zscore_is_per_channel_and_padding_has_no_say():
    before = blob()
    before["image"][1] *= 7
    image = applied(Preprocess(size=(23, 18, 12), normalize="zscore"), before, "volume")["image"]
    assert_allclose(image[:, 1:-1].mean(axis=(1, 2, 3)), 0, atol=1e-6)
    assert_allclose(image[:, 1:-1].std(axis=(1, 2, 3)), 1, atol=1e-5)
    assert not image[:, [0, -1]].any()


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"normalize": "zscore"}, [0.1, 0.1, 0.1], [0, 0, 0]),
        ({"normalize": "minmax"}, [7, 7], [0, 0]),
        ({"normalize": "zscore"}, [1, np.nan, 3, np.inf], [-1, 0, 1, 0]),
        ({"normalize": "minmax"}, [np.nan], [0]),
        ({"normalize": "minmax"}, np.int16([-32768, 32767]), [0, 1]),
        ({"normalize": "window:-100,300"}, [-900, 0, 900, np.nan], [0, 0.25, 1, 0]),
        ({"normalize": "window:0,10", "dtype": "uint8"}, [-1, 2, 11], [0, 51, 255]),
        ({"dtype": np.int16}, [-1.6, 2.4], [-2, 2]),
    ],
)
def test_values_are_defined_for_any_input(options, values, expected):
    image = applied(Preprocess(**options), {"image": np.asarray(values)}, "array")["image"]
    assert image.tolist() == expected


def test_pictures_are_resized_as_pillow_does_and_their_masks_never_blended():
    rgb = np.random.default_rng(0).integers(0, 256, (30, 50, 3), dtype=np.uint8)
    mask = (rgb[None, ..., 0] > 128).astype(np.uint8) * 255
    after = applied(
        Preprocess(size=(12, 17)), {"image": rgb.transpose(2, 0, 1), "mask": mask}, "picture"
    )
    expected = Image.fromarray(rgb).resize((17, 12), Image.Resampling.BILINEAR)
    assert_array_equal(after["image"].transpose(1, 2, 0), np.asarray(expected), strict=True)
    assert after["mask"].shape == (1, 12, 17) and np.unique(after["mask"]).tolist() == [0, 255]


def test_a_files_other_arrays_move_with_the_largest_or_pass_through():
    before = {"raw": np.ones((6, 7, 8)), "label": np.ones((6, 7, 8), "u2"), "um": np.ones(3)}
    steps = Preprocess(size=5, normalize="minmax")
    after = {name: (a.shape, a.dtype) for name, a in applied(steps, before, "array").items()}
    assert after == {"raw": ((5,) * 3, "f4"), "label": ((5,) * 3, "u2"), "um": ((3,), "f8")}
    assert predicted(steps, before, "array") == after


@pytest.mark.parametrize(
    "options",
    [
        {"orient": "RLS"},
        {"spacing": (1, 1)},
        {"spacing": 0},
        {"spacing": np.nan},
        {"size": (8, -1, 8)},
        {"size": 2.5},
        {"normalize": "z"},
        {"normalize": "window:5,5"},
        {"dtype": "bfloat16"},
        {"size": "short:0"},
        {"spacing": "mean"},
        {"clip": (-1000, 400)},
        {"clip": "5"},
        {"interpolation": "cubic"},
        {"interpolation": "nearest", "spacing": 1},
        {"normalize": "ct", "dtype": "uint8"},
        {"normalize": "zscore", "dtype": "uint8"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=r"Give|Choose"):
        Preprocess(**options)


@pytest.mark.parametrize(
    ("options", "changes", "kind", "cause"),
    [
        ({"spacing": 1}, {"affine": np.diag([1, 0, 1, 1])}, "volume", "singular"),
        ({"orient": "RAS"}, {"affine": None}, "array", "needs a volume"),
        ({"size": (8, 8)}, {}, "volume", "2 numbers, but this volume has 3"),
        ({"size": 8}, {"mask": np.ones((1, 3, 3, 3))}, "volume", "one grid"),
        ({"size": 8}, {"image": np.ones((9, 9, 3))}, "array", "may include channels"),
        ({"dtype": "uint8"}, {"image": np.full((1, 2, 2, 2), 300)}, "volume", "300 does not fit"),
        ({"dtype": "float16"}, {"image": np.full((1, 2, 2, 2), 1e5)}, "volume", "does not fit"),
        ({"dtype": "int16"}, {"image": np.full((1, 2, 2, 2), np.nan)}, "volume", "nan does not"),
        ({"normalize": "zscore"}, {"image": np.ones((1, 2, 2, 2), "c8")}, "volume", "complex"),
    ],
)
def test_a_sample_that_cannot_be_preprocessed_says_why(options, changes, kind, cause):
    with pytest.raises(ValueError, match=cause):
        applied(Preprocess(**options), {**blob(), **changes}, kind)


@pytest.mark.parametrize("options", [{"transform": dict}, {"size": 4}])
def test_volumes_and_pictures_can_be_changed_together(tmp_path, options):
    summary = convert(tree(tmp_path / "in", "a b.png"), tmp_path / "out", jobs=1, **options)
    assert [sample["image"].ndim for sample in stored(summary)] == [4, 3]
