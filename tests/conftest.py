import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shardloader.loading.device.backend import pinning_device
from tests.builders import Numbered, numbered_shards

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
if sys.platform == "linux":
    # Python 3.14 starts workers afresh, at seconds each. The tests of that way ask for it by name.
    multiprocessing.set_start_method("fork", force=True)
# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and pinning_device() is None:
        asked_for = item.config.getoption("markexpr") == "gpu"
        (pytest.fail if asked_for else pytest.skip)("torch finds no accelerator")


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """40 Numbered samples, large enough to be lent rather than copied. Never change them."""
    return numbered_shards(tmp_path_factory.mktemp("numbered") / "shards")


@pytest.fixture(params=["shards", "dataset"])
def source(request, shards):
    return shards if request.param == "shards" else Numbered()


@pytest.fixture
def tiny_shm():
    """The prefix of a command that is to see a 1 MB /dev/shm."""
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", mount, "-"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a private /dev/shm is not permitted")
    return prefix


@pytest.fixture
def shared_memory():
    """A function that lists the shared memory opened during the test, as files, largest first.

    A loader's ring is the largest. Only Linux shows them.
    """

    def by_inode():
        if sys.platform != "linux":
            return {}
        found = {}
        for path in Path("/proc/self/fd").glob("*"):
            with suppress(FileNotFoundError):  # The listing's own descriptor is gone by now.
                if os.readlink(path).startswith("/memfd:shardloader"):
                    found[path.stat().st_ino] = path
        return found

    def opened_since():
        paths = [path for inode, path in by_inode().items() if inode not in older]
        return sorted(paths, key=os.path.getsize, reverse=True)

    older = by_inode()
    return opened_since


@pytest.fixture(autouse=True, scope="module")
def _end_leftover_loaders():
    yield
    gc.collect()  # Caught exceptions keep loaders, and so their workers, in reference cycles.
