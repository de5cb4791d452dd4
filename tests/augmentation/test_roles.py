"""What becomes of each role, of named directions and of odd axes, on both paths."""

import json
import warnings
from functools import partial

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage

import shardloader
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader, Slices
from tests.augmentation.scans import oblique, scan, stacked
from tests.builders import assert_same, write_shards

BENT = Augment(rotate=30, scale=0.2, elastic=(2, 3), flip=True)
MOVES = [Augment(flip=True), BENT, Augment(resized_crop=18, rotate=20, elastic=2, p=0.7)]
ROLES = {"places": "target", "points": "points", "boxes": "boxes"}
RAS = np.diag([1.0, 1.5, 2, 1])
# The axes run down, back and left.
IPL = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1.0]])


def unchanged(sample):
    return sample


def epoch(dataset, batch_size=2, **options):
    return list(ShardLoader(dataset, batch_size, seed=1, num_workers=0, **options))


@pytest.fixture(params=["augment", "device_transform"])
def batches(request):
    """Of a folder, or of the parts that `cut` makes of it, augmented on one path."""

    def batches(path, augment, cut=None, batch_size=2, **options):
        early = {"augment": augment} if request.param == "augment" else {}
        late = {} if early else {"device_transform": augment}
        if cut is None:
            return epoch(ShardDataset(path, **options, **early), batch_size, **late)
        return epoch(cut(ShardDataset(path, **options), **early), batch_size, **late)

    return batches


def with_places(shape, count=40, seed=0):
    """`places` holds each voxel's own coordinates, and the box lies around the mask."""
    rng, rank = np.random.default_rng(seed), len(shape)
    sample = scan(shape, channels=1, seed=seed)
    low = np.array(shape) // 3
    sample["mask"][:] = 0
    sample["mask"][(0, *(slice(first, first + 8) for first in low))] = 1
    return sample | {
        "places": np.indices(shape, np.float32),
        "points": np.float32(rng.uniform(2, np.array(shape) - 3, (count, rank))),
        "boxes": np.float32([[*low, *low + 8]]),
    }


def checked_points(result, stored):
    """How many points are in view, after checking that the image shows each where it says."""
    places, points = np.asarray(result["places"]), np.asarray(result["points"])[: len(stored)]
    axes = np.array(places.shape[1:]) - 1
    read_at = partial(ndimage.map_coordinates, coordinates=np.nan_to_num(points).T, order=1)
    found = list(map(read_at, places))
    # A neighbour at or past the source's edge would spoil the interpolation.
    is_edge = [(one < one[one > 0].min() + 0.01) | (one > one.max() - 0.01) for one in places]
    is_clear = read_at(np.any(is_edge, 0) * 1.0) == 0
    in_view = ((points >= 0) & (points <= axes)).all(1) & is_clear
    np.testing.assert_allclose(np.transpose(found)[in_view], stored[in_view], atol=0.08)
    return in_view.sum()


@pytest.mark.parametrize("shape", [(26, 24, 22), (40, 30)], ids=["3D", "2D"])
@pytest.mark.parametrize("augment", MOVES, ids=repr)
def test_the_image_shows_each_point_where_it_has_moved_to(apply, augment, shape):
    sample = with_places(shape)
    results = [apply(augment, sample, draw, roles=ROLES) for draw in range(5)]
    assert sum(checked_points(result, sample["points"]) for result in results) > 40


@pytest.mark.parametrize("shape", [(26, 24, 22), (40, 30)], ids=["3D", "2D"])
@pytest.mark.parametrize("augment", MOVES, ids=repr)
def test_a_box_still_holds_its_object_and_stays_inside(apply, augment, shape):
    for draw in range(5):
        result = apply(augment, with_places(shape), draw, roles=ROLES)
        low, high = result["boxes"].reshape(2, -1)
        centres = np.argwhere(result["mask"][0]) + 0.5
        assert (low >= 0).all() and (high <= result["mask"].shape[1:]).all()
        assert (centres > low - 0.05).all() and (centres < high + 0.05).all()
        if augment is not MOVES[2]:  # A crop may leave only a corner.
            np.testing.assert_allclose([centres.min(0), centres.max(0)], [low, high], atol=2)


