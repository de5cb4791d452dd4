"""Large batches are copied past the cache, and are the same bytes."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from shardloader import ShardLoader
from shardloader.kernels import streaming
from tests.builders import write_shards

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86-64 only")


@on_x86
@pytest.mark.parametrize("width", [32768, 32769, 40_031])
@pytest.mark.parametrize("offset", [0, 1, 63])
def test_rows_of_any_width_and_alignment_arrive_and_nothing_beside_them(width, offset):
    assert streaming.pays(width, 200)
    source = np.random.default_rng(0).integers(1, 256, 200_000, np.uint8)
    starts, room = np.array([70_001, 0, len(source) - width]), np.zeros(3 * width + 200, np.uint8)
    out = room[offset + 64 :][: 3 * width]
    streaming.copy_rows(source, starts, width, out)
    np.testing.assert_array_equal(out.reshape(3, -1), [source[at:][:width] for at in starts])
    assert np.count_nonzero(room) == len(out)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_deliver_large_batches_whole(tmp_path, method):
    images = np.random.default_rng(0).integers(0, 256, (14, 3, 501, 499), np.uint8)
    path = write_shards(
        tmp_path / "s", [{"image": one, "label": n} for n, one in enumerate(images)]
    )
    batches = list(ShardLoader(path, 7, True, num_workers=1, multiprocessing_context=method))
    assert len(batches) == 2
    for batch in batches:
        np.testing.assert_array_equal(batch["image"], images[batch["label"]])


@pytest.mark.parametrize("hidden", ["numba", "llvmlite"])
def test_plain_loading_needs_neither_numba_nor_its_compiler(tmp_path, hidden):
    path = write_shards(tmp_path / "s", [{"image": np.full((2000, 1000), 7, np.uint8)}] * 3)
    program = (
        f"import sys; sys.modules[{hidden!r}] = None; import shardloader;"
        "(batch,) = shardloader.ShardLoader(sys.argv[1], 3, num_workers=1);"
        "assert (batch['image'] == 7).all()"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
