"""A simulated device, for everything above the vendor layer."""

import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch


class LateBackend:
    """A copy happens only when somebody waits for a fence behind it, as late as a device may."""

    device = torch.device("cpu")

    def __init__(self, can_register=True):
        self.can_register = can_register
        self.queue, self.started, self.lock = deque(), 0, threading.Lock()
        self.registered, self.log, self.sources = [], [], []

    def select(self):
        pass

    def register(self, memory):
        self.log.append("register")
        self.registered += [memory] * self.can_register
        return None if self.can_register else "this test says so"

    def unregister(self, memory):
        self.log.append(f"unregister with {len(self.queue)} copies pending")

    def pinned_bytes(self, nbytes):
        self.log.append("staging buffer")
        return torch.empty(nbytes, dtype=torch.uint8)

    def copy(self, tensor):
        # Like a DMA engine, it knows an address and holds no reference to the lease.
        source = tensor
        for memory in self.registered_under(tensor):
            start = tensor.data_ptr() - memory.ctypes.data
            raw = torch.from_numpy(memory[start : start + tensor.nbytes])
            source = raw.view(tensor.dtype).view(tensor.shape)
        target = torch.full_like(tensor, 111)
        with self.lock:
            self.queue.append((source, target))
            self.started += 1
        self.sources.append((tensor.dtype, self.is_registered(tensor), threading.current_thread()))
        return target

    def is_registered(self, tensor):
        return bool(self.registered_under(tensor))

    def registered_under(self, tensor):
        return [part for part in self.registered if np.shares_memory(part, np.asarray(tensor))]

    def fence(self):
        upto = self.started
        return SimpleNamespace(
            query=lambda: self.started - len(self.queue) >= upto, synchronize=lambda: self.run(upto)
        )

    def hand_over(self, fence, copies):
        self.last_handed_over = fence  # The device waits here; the host does not.

    def run(self, upto):
        with self.lock:
            while self.started - len(self.queue) < upto:
                source, target = self.queue.popleft()
                target.copy_(source)


class LateDevice(LateBackend):
    """Its tensors are read late too: `clone` queues behind the fence that was handed over."""

    def __init__(self):
        super().__init__()
        self.waited_for = set()
        device = self

        class OnDevice(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            def clone(self):
                if self.data_ptr() not in device.waited_for:
                    return torch.Tensor.clone(self)  # Whatever is there now.
                result = torch.empty_like(self)
                with device.lock:
                    device.queue.append((self, result))
                    device.started += 1
                return result.as_subclass(OnDevice)

            def cpu(self):
                device.run(device.started)
                return self.as_subclass(torch.Tensor)

        self._tensor_type = OnDevice

    def copy(self, tensor):
        return super().copy(tensor).as_subclass(self._tensor_type)

    def hand_over(self, fence, copies):
        self.waited_for.update(copy.data_ptr() for copy in copies)
