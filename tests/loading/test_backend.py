"""The calls to a vendor's runtime, against an imitation of torch.cuda and torch.npu."""

import atexit
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shardloader import ShardLoader
from shardloader.loading.device import backend as devices
from shardloader.loading.device.finish import Finish
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.arena import Arena
from tests.loading.simulated import LateBackend


class Runtime:
    """Notes which devices get a context, as CUDA 12 gives one to any device that is selected."""

    def __init__(self, kind="cuda", code=0):
        self.kind, self.current, self.contexts = kind, 0, set()
        self.calls, self.unfinished = [], []
        calls = {
            f"{kind}Host{verb}": lambda *call: self.calls.append(call) or code
            for verb in ("Register", "Unregister")
        }
        setattr(self, f"{kind}rt", lambda: SimpleNamespace(**calls))

    def current_device(self):
        return self.current

    def set_device(self, index):
        self.current = index
        self.contexts.add(index)

    def Stream(self, index):
        return SimpleNamespace(device=SimpleNamespace(type=self.kind, index=index))

    def Event(self):
        event = SimpleNamespace(record=lambda stream: self.unfinished.append(event))
        event.synchronize = lambda: self.unfinished.remove(event)
        return event

    def current_stream(self, device):
        assert device.type == self.kind
        return SimpleNamespace(wait_event=lambda fence: None)

    @contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    @contextmanager
    def stream(self, stream):
        before = self.current
        self.set_device(stream.device.index)
        yield
        self.set_device(before)


@pytest.fixture
def open_on(monkeypatch):
    def opened(runtime, name="cuda:1"):
        monkeypatch.setattr(torch, "get_device_module", lambda device: runtime)
        return devices.Backend(torch.device(name))

    return opened


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("code", [0, 2])
def test_the_vendor_call_gets_whole_pages_and_its_code_is_checked(open_on, monkeypatch, kind, code):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    backend = open_on(runtime := Runtime(kind, code))
    arena = Arena(limit=None)
    arena.fit(1000)
    memory = arena.slots[1].memory
    assert backend.register(memory) == ("registration failed with code 2" if code else None)
    ((address, nbytes, flags),) = runtime.calls
    assert (address % 4096, nbytes % 4096, flags) == (0, 0, {"cuda": 1, "npu": 0x10000000}[kind])
    if code:
        with pytest.warns(RuntimeWarning, match="Unpinning.*code 2"):
            backend.unregister(memory)
    arena.close()


def test_a_copy_to_the_second_gpu_leaves_the_first_alone(open_on):
    open_on(runtime := Runtime()).copy(SimpleNamespace(to=lambda *_, **__: None))
    assert runtime.contexts == {1}


def test_under_transfer_to_npu_cuda_means_the_npu(open_on):
    backend = open_on(Runtime("npu"), "cuda")
    backend.hand_over(None, [])
    assert (backend.device.type, backend.can_register) == ("npu", True)


def test_the_host_never_gets_far_ahead_of_the_device(open_on):
    backend = open_on(runtime := Runtime())
    for _ in range(20):
        backend.hand_over(None, [])
    assert len(runtime.unfinished) == devices.MAX_BATCHES_BEHIND


def test_the_selftests_delay_runs_on_the_copy_stream(open_on):
    runtime, seen = Runtime(), []
    with devices.delayed_copies(lambda: seen.append(set(runtime.contexts))):
        delayed = open_on(runtime)
    for backend in (delayed, open_on(runtime)):
        backend.copy(SimpleNamespace(to=lambda *_, **__: None))
    assert seen == [{1}]


def test_no_device_call_comes_after_an_older_exit_hook(shards, monkeypatch):
    hooks, late = [], LateBackend()
    monkeypatch.setattr(atexit, "register", lambda *call: hooks.append(call))
    monkeypatch.setattr(devices, "open_backend", lambda device: late)
    loader = ShardLoader(shards, 2, device="cpu", num_workers=1, persistent_workers=False)
    batches = iter(loader)
    next(batches)
    for hook, *arguments in reversed(hooks):
        hook(*arguments)
    assert late.log.count("register") == late.log.count("unregister with 0 copies pending") > 0
    calls = list(late.log)
    late.fence = late.run = None  # Its runtime has shut down.
    del batches
    loader.close()
    assert late.log == calls


def test_the_copy_thread_leaves_the_other_cores_to_the_workers(shards, monkeypatch):
    counts = {}
    monkeypatch.setattr(
        torch, "set_num_threads", lambda n: counts.update({threading.get_ident(): n})
    )
    monkeypatch.setattr(devices, "pinning_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(devices, "pin", torch.clone)
    next(iter(ShardLoader(shards, 2, num_workers=0, pin_memory=True)))
    assert list(counts.values()) == [1] and threading.get_ident() not in counts


class RefusedByMps(torch.Tensor):
    def to(self, target):
        if isinstance(target, torch.dtype):
            return super().to(target)
        if self.dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return self


def test_float64_is_cast_as_asked_or_else_narrowed_for_mps():
    value = torch.tensor([2.0**40 + 1], dtype=torch.float64).as_subclass(RefusedByMps)
    finish = Finish(torch.device("mps"), {"label": torch.int64}, None)
    batch = finish({"affine": value, "label": value}, BatchRequest([0], 0, 0, 0))
    assert batch["affine"].dtype is torch.float32
    assert batch["label"].item() == 2**40 + 1


def test_the_devices_generator_is_seeded_for_each_batch_and_put_back(monkeypatch):
    on_device, make_generator = torch.Generator(), torch.Generator
    module = SimpleNamespace(
        get_rng_state=lambda device: on_device.get_state(),
        set_rng_state=lambda state, device: on_device.set_state(state),
    )
    finish = Finish(torch.device("cuda"), {}, lambda _: torch.rand((), generator=on_device).item())
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch, "Generator", lambda device: make_generator())

    def draw(position, rank):
        return finish(None, BatchRequest([0], 7, position, rank))

    before = on_device.get_state()
    draws = [draw(0, 0), draw(4, 0), draw(0, 1)]
    assert len(set(draws)) == 3 and draw(4, 0) == draws[1]
    assert torch.equal(on_device.get_state(), before)