def test_no_row_is_dropped_and_rows_that_say_nothing_stay_so(apply):
    sample = with_places((20, 30))
    sample["points"] = np.float32([[np.nan] * 2, [-90, 200], [5, 5]])
    sample["boxes"] = np.float32([[np.nan] * 4, [4, 4, 4, 9], [90, 90, 99, 99], [2, 4, 9, 20]])
    sample["corners"] = sample["boxes"][:, [1, 0, 3, 2]]
    result = apply(BENT, sample, 3, roles=ROLES | {"corners": "xyxy"})
    points, boxes = result["points"], result["boxes"]
    assert np.isnan(points[0]).all() and np.isfinite(points[1:]).all() and abs(points[1]).max() > 99
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    assert np.isnan(boxes[0]).all() and areas[1] == areas[2] == 0 < areas[3]
    np.testing.assert_allclose(result["corners"], boxes[:, [1, 0, 3, 2]])
    none = {name: sample[name][:0] for name in ("points", "boxes")}
    assert apply(BENT, {**with_places((20, 30)), **none}, 3, roles=ROLES)["boxes"].shape == (0, 4)


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    samples = [with_places((26, 24 + n, 22 - n), 300 + n, n) for n in range(4)]
    folder = tmp_path_factory.mktemp("placed") / "shards"
    return write_shards(folder, samples, roles=ROLES), samples


@pytest.mark.parametrize("transform", [None, unchanged])
@pytest.mark.parametrize("cut", [None, partial(RandomPatches, size=18, foreground=1)])
def test_points_follow_in_padded_batches_and_foreground_patches(batches, placed, cut, transform):
    path, samples = placed
    (batch,) = batches(path, BENT, cut, 4, transform=transform)
    assert batch["points"][0, 300:].isnan().all()
    for row, sample in enumerate(samples):
        assert checked_points({name: batch[name][row] for name in ROLES}, sample["points"]) > 30


def test_rows_of_padding_are_not_moved(batches, placed):
    (batch,) = batches(placed[0], BENT, batch_size=4, pad={"points": -1})
    assert (batch["points"][0, 300:] == -1).all()


def test_points_follow_in_slices(batches, placed):
    path, samples = placed
    batch, stored, seen = batches(path, BENT, partial(Slices, axis=0), 26)[0], samples[0], 0
    for number in range(26):
        result = {"places": batch["places"][number, 1:], "points": batch["points"][number]}
        seen += checked_points(result, stored["points"][:, 1:])
    assert seen > 150 and (batch["points"][..., 0].isfinite().sum(0) == 1).all()


@pytest.mark.parametrize(("shape", "dtype"), [((9, 8, 7), "float32"), ((20, 30), "uint8")])
@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_role_decides_and_the_name_does_not(batches, tmp_path, shape, dtype, as_tuple):
    image = scan(shape, dtype=dtype)["image"]
    roles = {"image": "image", "seg": "target", "ct": "mask", "mask": "other"}
    path = write_shards(tmp_path / "s", [dict.fromkeys(roles, image)] * 2, roles=roles)
    (turned,), (noisy,) = (
        batches(path, Augment(rotate=30, noise=noise), fields=list(roles), as_tuple=as_tuple)
        for noise in (None, (0.2, 0.2))
    )
    turned, noisy = (one if as_tuple else list(one.values()) for one in (turned, noisy))
    assert not torch.equal(noisy[0], turned[0])
    assert_same(noisy[1], turned[0])
    assert np.isin(noisy[2], [0, *image.flat]).all() and not torch.equal(noisy[2], noisy[3])
    assert (noisy[3].numpy() == image).all()


def test_a_device_transform_knows_roles_after_the_users_code_has_changed_the_batch(placed):
    def changed(sample):
        crop = {name: sample[name][:, :20, :20, :18] for name in ("image", "places", "mask")}
        return {**crop, "seg": crop.pop("mask").float(), "points": sample["points"], "n": 1}

    path, samples = placed
    augment = Augment(rotate=20, noise=(9, 9))
    for transform in (augment, partial(augment, pad=0)):
        batch = epoch(ShardDataset(path, transform=changed), device_transform=transform)[0]
        assert batch["seg"].unique().tolist() == [0, 1]
        assert checked_points(
            {k: v[0] for k, v in batch.items() if k in ROLES}, samples[0]["points"]
        )


