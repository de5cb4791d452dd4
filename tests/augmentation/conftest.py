from functools import partial

import pytest

from shardloader.kernels import compiling
from tests.augmentation.scans import ON_A_GPU, on_device, read


@pytest.fixture(params=["compiled", "without Numba", "cpu", ON_A_GPU])
def apply(request, monkeypatch):
    """Augments one sample with a given draw: while it is read, or as a batch on a device."""
    if request.param == "without Numba":
        monkeypatch.setattr(compiling, "has_numba", lambda: False)
    if request.param in ("compiled", "without Numba"):
        return read
    return partial(on_device, device=request.param)
