import gzip
import json
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from shardloader import SourceError, convert
from shardloader.conversion.c_order import in_c_order
from shardloader.schema import FOREGROUND, SOURCE_AFFINE, SOURCE_SHAPE
from tests.conversion.trees import (
    AFFINE,
    SHAPE,
    by_key,
    contents,
    corrupt,
    python,
    save,
    stored,
    tree,
    voxels,
    without_spawning,  # noqa: F401
)

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_samples_equal_their_files_in_a_type_that_holds_them_all(root, out, to):
    arrays = {"a/1": voxels("1").astype(np.uint8), "b/2": voxels("2", (3, 7, 2)) / np.float32(8)}
    for name, array in arrays.items():
        save(root / f"{name}.nii.gz", array)
    before = contents(root)
    summary = convert(root, out, to)
    assert list(summary.fields) == ["key", "image", "affine", "label"]
    assert str(summary.fields["image"]) == "float32 (1, <=4, <=7, <=6)"
    for label, (key, sample) in enumerate(by_key(summary).items()):
        assert_array_equal(sample["image"], arrays[key][None])
        assert_array_equal(sample["affine"], AFFINE)
        assert sample["label"] == label
    assert contents(root) == before


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_output_is_the_same_for_any_number_of_jobs(root, tmp_path, to):
    tree(root, [f"c{index}_{role}" for index in range(9) for role in ("image", "mask")])
    one, three = (convert(root, tmp_path / str(n), to, jobs=n, shard_size=1500) for n in (1, 3))
    assert one.shards > 2
    assert contents(one.path) == contents(three.path)


def test_a_small_tree_is_cut_into_enough_shards_to_share_out(root, out):
    for index in range(4):
        save(root / f"{index}.nii.gz", np.zeros((256, 256, 160), np.uint8))
    assert convert(root, out, dry_run=True).shards == 4
    assert convert(root, out, dry_run=True, shard_size="512MB").shards == 1


def test_a_dry_run_predicts_the_result_and_writes_nothing(root, out):
    tree(root, "a/1 a/2 b/3", shape=(30, 30, 30))
    (root / "b/empty.nii").touch()
    planned = convert(root, out, dry_run=True)
    assert not out.exists()
    assert [key for key, _ in planned.skipped] == ["b/empty"]
    made = convert(root, out, on_error="skip")
    assert (planned.fields, planned.splits, planned.classes) == (
        made.fields,
        made.splits,
        made.classes,
    )
    assert planned.nbytes == pytest.approx(made.nbytes, rel=0.05)


def test_the_predicted_size_counts_widened_types(root, out):
    save(root / "large.npy", np.zeros((100, 100, 100), np.uint8))
    save(root / "wide.npy", np.zeros((1, 1, 1), np.float32))
    planned = convert(root, out, dry_run=True)
    assert planned.nbytes == pytest.approx(convert(root, out).nbytes, rel=0.05)


def broken_tree(root):
    tree(root, "good cut rotten", shape=(30, 30, 30))
    (root / "empty.nii.gz").touch()
    (root / "text.nii.gz").write_bytes(gzip.compress(b"not an image"))
    (root / "cut.nii.gz").write_bytes((root / "cut.nii.gz").read_bytes()[:2000])
    corrupt(root / "rotten.nii.gz")
    return ["cut", "empty", "rotten", "text"]


def test_every_bad_file_is_listed_whether_its_header_or_its_data_is_at_fault(root, out):
    bad = broken_tree(root)
    with pytest.raises(SourceError) as error:
        convert(root, out)
    assert all(f"{name}.nii.gz" in str(error.value) for name in bad)
    assert not out.exists()


def test_a_bad_file_does_not_hide_another_in_its_case(root, out):
    tree(root, "a_image a_mask b_image", shape=(30, 30, 30))
    (root / "b_mask.nii.gz").touch()
    corrupt(root / "b_image.nii.gz")
    with pytest.raises(SourceError, match=r"(?s)b_image\.nii\.gz is corrupt.*b_mask\.nii\.gz"):
        convert(root, out)


def test_skipping_converts_the_rest_and_records_what_was_left_out(root, out, caplog):
    bad = broken_tree(root)
    assert list(by_key(convert(root, out, on_error="skip"))) == ["good"]
    skipped = json.loads((out / "manifest.json").read_text())["source"]["skipped"]
    assert sorted(entry["key"] for entry in skipped) == bad
    assert not any(str(root) in entry["reason"] for entry in skipped)
    assert all(f"{name}.nii.gz" in caplog.text for name in bad)
    with pytest.raises(SourceError, match="rotten"):
        convert(root, out)


def test_a_broken_mask_takes_its_image_with_it(root, out):
    (tree(root, "a_image a_mask b_image") / "b_mask.nii.gz").touch()
    assert list(by_key(convert(root, out, on_error="skip"))) == ["a"]


def test_nothing_to_convert_is_an_error_even_when_skipping(root, out):
    root.mkdir()
    with pytest.raises(SourceError, match="no image or array files"):
        convert(root, out)
    (root / "a.nii").touch()
    with pytest.raises(SourceError, match=r"a\.nii"):
        convert(root, out, on_error="skip")
    assert not out.exists()