def test_a_tuples_items_get_their_roles_by_place():
    images, points = torch.rand(8, 1, 6, 6), torch.zeros(8, 1, 2, dtype=torch.int64)
    torch.manual_seed(0)
    augment = Augment(flip=1, noise=(1, 1))
    _, target, moved = augment((images, images, points), roles={1: "target", 2: "points"})
    is_mirrored = moved[:, 0, 1] == 5
    assert 0 < is_mirrored.sum() < 8 and moved.dtype == torch.float32
    assert_same(target, torch.where(is_mirrored[:, None, None, None], images.flip(3), images))


def test_four_boxes_in_a_tuple_are_no_affine():
    boxes = torch.tensor([0.0, 0, 6, 6]).repeat(8, 4, 1)
    assert_same(Augment(flip=True)((torch.ones(8, 1, 6, 6), boxes), roles={1: "xyxy"})[1], boxes)


@pytest.mark.parametrize(
    ("extra", "roles", "advice"),
    [
        ({}, {"dose": "target"}, "no such field"),
        ({"spots": [[], []]}, {"spots": "points"}, "Stack it"),
        ({}, {"image": "picture"}, "Choose from"),
        ({"spots": torch.ones(2, 5, 2)}, {"spots": "points"}, r"shape \(N, 3\)"),
        ({"mask": torch.ones(2, 1, 7, 6, 5)}, None, 'roles={"mask": "other"}'),
    ],
)
def test_roles_that_cannot_be_are_refused(extra, roles, advice):
    with pytest.raises(ValueError, match=advice):
        Augment(flip=0)(stacked([scan()] * 2) | extra, roles=roles)


@pytest.mark.filterwarnings("ignore:Field 'spot'")
def test_the_affine_and_points_of_another_grid_are_neither_used_nor_moved(batches, tmp_path):
    low = np.float32(scan((8, 7, 6))["image"])
    sample = {**scan(), "low": low, "spot": np.float32([[1, 2, 3]])}
    both = write_shards(tmp_path / "both", [sample] * 2, roles={"spot": "points"})
    alone = write_shards(tmp_path / "alone", [{"low": low}] * 2)
    (batch,), (expected,) = (
        batches(both, BENT, fields=["low", "affine"]),
        batches(alone, BENT),
    )
    assert_same(batch["low"], expected["low"])
    assert (batch["affine"].numpy() == sample["affine"]).all()
    (batch,) = epoch(ShardDataset(both, fields=["low", "spot"]), device_transform=BENT)
    assert (batch["spot"].numpy() == sample["spot"]).all()


@pytest.mark.parametrize(
    ("affine", "names", "axes"),
    [(RAS, ("AP", "SI"), (1, 2)), (IPL, ("is", "PA"), (0, 1)), (oblique((3, 1, 2)), "RL", 0)],
)
def test_a_named_direction_is_the_axis_that_runs_along_it(apply, affine, names, axes):
    sample = {**scan(), "affine": affine}
    for draw in range(8):
        assert_same(*(apply(Augment(flip=flip), sample, draw) for flip in (names, axes)))


def test_each_sample_of_a_batch_has_its_own_directions(batches, tmp_path):
    path = write_shards(tmp_path / "s", [{**scan(), "affine": one} for one in (RAS, IPL) * 8])
    (batch,) = batches(path, Augment(flip="LR"), batch_size=16)
    ratios = batch["affine"].sum(2) - batch["affine"][..., 3]
    ratios /= torch.tensor(np.array([RAS, IPL] * 8))[..., :3].sum(2)
    assert ratios[:, 0].unique().tolist() == [-1, 1] and (ratios[:, 1:3] == 1).all()


