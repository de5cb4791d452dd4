"""The benchmarks' own checks can fail, and their suites run. No speed is asserted."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.field import check_epoch
from tests.scenarios.running import ROOT, environment, linux_only

ROWS = np.arange(8).reshape(4, 2)


@pytest.mark.parametrize(
    ("labels", "rows"),
    [([2, 0, 3, 1], [2, 0, 3, 3]), ([2, 0, 3, 3], [2, 0, 3, 3]), ([0, 1, 2, 3], [0, 1, 2, 3])],
    ids=["wrong data", "repeated sample", "not shuffled"],
)
def test_a_loader_that_delivers_wrongly_is_caught(labels, rows):
    check_epoch([{"label": [2, 0, 3, 1], "image": ROWS[[2, 0, 3, 1]]}], ROWS)
    with pytest.raises(AssertionError):
        check_epoch([{"label": labels, "image": ROWS[rows]}], ROWS)


@linux_only
def test_the_transfer_and_soak_benchmarks_run_on_the_cpu(tmp_path):
    code = (
        "import torch; from benchmarks import soak, transfer, workloads\n"
        "tiny = workloads.WORKLOADS['images'].scaled(0)\n"
        "print(transfer.run(tiny, torch.device('cpu'), 1, seconds=0.05, repeats=1))\n"
        "print(soak.soak(2, tiny))"
    )
    options = {"cwd": ROOT, "env": environment(BENCHMARK_DATA=str(tmp_path))}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert "ShardLoader(device=)" in result.stdout and "batches right" in result.stdout
