"""ShardLoader(dataset, ...) gives what DataLoader(dataset, ...) gives."""

import inspect
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from shardloader import ShardLoader
from tests.builders import assert_same

Pair = namedtuple("Pair", "left right")
SPAWNS = sys.platform != "linux"  # Each worker then costs seconds.
TORCH_TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


class Tagged(torch.Tensor):
    pass


@dataclass
class Box:
    content: object


shapes = st.sampled_from([(), (0,), (3,), (2, 3), (150, 130)])
leaves = st.one_of(
    st.tuples(st.sampled_from(["tensor", "transposed"]), st.sampled_from(TORCH_TYPES), shapes),
    st.tuples(st.just("array"), st.sampled_from(["?", "u1", "u2", "i8", "f2", "f8", "c8"]), shapes),
    st.tuples(st.sampled_from(["int", "float", "str", "bytes", "bool", "scalar", "subclass"])),
)
structures = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["dict", "ordered", "list", "tuple", "named"]),
        st.lists(inner, min_size=2, max_size=3),
    ),
    max_leaves=6,
)


def build(structure, index):
    kind, *details = structure
    if kind in ("tensor", "transposed", "array"):
        dtype, shape = details
        values = np.asarray(np.random.default_rng(index).integers(0, 3, shape))
        if kind == "array":
            return values.astype(dtype)
        tensor = torch.from_numpy(values).to(dtype)
        return tensor.t() if kind == "transposed" else tensor
    if not details:
        tagged = torch.full((2,), index).as_subclass(Tagged)
        plain = {"int": index, "float": index / 3, "str": f"é{index}", "bytes": bytes([index])}
        return {**plain, "bool": index > 2, "scalar": np.float32(index), "subclass": tagged}[kind]
    parts = [build(part, index) for part in details[0]]
    named = dict(zip("zya", parts, strict=False))
    containers = {"dict": named, "ordered": OrderedDict(named), "list": parts}
    return {**containers, "tuple": tuple(parts), "named": Pair(*parts[:2])}[kind]


@dataclass
class Mapped:
    structure: tuple
    length: int

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return build(self.structure, index)


class Batched(Mapped):
    def __getitems__(self, indices):
        return [build(self.structure, index + 1) for index in indices]


@dataclass
class Streamed(IterableDataset):
    structure: tuple
    length: int

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return (build(self.structure, 20 * worker + i) for i in range(self.length // (worker + 1)))


def boxed(samples):
    return Box(samples)


def collate_and_count(samples):
    return default_collate(samples), len(samples)


@settings(max_examples=6 if SPAWNS else 100)
@given(
    structures,
    st.sampled_from([Mapped, Batched, Streamed]),
    st.integers(0, 11),
    st.sampled_from([None, 1, 3, 4]),
    st.sampled_from([0, 1, 3]),
    st.data(),
)
def test_any_dataset_gives_the_stock_batches(structure, kind, length, batch_size, workers, data):
    options = {"batch_size": batch_size, "num_workers": workers}
    collates = [None, boxed, collate_and_count, default_collate] if batch_size else [None, boxed]
    options["collate_fn"] = data.draw(st.sampled_from(collates))
    options["drop_last"] = bool(batch_size) and data.draw(st.booleans())
    if workers:
        options["persistent_workers"] = data.draw(st.booleans())
        options["prefetch_factor"] = data.draw(st.sampled_from([None, 1, 3]))
    order = data.draw(st.sampled_from(["own", "sampler", "batch_sampler"]))
    if kind is not Streamed and order == "sampler":
        options["sampler"] = data.draw(st.permutations(range(length)))
    elif kind is not Streamed and order == "batch_sampler":
        options.update(batch_size=1, drop_last=False, batch_sampler=[[3], [1, 1, 0], [2, 5]])
    dataset = kind(structure, length)
    stock = DataLoader(dataset, **options)
    expected = list(stock)
    with ShardLoader(dataset, **options) as ours:
        for _ in range(2):
            assert_same(list(ours), expected)
        if kind is not Streamed:
            assert len(ours) == len(stock)


def test_every_stock_argument_stands_in_its_place():
    ours, stock = (inspect.signature(kind).parameters for kind in (ShardLoader, DataLoader))
    assert list(ours)[1 : len(stock)] == list(stock)[1:]
    assert len(ShardLoader(dataset=range(5), batch_size=2)) == 3


def unusual(samples):
    image = torch.arange(2 * 3 * 80 * 90.0).reshape(2, 3, 80, 90)
    return {
        "channels_last": image.contiguous(memory_format=torch.channels_last),
        "strided": image[:, 1, ::2],
        "expanded": torch.arange(3).expand(4, 3),
        "conjugate": torch.tensor([1j]).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "fortran": np.asfortranarray(image.numpy()),
        "records": np.zeros(900, [("a", ">i2"), ("b", "f8")]),
        "dates": np.arange(900).astype("datetime64[D]"),
        "objects": np.array([None, "x"] * 200, object),
        "twice": [image, image],
    }


def test_unusual_results_of_a_collate_fn_survive_the_slot():
    for batch in ShardLoader(range(3), num_workers=1, collate_fn=unusual):
        assert_same(batch, unusual(None))
        assert batch["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert batch["fortran"].flags.f_contiguous and batch["fortran"].flags.writeable
        assert batch["parameter"].requires_grad
        assert batch["twice"][0] is batch["twice"][1]


@pytest.mark.parametrize("workers", [0, 1])
def test_mixed_types_promote_as_in_stack(workers):
    samples = [(torch.tensor(1), np.ones(2, "u1")), (torch.tensor(0.5), np.full(2, 0.5, "f4"))]
    assert_same(list(ShardLoader(samples, 2, num_workers=workers)), [default_collate(samples)])


class Introspective:
    tag = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        info = get_worker_info()
        facts = info.id, info.num_workers, self.tag, torch.get_num_threads(), info.dataset is self
        return facts, info.seed - info.id


def tag_dataset(worker):
    get_worker_info().dataset.tag = 100 + worker


def test_workers_look_like_stock_workers():
    options = {"batch_size": None, "num_workers": 2, "worker_init_fn": tag_dataset}
    loader = ShardLoader(Introspective(), **options)
    facts, seeds = zip(*loader, strict=True)
    assert list(facts) == [one for one, _ in DataLoader(Introspective(), **options)]
    assert len(set(seeds)) == 1
    assert next(iter(loader))[1] != seeds[0]


def test_workers_that_do_not_persist_see_changes_between_epochs():
    loader = ShardLoader(values := [1, 2], 2, num_workers=1)
    list(loader)
    values[0] = 7
    assert next(iter(loader)).tolist() == [7, 2]


def test_keys_of_any_kind_and_batches_without_arrays_work():
    table = {"a": "x", ("b", 1): "y"}
    loader = ShardLoader(table, 1, sampler=[("b", 1), "a"] * 3, num_workers=2)
    assert list(loader) == [["y"], ["x"]] * 3
    assert loader.stats().arena_bytes == 0


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        if self.count > 5:
            raise StopIteration
        return self.count

    def __len__(self):
        raise TypeError("unknown")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_its_own_iterator_is_started_once(workers):
    batches = islice(ShardLoader(OwnIterator(), 2, num_workers=workers), 9)
    assert [batch.tolist() for batch in batches] == [[1, 2], [3, 4], [5]]


def test_an_iterable_dataset_says_that_it_cannot_resume():
    loader = ShardLoader(Streamed(("int",), 4), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert loader.state_dict()["resumable"] is False
    with pytest.warns(UserWarning, match="cannot resume"):
        loader.load_state_dict(loader.state_dict())
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