def test_a_slice_is_mirrored_only_along_directions_in_its_plane(batches, tmp_path):
    path = write_shards(tmp_path / "s", [{**scan(), "affine": RAS}])
    for names, axes in ("SI", None), (("AP", "SI"), 1):
        assert_same(*(batches(path, Augment(flip=flip), Slices) for flip in (names, axes)))


def test_a_named_direction_needs_an_affine(batches, tmp_path):
    path = write_shards(tmp_path / "s", [{"image": scan()["image"]}])
    with pytest.raises(ValueError, match=r"no affine.*flip=\(1,\)"):
        batches(path, Augment(flip="AP"))


@pytest.mark.parametrize("axis", range(3))
def test_a_radiograph_stays_in_its_plane(apply, axis):
    picture = {"image": scan((30, 20))["image"]}
    volume = {"image": np.expand_dims(picture["image"], 1 + axis)}
    for size in (12, (12, 9)):
        flat, plane = (
            apply(Augment(resized_crop=size), one, 1)["image"] for one in (volume, picture)
        )
        np.testing.assert_allclose(flat, np.expand_dims(plane, 1 + axis), atol=1e-3)
    assert apply(Augment(resized_crop=(4, 5, 6)), volume, 1)["image"].shape == (2, 4, 5, 6)
    assert (apply(BENT, volume, 1)["image"] > 0).mean() > 0.6


def test_a_patch_is_flat_only_if_its_volume_is(batches, tmp_path):
    def tilts(name, depths):
        path = write_shards(tmp_path / name, [scan((14, 12, n), (1, 1, 1)) for n in depths])
        (batch,) = batches(path, Augment(rotate=30), partial(RandomPatches, size=(8, 8, 1)))
        return abs((np.linalg.inv(oblique(1)) @ batch["affine"].numpy())[:, 2, :2]).max()

    assert tilts("flat", [1, 1]) < 1e-5 and tilts("thick", [9, 10]) > 0.05


def test_a_picture_with_its_channels_last_gets_only_pointwise_steps(batches, tmp_path):
    sample = {"image": np.full((12, 10, 3), 9, np.float32), "mask": np.ones((12, 10), np.uint8)}
    path = write_shards(tmp_path / "s", [sample] * 2)
    (batch,) = batches(path, Augment(brightness=0.3, contrast=0.3, gamma=0.3))
    assert (
        batch["image"].shape == (2, 12, 10, 3)
        and len(batch["image"].round(decimals=2).unique()) == 2
    )
    assert_same(batch["mask"], torch.ones(2, 12, 10, dtype=torch.uint8))
    for augment in (Augment(flip=1), Augment(blur=1)):
        with pytest.raises(ValueError, match="channels last"):
            batches(path, augment)

    def moved(sample):
        return {**sample, "image": sample["image"].permute(2, 0, 1)}

    (batch,) = batches(path, BENT, partial(RandomPatches, size=8), transform=moved)
    assert batch["image"].shape == (2, 3, 8, 8)


@pytest.mark.parametrize(
    "cut", [ShardDataset, lambda p, **o: RandomPatches(ShardDataset(p), 150, **o)]
)
def test_a_waveform_is_changed_along_time_and_its_channels_are_never_mixed(tmp_path, cut):
    time = np.arange(1, 201, dtype=np.float32)
    sample = {"ecg": np.outer([1, 2, 3], time), "mask": time, "peaks": np.float32([[100]])}
    path = write_shards(tmp_path / "s", [sample] * 4, roles={"peaks": "points"})
    (batch,) = epoch(cut(path, augment=Augment(scale=(1.1, 1.3), flip=1)), 4)
    ecg, peaks = batch["ecg"], batch["peaks"].round().long()
    assert torch.allclose(ecg, ecg[:, :1] * torch.tensor([[1], [2], [3]]))
    assert abs(ecg[:, 0] - batch["mask"]).max() < 0.51 and abs(ecg[:, 0].diff()).max() < 0.95
    assert abs(ecg[:, :1].gather(2, peaks) - 101).max() < 0.5
    for step in ({"rotate": 5}, {"elastic": 2}, {"resized_crop": 50}):
        with pytest.raises(ValueError, match=r"waveform.*Leave"):
            cut(path, augment=Augment(**step))