def test_the_sample_limit_covers_a_stack_as_a_whole(root, out):
    with pytest.raises(SourceError, match="--max-sample-size"):
        convert(tree(root, "a_t1 a_t2"), out, max_sample_size=300)


@pytest.mark.parametrize(
    ("value", "dtype"), [(255, "uint8"), (256, "int16"), (-1, "int16"), (70000, "int32")]
)
def test_masks_get_the_first_type_that_holds_them_all(root, out, value, dtype):
    save(tree(root, "a_image a_mask b_image") / "b_mask.nii", np.full(SHAPE, value, np.float32))
    summary = convert(root, out, shard_size=1)
    assert summary.fields["mask"].dtype == dtype
    assert_array_equal(by_key(out)["a"]["mask"][0], voxels("a_mask"))
    assert (by_key(out)["b"]["mask"] == value).all()


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf, 3e9])
def test_a_mask_of_anything_but_class_numbers_is_refused(root, out, value):
    save(tree(root, "a_image") / "a_mask.nii", np.full(SHAPE, value, np.float32))
    with pytest.raises(SourceError, match=r"a_mask\.nii cannot be a mask"):
        convert(root, out)


@pytest.mark.parametrize("role", ["mask", "t2"])
@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ((4, 5, 7), np.eye(4)),
        (SHAPE, np.diag([1, 1, 1.1, 1])),
        (SHAPE, np.diag([-1, 1, 1, 1])),
        (SHAPE, np.eye(4) + 0.5 * np.eye(4, k=3)),
    ],
)
def test_files_of_a_case_must_agree_in_world_space(root, out, role, shape, change):
    tree(root, f"a_t1 a_{role} b_t1")
    save(root / f"b_{role}.nii", voxels("b", shape), AFFINE @ change)
    with pytest.raises(SourceError, match=rf"b_{role}\.nii does not lie on the grid of .*b_t1"):
        convert(root, out, jobs=1)


def test_a_mask_saved_with_other_axes_is_turned_onto_its_image(root, out):
    mask = voxels("mask")
    to_image = np.array([[0, 1, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 5], [0, 0, 0, 1]])
    save(tree(root, "a_image") / "a_mask.nii", mask.transpose(2, 0, 1)[::-1], AFFINE @ to_image)
    assert_array_equal(by_key(convert(root, out))["a"]["mask"][0], mask)


def test_picture_masks_give_class_numbers_not_colours(root, out):
    classes = voxels("classes", (4, 5)) % 3
    tree(root, "images/a.png images/b.png")
    save(root / "masks/a.png", np.stack([classes] * 3, axis=-1))
    palette = Image.fromarray(classes.astype(np.uint8))
    palette.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    palette.save(root / "masks/b.png")
    assert_array_equal([sample["mask"][0] for sample in stored(convert(root, out))], [classes] * 2)


@pytest.mark.parametrize("channels", [2, 4])
def test_a_mask_drawn_in_alpha_alone_is_not_stored_empty(root, out, channels):
    drawn = voxels("drawn", (4, 5)) % 2 * 255
    save(tree(root, "images/a.png") / "masks/a.png", np.stack([drawn] * channels, axis=-1))
    assert_array_equal(stored(convert(root, out))[0]["mask"][0], drawn)
    save(root / "masks/a.png", np.stack([0 * drawn] * (channels - 1) + [drawn], axis=-1))
    with pytest.raises(SourceError, match=r"a\.png cannot be a mask.*alpha"):
        convert(root, out, overwrite=True)


def test_a_jpeg_mask_warns(root, out, caplog):
    Image.new("L", (5, 4)).save(tree(root, "a.png") / "a_mask.jpg")
    convert(root, out)
    assert "a_mask.jpg is a JPEG mask" in caplog.text


def test_pictures_become_rgb_only_when_they_are_mixed(root, out):
    assert convert(tree(root, "grey.png"), out).fields["image"].shape == (1, 4, 5)
    save(root / "alpha.png", voxels("alpha", (4, 5, 4)))
    assert convert(root, out, overwrite=True).fields["image"].shape == (3, 4, 5)
    assert_array_equal(by_key(out)["grey"]["image"], [voxels("grey.png", (4, 5))] * 3)


def test_a_file_with_several_arrays_gives_a_field_for_each(root, out):
    root.mkdir()
    for name in "ab":
        np.savez(root / name, raw=voxels(name), label=np.int64(7))
    assert list(convert(root, out).fields) == ["key", "label", "raw"]
    np.savez(root / "odd", x=[1], y=[2])
    with pytest.raises(SourceError, match=r"odd\.npz gives the fields \['x', 'y'\]"):
        convert(root, out, overwrite=True)


