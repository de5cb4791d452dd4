"""--normalize for each channel, --pad-value, and what a change of grid warns of."""

import numpy as np
import pytest

from shardloader import ShardLoaderError, SourceError, convert
from tests.conversion.trees import by_key, save
from tests.structures.drawing import box, flags_in, typed

SHAPE = (12, 12, 8)
ORGAN = box((3, 9), (3, 9), (2, 6), shape=SHAPE)


def ct(seed):
    noise = np.random.default_rng(seed).normal(0, 4, SHAPE)
    return (np.where(ORGAN, 100 + 5 * noise, -1000 + noise)).astype(np.int16)


def pet(seed):
    return np.float32(ORGAN * np.random.default_rng(seed).uniform(1, 9, SHAPE))


@pytest.fixture
def run(tmp_path):
    for seed, name in enumerate("ab"):
        for file, voxels in ("ct", ct(seed)), ("pet", pet(seed)), ("seg", ORGAN.astype("u1")):
            save(tmp_path / f"in/{name}/{file}.nii.gz", voxels, np.eye(4))
    return lambda out="out", **options: convert(tmp_path / "in", tmp_path / out, jobs=1, **options)


def image(summary, field="image"):
    return by_key(summary)["a"][field]


@pytest.mark.parametrize("methods", [["ct", "zscore"], ["window:-200,300", "zscore:nonzero"]])
@pytest.mark.parametrize("clip", [None, (1, 99)])
def test_each_channel_gets_what_its_method_gives_alone(run, methods, clip):
    both = image(run(normalize=methods, clip=clip))
    for channel, method in enumerate(methods):
        alone = image(run(f"alone{channel}", normalize=method, clip=clip))
        assert np.array_equal(both[channel], alone[channel])
        assert not np.allclose(both[1 - channel], alone[1 - channel])


def test_the_channels_are_counted_through_all_images(run):
    fields = {"image": "{id}/ct.nii.gz", "suv": "{id}/pet.nii.gz"}
    summary = run(fields=fields, normalize=["minmax", "none"])
    assert image(summary).max() == 1 and np.array_equal(image(summary, "suv")[0], pet(0))


def test_each_colour_of_a_picture_may_have_a_method(tmp_path):
    picture = np.arange(3 * 4 * 5, dtype="u1").reshape(3, 4, 5)
    samples = [{"key": "a", "image": picture}]
    stored = image(convert(samples, tmp_path / "out", normalize=["minmax", "none", "window:0,100"]))
    assert np.allclose(stored, [picture[0] / 19, picture[1], picture[2] / 100])


@pytest.mark.parametrize(
    "options", [{"normalize": ["ct"] * 3}, {"pad_value": [1, 2, 3], "size": 9}]
)
def test_another_count_than_of_channels_is_refused_from_the_headers(run, options):
    (_, reason), _ = run(dry_run=True, **options).skipped
    assert "is given 3 times, but its images have 2 channels (2 in 'image')" in reason


def test_the_methods_carry_over_to_updates_and_to_new_scans(tmp_path, run):
    options = {"normalize": ["ct", "minmax"], "size": 14, "pad_value": [-1000, 0]}
    first = by_key(run(**options))
    assert run(**options).status == run(update=True).status == "unchanged"
    np.testing.assert_equal(by_key(run("like", preprocess_like=tmp_path / "out")), first)
    with pytest.raises(ShardLoaderError, match="normalize was"):
        run(update=True, normalize=["minmax", "ct"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize": "zscore"},
        {"normalize": "zscore:nonzero", "clip": (5, 95)},
        {"normalize": ["ct", "minmax"]},
        {"normalize": "window:-1100,400", "dtype": "uint8"},
    ],
)
def test_padding_is_stored_as_a_voxel_of_its_value_is(run, options):
    corner = [float(ct(0)[0, 0, 0]), 0]
    plain, padded = (
        image(run("plain", **options)),
        run(size=(14, 12, 8), pad_value=corner, **options),
    )
    assert np.array_equal(image(padded)[:, 1:-1], plain)  # It has no say in the statistics.
    assert (image(padded)[:, [0, -1]] == plain[:, :1, :1, :1]).all()
    assert not image(padded, "mask")[:, [0, -1]].any()


def test_a_missing_modality_stays_zeros_under_padding(tmp_path, run):
    (tmp_path / "in/a/pet.nii.gz").unlink()
    stored = image(run(missing_modality="zeros", size=14, pad_value=-1000))
    assert stored[0, 0, 0, 0] == -1000 and not stored[1].any()


def test_padding_that_stands_out_is_reported_with_flags_that_mend_it(tmp_path, run):
    arguments = "--size", "16", "--normalize", "window:-1500,500", "--normalize", "minmax"
    said = typed(tmp_path / "in", tmp_path / "plain", *arguments).stderr
    assert said.count("--size pads with 0") == 1 and image(tmp_path / "plain")[0, 0, 0, 0] == 0
    mended = typed(tmp_path / "in", tmp_path / "out", *arguments, *flags_in(said, "--pad-value"))
    assert "pads with" not in mended.stderr
    assert image(tmp_path / "out")[:, 0, 0, 0].tolist() == [0.25, 0]


def test_padding_that_is_like_the_background_is_not_reported(run, caplog):
    run(size=16, normalize=["window:-500,500", "zscore:nonzero"])
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"pad_value": -1000}, ValueError, "Give --pad-value with --size"),
        ({"pad_value": np.nan, "size": 16}, ValueError, "pad_value is nan"),
        ({"pad_value": 1e6, "size": 16, "dtype": "int16"}, SourceError, "--pad-value does not fit"),
        ({"normalize": ["minmax", "none"], "dtype": "uint8"}, ValueError, "Choose float16"),
        ({"normalize": ["ct", "suv"]}, ValueError, "normalize is 'suv'"),
    ],
)
def test_what_cannot_be_done_is_refused(run, options, error, words):
    with pytest.raises(error, match=words):
        run(**options)


@pytest.mark.parametrize(
    ("options", "lost"),
    [({"spacing": (1, 1, 4)}, "2"), ({"size": 8}, "3"), ({"spacing": 0.5, "size": 24}, None)],
)
@pytest.mark.parametrize("is_tree", [True, False])
def test_a_class_that_is_erased_is_reported_for_each_sample(
    tmp_path, caplog, options, lost, is_tree
):
    mask = ORGAN.astype("u1")
    mask[5:7, 5:7, 3], mask[11, 11, 6] = 2, 3
    source = [{"image": pet(0)[None], "mask": mask[None], "affine": np.eye(4)}]
    if is_tree:
        save(tmp_path / "in/a/pet.nii.gz", pet(0), np.eye(4))
        source = save(tmp_path / "in/a/seg.nii.gz", mask, np.eye(4)).parents[1]
    convert(source, tmp_path / "out", jobs=1, **options)
    title, flag = "a" if is_tree else "Sample 0", f"--{next(iter(options))}"
    wanted = [f"{title}: 'mask' has lost class {lost}"] if lost else []
    assert [text.partition(".")[0] for text in caplog.messages] == wanted
    assert all(flag in text for text in caplog.messages)
