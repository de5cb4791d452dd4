"""However a batch is made, it holds the same values: those that NumPy gives for the source."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardloader import GridPatches, ShardDataset, ShardLoader
from shardloader.datasets.fields import FieldReader
from tests.builders import assert_same, checked_labels, numbered_shards, write_shards

EXTENTS = [(20, 18, 16), (9, 30, 25), (16, 16, 5), (25, 7, 12), (6, 6, 6)]
STORES = list(product(["arrow", "hdf5"], [None, "zstd"]))
CASTS = {
    "image": [None, torch.float32, torch.float16, torch.bfloat16, torch.int64],
    "mask": [None, torch.int16, torch.int64, torch.float32],
}


def volume(index):
    rng = np.random.default_rng(index)
    return {
        "key": str(index),
        "image": rng.integers(0, 60_000, (2, *EXTENTS[index])).astype(np.uint16),
        "mask": rng.integers(0, 4, (1, *EXTENTS[index])).astype(np.uint8),
        "affine": np.diag([1.1, 2, 3, 1]),
    }


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, volumes = tmp_path_factory.mktemp("answers"), [volume(i) for i in range(len(EXTENTS))]
    return {
        (container, codec): write_shards(
            root / f"{container}-{codec}", volumes, container, per_shard=2, codec=codec
        )
        for container, codec in STORES
    }


def unchanged(sample):
    return sample


def expected(name, key, origin, shape, cast, pad):
    stored = torch.from_numpy(volume(int(key))[name].astype({"image": "i4", "mask": "u1"}[name]))
    part = stored[
        (..., *(slice(at, at + size) for at, size in zip(origin, shape[1:], strict=True)))
    ]
    out = torch.full(shape, pad, dtype=cast or stored.dtype)
    out[tuple(map(slice, part.shape))] = part.to(out.dtype)
    return out


@settings(max_examples=80)
@given(
    store=st.sampled_from(STORES),
    pad=st.fixed_dictionaries({"image": st.sampled_from([0, -8]), "mask": st.integers(-100, 300)}),
    casts=st.fixed_dictionaries({name: st.sampled_from(CASTS[name]) for name in CASTS}),
    transformed=st.sets(st.sampled_from(["volume", "patch"])),
    size=st.sampled_from([None, (18, 20, 14)]),
    way=st.sampled_from(["in process", "in process", "workers", "stock loader", "own collate"]),
)
def test_every_way_gives_one_answer(folders, store, pad, casts, transformed, size, way):
    def load():
        dataset = ShardDataset(
            folders[store],
            pad=pad,
            dtype={name: cast for name, cast in casts.items() if cast},
            transform=unchanged if "volume" in transformed else None,
        )
        if size:
            transform = unchanged if "patch" in transformed else None
            dataset = GridPatches(dataset, size, overlap=0, transform=transform)
        if way == "stock loader":
            return list(DataLoader(dataset, 3, collate_fn=dataset.collate))
        collate_fn = (lambda samples: dataset.collate(samples)) if way == "own collate" else None
        workers = 2 if way == "workers" else 0
        return list(ShardLoader(dataset, 3, num_workers=workers, collate_fn=collate_fn))

    if casts["mask"] is None and not 0 <= pad["mask"] <= 255:
        with pytest.raises(ValueError, match=rf"pad\['mask'\] is {pad['mask']}.*uint8 cannot hold"):
            load()
        return
    batches = load()
    assert {key for batch in batches for key in batch["key"]} == set("01234")
    for batch, name in product(batches, ["image", "mask"]):
        origins = batch["origin"].tolist() if size else [[0, 0, 0]] * len(batch["key"])
        for found, key, origin in zip(batch[name], batch["key"], origins, strict=True):
            assert_same(found, expected(name, key, origin, found.shape, casts[name], pad[name]))


@pytest.mark.parametrize("transform", [None, unchanged])
def test_half_precision_is_rounded_as_torch_rounds_it(tmp_path, transform):
    just_above_a_tie = np.array([1 + 2**-11 + 2**-30])
    folder = write_shards(tmp_path / "s", [{"x": just_above_a_tie}])
    (batch,) = ShardLoader(folder, num_workers=0, transform=transform, dtype={"x": torch.half})
    assert_same(batch["x"][0], torch.from_numpy(just_above_a_tie).half())


@pytest.mark.parametrize("width", [2, 20_000], ids=["small rows", "large rows"])
@pytest.mark.parametrize("patches", [False, True])
def test_a_batch_without_user_code_is_read_in_one_copy_or_not_at_all(
    tmp_path, monkeypatch, width, patches
):
    def dead(*_):
        raise TypeError("this way is dead")

    dataset = ShardDataset(numbered_shards(tmp_path / "s", width=width))
    loader = ShardLoader(GridPatches(dataset, width) if patches else dataset, 4, num_workers=0)
    monkeypatch.setattr(FieldReader, "samples", dead)
    assert checked_labels(loader) == [*range(40)]
    monkeypatch.undo()
    monkeypatch.setattr(FieldReader, "batch", dead)
    with pytest.raises(TypeError, match="this way is dead"):
        list(loader)


class Pair:
    def __init__(self, number):
        self.values = torch.arange(3.0) + 10 * number


@pytest.mark.parametrize(
    "view",
    [lambda t: t[:, :2], lambda t: t.T, lambda t: t[1:], lambda t: t[:, :1].expand(-1, 5)],
    ids=["columns", "transposed", "rows", "expanded"],
)
def test_any_view_from_a_registered_collate_handler_arrives_right(monkeypatch, view):
    from torch.utils.data._utils.collate import collate, default_collate_fn_map

    def handler(pairs, *, collate_fn_map):
        return view(collate([pair.values for pair in pairs], collate_fn_map=collate_fn_map))

    monkeypatch.setitem(default_collate_fn_map, Pair, handler)
    pairs = [Pair(number) for number in range(12)]
    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("a handler registered here reaches only forked workers")
    ours = ShardLoader(pairs, 2, num_workers=1, multiprocessing_context="fork")
    assert_same(list(ours), list(DataLoader(pairs, 2)))
