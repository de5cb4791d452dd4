"""Every call to an accelerator's runtime. Nothing above this layer knows a vendor."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

from shardloader.mapping import address_of
from shardloader.schema import Array

_CUDA_PORTABLE = 1
_NPU_PINNED = 0x10000000  # Flag 0 is refused by CANN.
MAX_BATCHES_BEHIND = 4
_NARROWED_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_delay: ContextVar[Callable[[], None] | None] = ContextVar("delay", default=None)


def require_device(name: str | int | torch.device) -> torch.device:
    """The device, or a ValueError that says why it cannot be used."""
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError as error:
        hint = " For Ascend, install torch_npu." if str(name).startswith("npu") else ""
        raise ValueError(
            f"device={name!r} is unknown to torch {torch.__version__}.{hint}"
        ) from error
    if device.type != "cpu":
        count = module.device_count() if module.is_available() else 0
        if (device.index or 0) >= count:
            raise ValueError(
                f"device={name!r}, but torch {torch.__version__} finds {count} {device.type} "
                "devices. Check the driver, the torch build and the visible devices, or use 'cpu'."
            )
    return device


def has_streams(device: torch.device) -> bool:
    """The others are copied to plainly, and pinning does nothing for them."""
    return device.type not in ("cpu", "mps")


def open_backend(device: torch.device) -> Backend | None:
    return Backend(device) if has_streams(device) else None


def pinning_device() -> torch.device | None:
    """The accelerator that pin_memory=True pins for, if there is one."""
    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 raises where later releases return None.
        return None
    if device is None or not has_streams(device) or not torch.accelerator.is_available():
        return None
    return torch.device(device.type, torch.accelerator.current_device_index())


def accelerator_count() -> int:
    return torch.accelerator.device_count()


def select(device: torch.device) -> None:
    """Make a new thread use this device. It would otherwise open a context on device 0."""
    torch.get_device_module(device).set_device(device.index)


def synchronize(device: torch.device) -> None:
    """Wait for all work on this device, which need not be the current one."""
    if has_streams(device):
        torch.get_device_module(device).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def move(value: Any, device: torch.device) -> Any:
    """A blocking move of anything that has a `to` method."""
    if device.type == "mps" and isinstance(value, torch.Tensor) and value.dtype in _NARROWED_ON_MPS:
        value = value.to(_NARROWED_ON_MPS[value.dtype])
    return value.to(device) if hasattr(value, "to") else value


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the default generator of this one device, and put it back afterwards."""
    module = torch.get_device_module(device)
    before = module.get_rng_state(device)
    try:
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        module.set_rng_state(before, device)


@contextmanager
def delayed_copies(delay: Callable[[], None]) -> Iterator[None]:
    """For the selftest: backends opened in here run `delay` on their stream before each copy."""
    token = _delay.set(delay)
    try:
        yield
    finally:
        _delay.reset(token)


def pin(value: Any) -> Any:
    """A copy in torch's pinned allocator, which guards it during copies on any stream."""
    return value.pin_memory() if hasattr(value, "pin_memory") else value


class Backend:
    """One device, and a side stream for the loader's copies."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        index = self._module.current_device() if device.index is None else device.index
        self._stream = self._module.Stream(index)
        # Not `device`: under Ascend's transfer_to_npu, "cuda" is another name for an NPU.
        self.device: torch.device = self._stream.device
        self._delay = _delay.get()
        self._batch_events: deque[Any] = deque()  # On the consumer's stream, one for each batch.

    @property
    def can_register(self) -> bool:
        return self.device.type == "cuda" or hasattr(self._module, "npurt")

    def select(self) -> None:
        select(self.device)

    def register(self, memory: Array) -> str | None:
        """Page-lock `memory` where it is. Returns None, or the reason why not."""
        if not self.can_register:
            return f"this {self.device.type} runtime cannot register host memory"
        # A failure leaves an error pending for the thread's next kernel, so use a spare thread.
        with ThreadPoolExecutor(1, initializer=self.select) as thread:
            return thread.submit(self._register, memory).result()

    def unregister(self, memory: Array) -> None:
        with self._module.device(self.device):
            if self.device.type == "cuda":
                code = int(self._module.cudart().cudaHostUnregister(address_of(memory)))
            else:
                code = int(self._module.npurt().npuHostUnregister(address_of(memory)))
        if code:  # The runtime may blame this thread's next kernel for it.
            message = f"Unpinning the loader's memory for {self.device} failed with code {code}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def pinned_bytes(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start a copy. It may read `tensor` at any time until the next fence has passed."""
        # Leaving a stream selects the earlier one's device, which would open a context on GPU 0.
        with self._module.device(self.device), self._module.stream(self._stream):
            if self._delay:
                self._delay()
            return tensor.to(self.device, non_blocking=True)

    def fence(self) -> Any:
        """An event, with `query` and `synchronize`, that follows all copies started so far."""
        event = self._module.Event()
        event.record(self._stream)
        return event

    def hand_over(self, fence: Any, copies: list[torch.Tensor]) -> None:
        """Make `copies` safe to use, and to free, on the caller's current stream."""
        current = self._module.current_stream(self.device)
        current.wait_event(fence)
        for tensor in copies:
            tensor.record_stream(current)
        # A batch's memory is free only once that stream has passed it. A loop that never waits
        # for the device would otherwise fill it with batches.
        self._batch_events.append(self._module.Event())
        self._batch_events[-1].record(current)
        if len(self._batch_events) > MAX_BATCHES_BEHIND:
            self._batch_events.popleft().synchronize()

    def _register(self, memory: Array) -> str | None:
        span = address_of(memory), memory.nbytes
        try:
            if self.device.type == "cuda":
                code = int(self._module.cudart().cudaHostRegister(*span, _CUDA_PORTABLE))
            else:
                code = int(self._module.npurt().npuHostRegister(*span, _NPU_PINNED))
        except (AttributeError, RuntimeError) as error:  # An older CANN lacks the symbol.
            return f"registration raised {error!r}"
        if code:
            return f"registration failed with code {code}"
        if not torch.from_numpy(memory).is_pinned():  # Copies would block the stream.
            with suppress(RuntimeError):
                self.unregister(memory)
            return "the driver does not recognise registered memory"
        return None
