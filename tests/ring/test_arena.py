import os
import sys
import weakref

import numpy as np
import pytest
import torch

from shardloader import machine
from shardloader.ring.allocator import SlotAllocator
from shardloader.ring.arena import Arena
from shardloader.ring.shared import SharedMemory

MIB = 1 << 20


@pytest.fixture
def reserve():
    arenas = []

    def make(limit=None, nbytes=MIB, headroom=1.0):
        arenas.append(Arena(limit))
        arenas[-1].serve(wanted_slots=6, workers=2)
        arenas[-1].fit(nbytes, headroom)
        return arenas[-1]

    yield make
    for arena in arenas:
        arena.close()


@pytest.mark.parametrize(
    "derive",
    [
        lambda tensor: tensor[1:3].t(),
        lambda tensor: tensor.numpy()[::2],
        lambda tensor: torch.from_dlpack(tensor),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor * torch.ones(1, requires_grad=True),
    ],
    ids=["view", "numpy", "dlpack", "storage", "autograd"],
)
def test_a_slot_returns_only_with_its_last_view(reserve, derive):
    arena = reserve(limit=2 * MIB)
    slot, _ = arena.assign(), arena.assign()
    kept = derive(
        torch.from_numpy(SlotAllocator(arena.lend(slot), slot.pages).array((4, 4), np.dtype("f4")))
    )
    assert arena.assign() is None
    del kept
    assert arena.assign() == slot


def test_a_slot_that_outlives_the_arena_goes_with_its_last_view():
    arena = Arena(None)
    arena.fit(MIB)
    lease = arena.lend(slot := arena.assign())
    lease[:], mapping = 7, weakref.ref(slot.memory)
    arena.close()
    assert (lease == 7).all()
    del lease
    assert mapping() is None


def test_a_child_that_another_thread_forks_meanwhile_is_not_forgotten(reserve):
    class Child:
        def is_alive(self):
            return True

    class Ended:
        def is_alive(self):
            slot.children.add(Child())
            return False

    slot = reserve().assign()
    slot.children.add(Ended())
    assert slot.is_held_by_a_child()


def test_a_lent_slot_cannot_be_released(reserve):
    arena = reserve()
    lease = arena.lend(slot := arena.assign())
    with pytest.raises(KeyError):
        arena.release(slot)
    assert len(lease) == MIB


def test_depth_shrinks_first_and_then_headroom(reserve):
    assert reserve(limit=100 * MIB, headroom=2).nbytes == 12 * MIB
    assert reserve(limit=7 * MIB, headroom=2).nbytes == 6 * MIB
    assert reserve(limit=2 * MIB, headroom=2).slot_bytes == MIB
    with pytest.raises(ValueError, match=f"two batches need {2 * MIB} bytes"):
        reserve(limit=2 * MIB - 1)


def test_an_arena_larger_than_the_machine_is_refused_with_the_numbers(reserve):
    with pytest.raises(MemoryError, match=r"needs .* TB.* only .* available.* Lower batch_size"):
        reserve(nbytes=1 << 44)


def test_a_later_batch_too_large_for_a_whole_ring_leaves_the_ring_as_it_is(reserve):
    arena = reserve()
    arena.fit(1 << 44)
    assert (arena.slot_bytes, arena.nbytes) == (MIB, 6 * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="memfd is Linux's")
@pytest.mark.parametrize("libc_has_it", [True, False])
def test_a_python_without_memfd_create_still_gets_a_memfd(monkeypatch, shared_memory, libc_has_it):
    import ctypes

    class OldLibc:
        syscall = ctypes.CDLL(None).syscall

    monkeypatch.delattr(os, "memfd_create", raising=False)
    if not libc_has_it:
        monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: OldLibc)
    shared = SharedMemory()
    shared.allocate(MIB)[-1] = 7
    assert shared.map(MIB)[-1] == 7
    assert [path.stat().st_size for path in shared_memory()] == [MIB]
    shared.close()


@pytest.mark.skipif(sys.platform != "linux", reason="borrows Linux's POSIX shared memory")
def test_the_macos_route_leaves_no_name_behind(monkeypatch):
    before = set(os.listdir("/dev/shm"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        shared = SharedMemory()
        shared.allocate(MIB)[0] = 7
    assert shared.map(MIB)[0] == 7
    assert not [name for name in set(os.listdir("/dev/shm")) - before if name.startswith("sl-")]
    shared.close()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "5000",
                "job/memory.current": "3000",
                "job/memory.stat": "anon 2000\nactive_file 400\ninactive_file 600",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/job/memory.usage_in_bytes": "3000",
                "memory/job/memory.stat": "total_inactive_file 1000",
                "cpu/job/cpu.cfs_quota_us": "100000",
                "cpu/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bound_cores_and_memory(reserve, tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    assert machine.usable_cores() == 1
    with pytest.raises(MemoryError, match="only 3000 bytes"):
        reserve()
