"""What conversion makes of each role, and what it says about its guesses."""

import json
import shlex

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from shardloader import RandomPatches, ShardDataset, SourceError, convert
from shardloader.cli.convert import main as convert_dataset
from shardloader.cli.main import main
from tests.builders import assert_same
from tests.roles.studies import SHAPE, cube, nifti, nnunet_task, ruler, said, scan

DOSE = np.linspace(0, 70, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
FIELDS = {"image": "{id}/ct.nii", "gtv": "{id}/gtv.nii", "dose": "{id}/dose.nii"}
TURNED = np.array([[0, 0, -2.0, 30], [1.5, 0, 0, 0], [0, -1, 0, 9], [0, 0, 0, 1]])


@pytest.fixture
def plans(tmp_path):
    for case in ("p1", "p2"):
        for name, voxels in (("ct", scan()), ("gtv", cube() + cube(4, 7)), ("dose", DOSE)):
            nifti(tmp_path / "plans" / case / f"{name}.nii", voxels)
    return tmp_path / "plans"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def test_a_role_makes_a_field_of_a_file_and_decides_what_happens_to_it(plans, out):
    flags = "--role gtv=mask --role dose=target --ignore-label 4 --spacing 0.7 --normalize zscore"
    with said() as texts:
        assert run(convert_dataset, plans, "--to", "arrow", "-o", out, *flags.split())[0] == 0
    sample = ShardDataset(out)[0]
    assert (sample["key"], texts) == ("p1", [])
    assert sample["image"].shape == sample["gtv"].shape == sample["dose"].shape == (1, 17, 14, 11)
    assert sample["gtv"].unique().tolist() == [0, 1, 4]
    assert abs(sample["image"].mean()) < 1e-3 and abs(sample["dose"].mean() - 35) < 1
    assert len(sample["dose"].unique()) > DOSE.size  # Interpolated, and not picked.


def test_the_summary_the_dry_run_and_inspect_show_the_same_roles(tmp_path, out):
    labels = {"background": 0, "liver": 1, "ignore": 2}
    task = nnunet_task(tmp_path / "task", {"T1": 100, "T2": 900}, labels, [cube()])
    command = (convert_dataset, task, "--to", "arrow", "-o", out)
    for _, text in (run(*command, "--dry-run"), run(*command), run(main, "inspect", out)):
        assert "image image, 3D; channels T1, T2" in text
        assert "mask mask, 3D; classes 1 liver; ignore label 2" in text
    mask = json.loads(run(main, "inspect", out, "--json")[1])["fields"]["mask"]
    assert (mask["role"], mask["classes"], mask["ignore"]) == ("mask", {"1": "liver"}, 2)


def test_each_doubt_is_said_once_and_its_advice_ends_it(plans, out):
    flags = [part for item in FIELDS.items() for part in ("--field", "=".join(item))]
    command = (convert_dataset, plans, "--to", "arrow", "--normalize", "zscore", *flags)
    with said() as texts:
        run(*command, "-o", out / "guessed", "--shard-size", "1KB")
    advice = [shlex.split(text[text.index("--role") :].partition(" (")[0]) for text in texts]
    assert advice == [["--role", "gtv=mask"], ["--role", "dose=target"]]
    with said() as texts:
        assert run(*command, "-o", out / "stated", *advice[0], *advice[1])[0] == 0
    assert not texts
    assert_array_equal(ShardDataset(out / "stated")[0]["dose"][0], DOSE)


@pytest.mark.parametrize("name", ["mask", "seg", "t2"])
@pytest.mark.parametrize("comes_first", [False, True])
def test_every_field_on_the_grid_is_turned_to_fit(tmp_path, out, name, comes_first):
    lesion = cube(start=0)
    other_way = np.array([[0, 0, -1, 11], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    nifti(tmp_path / "in/a/t1.nii", lesion * np.int16(100))
    nifti(tmp_path / "in/a/other.nii", lesion[::-1].transpose(1, 2, 0), other_way)
    fields = [("image", "{id}/t1.nii"), (name, "{id}/other.nii")]
    convert(tmp_path / "in", out, fields=dict(fields[:: -1 if comes_first else 1]), jobs=1)
    sample = ShardDataset(out)[0]
    assert_array_equal(sample[name][0], lesion)
    assert_array_equal(sample["affine"], np.eye(4))


def test_no_result_depends_on_a_name_once_the_role_is_known(tmp_path):
    for case in "ab":
        nifti(tmp_path / f"in/{case}/1.nii", scan(), TURNED)
        nifti(tmp_path / f"in/{case}/2.nii", (cube() + cube(2, 7)).astype(np.float32), TURNED)
    nifti(tmp_path / "in/unlabelled/1.nii", scan(), TURNED)

    def patches(image, mask, roles):
        fields = {image: "{id}/1.nii", mask: "{id}/2.nii"}
        steps = {"orient": "RAS", "spacing": 1.2, "crop_foreground": True, "normalize": "ct"}
        made = convert(tmp_path / "in", tmp_path / image, fields=fields, roles=roles, **steps)
        assert made.splits == {"train": 2, "unlabelled": 1}
        torch.manual_seed(0)
        data = RandomPatches(ShardDataset(made, split="train"), 4, 5, foreground=1)
        return [[patch[name] for name in (image, mask, "affine", "origin")] for patch in data]

    named = patches("image", "mask", {})
    assert_same(patches("seg_input", "x", {"seg_input": "image", "x": "mask"}), named)


@pytest.mark.parametrize("name", ["image", "mri"])
@pytest.mark.parametrize("extra", [{}, {"affine": np.eye(4)}])
def test_a_volume_from_python_is_normalised_by_channel(out, name, extra):
    volume = np.stack([scan(100), scan(2000)])
    convert([{name: volume, **extra}], out, normalize="zscore")
    assert_allclose(ShardDataset(out)[0][name].mean((1, 2, 3)), 0, atol=1e-4)


@pytest.mark.parametrize(
    "steps",
    [
        {"orient": "RAS"},
        {"spacing": (0.9, 1.3, 0.7)},
        {"size": (8, 14, 8)},
        {"orient": "LPI", "spacing": 0.8, "crop_foreground": True, "size": 30},
    ],
    ids=str,
)
def test_points_and_boxes_follow_the_preprocessing_of_a_volume(out, steps):
    points = np.array([[5, 4, 3], [6.25, 5.5, 4.75]])
    sample = {"image": scan()[None], "where": ruler(SHAPE), "mask": cube(start=4)[None]}
    sample |= {"affine": TURNED, "points": points, "boxes": [[4, 2, 2, 8, 6, 6]]}
    roles = {"where": "target", "points": "points", "boxes": "boxes"}
    found = ShardDataset(convert([sample], out, roles=roles, **steps))[0]
    read = [ndimage.map_coordinates(axis, found["points"].T, order=1) for axis in found["where"]]
    assert_allclose(np.transpose(read), points, atol=1e-4)
    inside = np.argwhere(found["mask"][0].numpy())
    assert_allclose(found["boxes"][0], [*inside.min(0), *inside.max(0) + 1], atol=0.51)


def test_boxes_follow_a_resized_picture_in_either_order(out):
    sample = {"image": np.zeros((3, 20, 40), np.uint8), "yx": [[5, 8, 15, 24]]}
    samples = [{**sample, "xy": [[8, 5, 24, 15]]}, {**sample, "xy": []}]
    data = ShardDataset(convert(samples, out, roles={"yx": "boxes", "xy": "xyxy"}, size=10))
    assert data[0]["yx"].tolist() == [[2.5, 2, 7.5, 6]]
    assert data[0]["xy"].tolist() == [[2, 2.5, 6, 7.5]] and data[1]["xy"].shape == (0, 4)


def test_points_in_a_file_follow_their_volume_and_may_be_missing(tmp_path, out):
    for case in "ab":
        nifti(tmp_path / f"in/{case}_ct.nii", scan(), np.diag([-1.0, 1, 1, 1]))
    np.save(tmp_path / "in/a_nodules.npy", np.array([[1, 2, 3]]))
    convert(tmp_path / "in", out, roles={"nodules": "points"}, orient="RAS", jobs=1)
    assert ShardDataset(out, split="train")[0]["nodules"].tolist() == [[10, 2, 3]]


def test_boxes_that_stay_behind_are_named(out):
    with said() as texts:
        convert([{"image": np.ones((3, 20, 40), np.uint8), "b": np.ones((2, 4))}], out, size=10)
    assert len(texts) == 1 and "--role b=boxes" in texts[0] and "xyxy" in texts[0]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("size", "plane"), [(8, (8, 8)), ((8, 4), (8, 4)), ("short:8", (8, 16))])
def test_a_single_slice_is_resized_within_its_plane(tmp_path, out, axis, size, plane):
    picture = ruler((16, 32))[0]
    nifti(tmp_path / "in/a.nii", np.expand_dims(picture, axis), np.diag([0.5, 0.5, 0.5, 1]))
    sample = ShardDataset(convert(tmp_path / "in", out, size=size, jobs=1))[0]
    assert_array_equal(
        sample["image"][0].squeeze(axis), Image.fromarray(picture).resize(plane[::-1], 2)
    )
    corner = sample["affine"].numpy() @ [*np.array(sample["image"].shape[1:]) - 0.5, 1]
    assert_allclose(corner[:3], 0.5 * (np.insert([16, 32], axis, 1) - 0.5))


@pytest.mark.parametrize("steps", [{"size": (8, 8, 1)}, {"size": 8, "spacing": 1}], ids=str)
def test_a_single_slice_keeps_its_voxel_size_if_that_is_asked_for(tmp_path, out, steps):
    nifti(tmp_path / "in/a.nii", ruler((16, 32, 1))[0])
    image = ShardDataset(convert(tmp_path / "in", out, jobs=1, **steps))[0]["image"]
    assert_array_equal(image[0], ruler((8, 8, 1))[0] + 4)


def test_pictures_from_python_keep_their_channels_last_unless_they_are_named(out):
    pairs = [(Image.new("RGB", (9, 6), (200, 100, 7)), 0)]
    with said() as texts:
        assert ShardDataset(convert(pairs, out / "old"))[0]["image"].shape == (6, 9, 3)
    assert len(texts) == 1 and 'roles={"image": "image"}' in texts[0]
    with pytest.raises(SourceError, match="channels last"):
        convert(pairs, out / "resized", size=4)
    with pytest.raises(ValueError, match="channels last"):
        RandomPatches(ShardDataset(out / "old"), 4)
    assert RandomPatches(ShardDataset(out / "old"), (4, 4, None))[0]["image"].shape == (4, 4, 3)
    for name, source in {"new": pairs, "copied": ShardDataset(out / "old")}.items():
        with said() as texts:
            image = ShardDataset(convert(source, out / name, roles={"image": "image"}))[0]["image"]
        assert (image.shape, image[:, 0, 0].tolist(), texts) == ((3, 6, 9), [200, 100, 7], [])
    grey = convert([(Image.new("L", (9, 6)), 0)], out / "grey", roles={"image": "image"})
    assert grey.fields["image"].shape == (1, 6, 9)


def test_a_volume_without_a_channel_axis_is_known_by_its_affine(out):
    samples = [{"image": scan(), "mask": cube(), "affine": np.diag([2.0, 2, 2, 1])}]
    patch = RandomPatches(ShardDataset(convert(samples, out, spacing=1)), 16, foreground=1)[0]
    assert patch["image"].shape == patch["mask"].shape == (16, 16, 16) and patch["mask"].any()


def test_a_copy_keeps_what_was_settled(plans, out):
    first = convert(plans, out / "a", roles={"gtv": "mask", "dose": "target"}, ignore_label=4)
    assert convert(first, out / "b", "hdf5").fields == first.fields
    assert convert(ShardDataset(first), out / "c").fields == first.fields
    more = [{**ShardDataset(first)[0], "key": "new"}]
    assert convert(more, out / "c", update=True).fields == first.fields


SAMPLE = {"key": "a", "image": np.ones((1, 8, 8, 8)), "at": np.ones((2, 2)), "age": 3}


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"roles": {"at": "point"}}, ValueError, "Did you mean points"),
        ({"roles": ["at"]}, TypeError, "by field"),
        ({"roles": {"gtv": "mask"}}, ValueError, "no such field. Name one of key, image, at, age"),
        ({"roles": {"at": "points"}}, SourceError, r"Sample 0.*\(N, 3\)"),
        ({"roles": {"at": "xyxy"}}, SourceError, "--role at=boxes"),
        ({"roles": {"age": "target"}}, SourceError, "'age' is no array"),
        ({"roles": {"image": "other", "at": "points"}}, SourceError, "no image for them"),
        ({"ignore_label": 0}, ValueError, "background"),
        ({"ignore_label": 4}, ValueError, "needs a mask"),
        ({"normalize": {"t1": "zscore"}}, TypeError, "normalize is"),
    ],
)
def test_wrong_roles_are_refused_at_the_first_sample(out, kind, options, error, message):
    never_read = [None] * 100 * (kind is iter)
    with pytest.raises(error, match=message):
        convert(kind([SAMPLE, *never_read]), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--role gtv", "not like gtv=mask"),
        ("--role gtv=mask --role gtv=image", "Keep one"),
        ("--role gtv=label", "Choose from image, mask, target"),
        ("--role gtv=mask --role ptv=mask", "no such field"),
        ("--layout files --ignore-label 4 --dry-run", "needs a mask"),
    ],
)
def test_wrong_flags_are_bad_usage(plans, out, flags, message):
    code, text = run(convert_dataset, plans, "--to", "arrow", "-o", out, *flags.split())
    assert (code, message in text, out.exists()) == (2, True, False), text
