"""One launch of two ranks runs every case. These tests read what it found."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.builders import numbered_shards
from tests.distributed.launching import keep_to_loopback
from tests.scenarios.running import environment, linux_only

pytestmark = [linux_only, pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("lightning")
    shards = numbered_shards(out / "shards", 21, width=8)
    with ThreadPoolExecutor(1, initializer=keep_to_loopback) as thread:
        job = thread.submit(
            subprocess.run,
            [sys.executable, "-m", "tests.frameworks.under_lightning", shards, out],
            env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"),
            cwd=out,
            capture_output=True,
            text=True,
            timeout=280,
        ).result()
    assert job.returncode == 0, job.stderr
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


def test_len_before_fit_is_the_stock_loaders_on_every_rank(ranks):
    assert [rank["length before fit"] for rank in ranks] == [6, 6]


def test_shards_are_split_once_and_shuffled_anew_each_epoch(ranks):
    first, second = (rank["shards"] for rank in ranks)
    for epoch in range(2):
        assert sorted(first["trained"][epoch] + second["trained"][epoch]) == [*range(21)]
    assert first["trained"][0] != first["trained"][1]
    assert sorted(first["validated"] + second["validated"]) == sorted([*range(21)] * 2)
    assert first["rates"] == pytest.approx([0.01 * (1 - step / 6) for step in range(6)])


@pytest.mark.parametrize(
    ("case", "samples"),
    [
        ("a sampler", 6),
        ("a batch sampler", 6),
        ("a DistributedSampler", 11),
        ("switched off", 11),
        ("used in a hook", 3),
    ],
)
def test_a_users_sampler_gives_the_stock_loaders_samples_and_rates(ranks, case, samples):
    for rank in ranks:
        stock, ours = rank[case]
        assert ours == stock
        assert len(ours["trained"][0]) == samples


def test_a_batch_sampler_that_cannot_be_split_is_warned_of(ranks):
    assert all(rank["warned"] for rank in ranks)


def test_the_halves_of_a_tensor_parallel_model_get_the_same_batches(ranks):
    assert ranks[0]["tensor parallel"] == ranks[1]["tensor parallel"]
    for first, second in ranks[0]["tensor parallel"]:
        assert first != second and sorted(first) == [*range(21)]
