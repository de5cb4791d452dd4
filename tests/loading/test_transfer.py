"""Everything above the vendor layer, against a device whose copies read their source late."""

import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

from shardloader import ShardLoader
from shardloader.loading.device import backend as devices
from tests.builders import Numbered, checked_labels, write_shards
from tests.loading.simulated import LateBackend


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(devices, "open_backend", lambda device: late)
    return (late := LateBackend())


def epochs_on_device(backend, source, **options):
    loader = ShardLoader(source, 2, device="cpu", **options)
    batches = [batch for _ in range(2) for batch in loader]
    backend.last_handed_over.synchronize()
    return loader, batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("memory_limit", [None, 400_000])
def test_no_slot_is_reused_while_a_copy_reads_it(backend, source, workers, memory_limit):
    loader, batches = epochs_on_device(
        backend, source, num_workers=workers, memory_limit=memory_limit
    )
    assert checked_labels(batches) == [*range(40)] * 2
    assert loader.stats().pinned
    images = [in_arena for dtype, in_arena, _ in backend.sources if dtype == torch.float32]
    assert all(images[1:])  # The first may be the one that sizes the arena.
    loader.close()
    slots = loader.stats().slots
    assert backend.log == ["register"] * slots + ["unregister with 0 copies pending"] * slots


@pytest.mark.filterwarnings("ignore:The arena cannot be pinned")
@pytest.mark.parametrize("can_register", [True, False])
def test_without_the_fence_batches_are_overwritten(backend, shards, monkeypatch, can_register):
    backend.can_register = can_register
    passed = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    monkeypatch.setattr(backend, "fence", lambda: passed)
    _, batches = epochs_on_device(backend, shards, num_workers=1)
    backend.run(backend.started)
    with pytest.raises(AssertionError):
        checked_labels(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_staging_reuses_two_buffers_off_the_training_thread(backend, source, workers):
    backend.can_register = False
    with pytest.warns(RuntimeWarning, match="this test says so") as caught:
        loader, batches = epochs_on_device(backend, source, num_workers=workers, memory_limit="2MB")
    assert checked_labels(batches) == [*range(40)] * 2
    assert [one.category for one in caught].count(RuntimeWarning) == 1
    assert backend.log == ["register", "staging buffer", "staging buffer"]
    assert threading.current_thread() not in {thread for *_, thread in backend.sources}
    assert loader.stats().arena_bytes + loader.stats().staging_bytes <= 2_000_000


def test_close_lets_go_of_the_batch_that_was_sent_ahead(backend, shards, monkeypatch):
    copies, copy = [], backend.copy

    def noted_copy(tensor):
        copies.append(weakref.ref(moved := copy(tensor)))
        return moved

    monkeypatch.setattr(backend, "copy", noted_copy)
    with ShardLoader(shards, 2, device="cpu", num_workers=0, fields=["image"]) as loader:
        next(iter(loader))
    assert len(copies) == 2 and copies[1]() is None


def test_the_next_copy_has_started_but_does_not_count_as_delivered(backend, shards):
    loader = ShardLoader(shards, 2, device="cpu", num_workers=0, fields=["image"])
    next(iter(loader))
    assert backend.started == 2
    assert loader.state_dict()["delivered"] == 2
    loader.set_epoch(0)
    batch = next(iter(loader))
    backend.last_handed_over.synchronize()
    assert batch["image"][:, 0].tolist() == [0, 1]


def test_a_batch_sent_ahead_during_evaluation_can_be_trained_on(backend, shards):
    loader = ShardLoader(shards, 8, device="cpu", num_workers=0)
    with torch.inference_mode():
        list(loader)
    assert not next(iter(loader))["image"].is_inference()


def test_immutable_containers_are_moved_and_self_moving_ones_left_whole(backend):
    frozen = [MappingProxyType({"x": torch.ones(9)})] * 6
    for batch in ShardLoader(frozen, 2, device="cpu"):
        assert type(batch) is MappingProxyType and not backend.is_registered(batch["x"])
    pack = torch.nn.utils.rnn.pack_sequence
    (packed,) = ShardLoader([torch.ones(2), torch.ones(1)], 2, collate_fn=pack, device="cpu")
    assert packed.batch_sizes.tolist() == [2, 1]


def test_device_transform_is_seeded_and_leaves_the_generators_alone(shards):
    def draws():
        return list(
            ShardLoader(shards, 8, seed=0, device_transform=lambda _: torch.rand(()).item())
        )

    before, first = torch.get_rng_state(), draws()
    assert first == draws() and len(set(first)) == 5
    assert torch.equal(before, torch.get_rng_state())


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor


@dataclass
class Record:
    image: torch.Tensor
    array: np.ndarray


def to_record(samples):
    return Record(torch.from_numpy(samples[0]["image"]), samples[1]["image"])


def to_opaque(samples):
    return [image := torch.from_numpy(samples[0]["image"]), Opaque(image)]


@pytest.mark.parametrize("collate_fn", [to_record, to_opaque])
def test_registered_memory_never_reaches_the_user(backend, collate_fn):
    _, batches = epochs_on_device(backend, Numbered(), num_workers=1, collate_fn=collate_fn)
    for number, batch in enumerate(batches):
        parts = vars(batch).values() if collate_fn is to_record else (batch[0], batch[1].tensor)
        assert not any(map(backend.is_registered, parts))
        assert next(iter(parts))[0] == 2 * number % 40


@pytest.mark.parametrize("as_tuple", [False, True])
def test_casts_follow_the_transfer_and_precede_device_transform(tmp_path, monkeypatch, as_tuple):
    backend = LateBackend()
    backend.device = torch.device("meta")
    monkeypatch.setattr(devices, "require_device", torch.device)
    monkeypatch.setattr(devices, "seeded", lambda *_: nullcontext())
    monkeypatch.setattr(devices, "open_backend", lambda device: backend)
    samples = [{"image": np.ones(4, "u1"), "mask": np.ones(n, "u1")} for n in (1, 2)]
    loader = ShardLoader(
        write_shards(tmp_path / "s", samples),
        2,
        device="meta",
        dtype={"image": torch.float32, "mask": torch.int16},
        pad={"mask": -1},
        as_tuple=as_tuple,
        device_transform=lambda batch: batch[0 if as_tuple else "image"],
    )
    image = next(iter(loader))
    assert (image.device.type, image.dtype) == ("meta", torch.float32)
    assert [dtype for dtype, *_ in backend.sources[:2]] == [torch.uint8, torch.int16]


def test_pin_memory_alone_delivers_copies_made_off_the_training_thread(source, monkeypatch):
    threads, copies = set(), []

    def pin(tensor):
        threads.add(threading.current_thread())
        copies.append(tensor.clone())
        return copies[-1]

    monkeypatch.setattr(devices, "pinning_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(devices, "pin", pin)
    loader = ShardLoader(source, 4, num_workers=2, pin_memory=True)
    batches = list(loader)
    assert checked_labels(batches) == [*range(40)]
    assert all(batch["image"] is copy for batch, copy in zip(batches, copies[::2], strict=False))
    assert threads and threading.current_thread() not in threads
    assert not loader.stats().pinned


def test_cpu_and_pinning_without_an_accelerator_are_harmless(shards):
    loader = ShardLoader(shards, 4, pin_memory=True, device="cpu", device_transform=lambda b: [b])
    assert checked_labels(batch for (batch,) in loader) == [*range(40)]