def test_the_foreground_index_is_an_even_sample_of_each_class(root, out):
    mask = np.zeros((40, 41, 42), np.uint8)
    mask[5:35, 5:35, 5:35], mask[0, 1, 2:5] = 1, 4
    save(root / "a_mask.nii", mask)
    save(root / "b_mask.nii", mask * 0)
    summary = convert(tree(root, "a_image b_image", mask.shape), out)
    index, empty = (sample[FOREGROUND] for sample in stored(out))
    assert FOREGROUND not in summary.fields
    assert empty.shape == (0, 2)
    assert index.tolist() == sorted(index.tolist())
    assert_array_equal(mask.ravel()[index[:, 1]], index[:, 0])
    assert np.bincount(index[:, 0]).tolist() == [0, 2048, 0, 0, 3]
    for axis in np.unravel_index(index[:2048, 1], mask.shape):
        assert set(axis) == set(range(5, 35))


def test_masks_of_plain_arrays_are_indexed(root, out):
    (sample,) = stored(convert(tree(root, "a_image.npy a_mask.npy"), out))
    assert sample["mask"].shape == SHAPE
    assert_array_equal(sample["mask"].ravel()[sample[FOREGROUND][:, 1]], sample[FOREGROUND][:, 0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_preprocessing_is_applied_recorded_and_leaves_the_way_back(root, out):
    pytest.importorskip("scipy")
    tree(root, "a_image a_mask")
    options = {"orient": "lps", "spacing": 2, "size": 8, "normalize": "zscore", "dtype": np.float16}
    planned, summary = (convert(root, out, dry_run=dry, **options) for dry in (True, False))
    assert planned.fields == summary.fields
    assert str(summary.fields["image"]) == "float16 (1, 8, 8, 8)"
    assert summary.settings.items() >= {"orient": "LPS", "spacing": [2.0], "size": [8]}.items()
    (sample,) = stored(out)
    assert_allclose(sample["affine"][:3, :3], np.diag([-2, -2, 2]))
    assert_array_equal(sample[SOURCE_AFFINE], AFFINE)
    assert_array_equal(sample[SOURCE_SHAPE], SHAPE)
    assert_array_equal(sample["mask"].ravel()[sample[FOREGROUND][:, 1]], sample[FOREGROUND][:, 0])


def test_cropped_fields_are_no_larger_than_their_samples(root, out):
    for size in (2, 3):
        save(root / f"{size}.nii", np.pad(np.ones((size,) * 3, np.int16), 4))
    summary = convert(root, out, crop_foreground=True, shard_size=1)
    assert str(summary.fields["image"]) == "int16 (1, <=3, <=3, <=3)"


def test_preprocessing_that_cannot_work_names_the_file_before_decoding(root, out):
    summary = convert(tree(root, "photo.png"), out, orient="RAS", dry_run=True)
    assert "photo.png: --orient needs a volume" in summary.skipped[0][1]


@needs_fork
def test_a_failing_transform_is_reported_with_its_file_and_line(root, out):
    with pytest.raises(SourceError, match=r"a\.nii\.gz: The transform raised KeyError.*test_trees"):
        convert(tree(root, "a"), out, transform=lambda sample: sample["typo"])


@needs_fork
def test_a_plain_script_with_a_lambda_works_and_never_imports_torch(root, out, tmp_path):
    script = f"""
        import sys, shardloader
        shardloader.convert(
            {str(tree(root, "a b"))!r}, {str(out)!r}, jobs=2, shard_size=1,
            transform=lambda sample: {{"key": sample["key"], "torch": "torch" in sys.modules}},
        )
        assert "torch" not in sys.modules
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert python(tmp_path / "script.py").stderr == ""
    assert stored(out) == [{"key": "a", "torch": False}, {"key": "b", "torch": False}]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_still_gives_a_key(root, out):
    save(root / "caf\udce9.npy", voxels("x"))
    assert list(by_key(convert(root, out))) == [r"caf\udce9"]


@pytest.mark.parametrize(
    "axes", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 3, 2, 1), (0, 2, 3, 1), (0, 1, 3, 2)]
)
def test_reordering_memory_changes_no_value(axes):
    array = voxels("large", (2, 64, 50, 47)).transpose(axes)[:, ::-1]
    assert in_c_order(array).flags.c_contiguous
    assert_array_equal(in_c_order(array), array)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "parquet"}, "to must be one of arrow, hdf5, not 'parquet'"),
        ({"jobs": 0}, "jobs must be at least 1"),
        ({"on_error": "ignore"}, "on_error must be one of fail, skip"),
        ({"layout": "mine"}, "layout must be one of auto"),
        ({"shard_size": "big"}, "'big' is not a positive size"),
        ({"dtype": "float8"}, "dtype is 'float8'"),
        ({"fields": {"image": "t1.nii"}}, "needs {id}"),
        ({"fields": {"image": "{case}.nii"}}, "has {case}"),
        ({"fields": {"key": "{id}.nii"}}, "'key' cannot name a field"),
        ({"label_column": "age"}, "has no table"),
        ({"folds": 1}, "folds must be a whole number of at least 2"),
        ({"stratify": "site"}, "--stratify balances --split or --folds"),
        ({"prune": True}, "Pass --update too"),
        ({"update": True, "overwrite": True}, "Give one"),
    ],
)
def test_bad_arguments_are_value_errors(root, out, options, message):
    with pytest.raises(ValueError, match=message):
        convert(tree(root, "a"), out, **options)
    assert not out.exists()
