"""Devices that this machine lacks. Only torch's calls to them are imitated."""

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardloader import Augment
from shardloader.augmentation.tensors import upload


class Uploads(TorchFunctionMode):
    """Notes whether each copy to a device could run without the host waiting."""

    def __init__(self):
        super().__init__()
        self.pinned, self.is_asynchronous = None, []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.pin_memory:
            self.pinned = arguments[0].clone()
            return self.pinned
        if function is torch.Tensor.to:
            is_non_blocking = (keywords or {}).get("non_blocking", False)
            self.is_asynchronous.append(arguments[0] is self.pinned and is_non_blocking)
            return arguments[0]
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_parameters_reach_a_device_with_streams_without_a_wait(kind):
    with Uploads() as uploads:
        assert upload([1, 2], torch.device(kind)).tolist() == [1, 2]
    assert uploads.is_asynchronous == [kind != "mps"]


def test_a_device_that_cannot_turn_volumes_gets_a_way_out(monkeypatch):
    def as_on_mps(*_arguments, **_keywords):
        raise NotImplementedError("'aten::grid_sampler_3d' is not currently implemented")

    monkeypatch.setattr(functional, "grid_sample", as_on_mps)
    with pytest.raises(NotImplementedError, match=r"in 3D on cpu.*torch 2\.9.*augment="):
        Augment(rotate=30, p=1)(torch.ones(2, 1, 4, 4, 4))
