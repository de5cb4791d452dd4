import functools
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from shardloader.bench import selftest
from shardloader.cli.main import main
from shardloader.loading.device import backend
from tests.loading.simulated import LateDevice

PASSED = SimpleNamespace(query=lambda: True, synchronize=lambda: None)


@pytest.fixture
def run(monkeypatch):
    """Runs the command on tiny samples and a simulated device, with some methods replaced."""

    def invoke(**sabotage):
        kind = type("Sabotaged", (LateDevice,), sabotage)
        monkeypatch.setattr(backend, "open_backend", lambda device: kind())
        return CliRunner().invoke(main, ["selftest", "--device", "cpu", "--seconds", "0.01"])

    small = functools.partial(selftest.Selftest, sample_bytes=70_000)
    monkeypatch.setattr(selftest, "Selftest", small)
    return invoke


def test_a_sound_device_passes_and_gets_its_route_and_speeds(run):
    result = run()
    assert result.exit_code == 0, result.output
    assert result.output.count("ok  ") == 4 and result.output.count("GB/s") == 3
    assert "pinned in place" in result.output and result.output.count("of the bare copy") == 2


@pytest.mark.parametrize(
    "sabotage",
    [{"fence": lambda self: PASSED}, {"hand_over": lambda *_: None}],
    ids=["slots do not wait for copies", "the model does not wait for copies"],
)
def test_a_removed_fence_is_caught(run, sabotage):
    result = run(**sabotage)
    assert result.exit_code == 1
    (line,) = [line for line in result.output.splitlines() if "copies are delayed" in line]
    assert line.startswith("FAILED") and "bytes are wrong" in line


@pytest.mark.parametrize("device", [f"cuda:{torch.cuda.device_count()}", "abacus"])
def test_a_missing_device_exits_with_1(device):
    result = CliRunner().invoke(main, ["selftest", "--device", device])
    assert result.exit_code == 1 and f"error: device={device!r}" in result.output