def test_a_volume_without_a_channel_axis_turns_in_3d_if_it_has_an_affine(batches, tmp_path):
    sample = scan((20, 18, 16), channels=1)
    bare, full = (
        write_shards(tmp_path / name, [{"image": image, "affine": sample["affine"]}] * 2)
        for name, image in [("bare", sample["image"][0]), ("full", sample["image"])]
    )
    assert_same(batches(bare, BENT)[0]["image"], batches(full, BENT)[0]["image"][:, 0])


def said_by(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(one.message) for one in caught]


@pytest.mark.parametrize("cut", [None, partial(RandomPatches, size=8), Slices])
@pytest.mark.parametrize(
    ("name", "value", "augment", "harmless", "advice"),
    [
        ("boxes", np.ones((2, 6)), Augment(flip=0), None, "boxes=boxes"),
        ("flow", scan(channels=3)["image"], Augment(rotate=9), Augment(scale=0.1), "vectors"),
        ("dose", scan()["image"], Augment(noise=1), Augment(rotate=9), "dose=target"),
        ("gtv", scan()["mask"], Augment(scale=0.1), Augment(flip=0), "gtv=mask"),
    ],
    ids=["boxes", "flow", "dose", "gtv"],
)
def test_a_doubtful_guess_gets_one_warning(
    batches, tmp_path, cut, name, value, augment, harmless, advice
):
    value = value[:2] if name == "flow" and cut is Slices else value
    path = write_shards(tmp_path / "s", [{**scan(), name: value * n} for n in range(4)])
    (said,) = said_by(lambda: batches(path, augment, cut))
    assert advice in said
    assert not said_by(lambda: batches(path, augment, cut, roles={name: "other"}))
    assert harmless is None or not said_by(lambda: batches(path, harmless, cut))


def test_a_warning_is_not_repeated_in_later_epochs(tmp_path):
    path = write_shards(tmp_path / "s", [{**scan(), "boxes": np.ones((2, 6))}] * 2)
    loader = ShardLoader(path, num_workers=0, device_transform=Augment(flip=0))
    assert len(said_by(lambda: [list(loader), list(loader)])) == 1


def test_a_damaged_first_sample_does_not_keep_the_dataset_from_opening(tmp_path):
    samples = [{"gtv": scan((40, 40, 40), seed=n)["mask"]} for n in range(2)]
    path = write_shards(tmp_path / "s", samples, per_shard=1, codec="zstd")
    stored = bytearray((first := min(path.glob("0*"))).read_bytes())
    middle = len(stored) // 2
    stored[middle - 2000 : middle + 2000] = bytes(range(250)) * 16
    first.write_bytes(stored)
    with pytest.warns(UserWarning, match="gtv=mask"):
        dataset = ShardDataset(path, augment=Augment(noise=1))
    with pytest.raises(shardloader.FormatError):
        dataset[0]


def test_mirroring_classes_that_tell_left_from_right_gets_a_warning(batches, tmp_path):
    sample = scan((12, 12, 12), channels=1)
    for name, file in ("image", "imagesTr/a_0000.nii"), ("mask", "labelsTr/a.nii"):
        (path := tmp_path / "task" / file).parent.mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(sample[name][0], IPL), path)
    labels = {"background": 0, "kidney_right": 3, "kidney_left": 7}
    described = {"channel_names": {"0": "CT"}, "labels": labels}
    (tmp_path / "task/dataset.json").write_text(json.dumps(described))
    path = shardloader.convert(tmp_path / "task", tmp_path / "s", jobs=1).path
    axial, sagittal = partial(Slices, axis=0), partial(Slices, axis=2)
    for flip, cut in ((1, 2), None), (True, None), (1, axial):
        (said,) = said_by(partial(batches, path, Augment(flip=flip), cut))
        assert "kidney_right" in said and 'flip=("AP", "SI")' in said
    for flip, cut in ((0, 1), None), (("AP", "SI"), None), ("LR", None), (True, sagittal):
        assert not said_by(partial(batches, path, Augment(flip=flip), cut))
