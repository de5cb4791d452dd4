"""One launch of two ranks runs every case. These tests read what it found."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.builders import numbered_shards
from tests.scenarios.running import environment, linux_only

pytestmark = [
    linux_only,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]
EVERY_SAMPLE = [*range(21)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("accelerate")
    shards = numbered_shards(out / "shards", 21, width=8)
    job = subprocess.run(
        [sys.executable, "-m", "tests.frameworks.on_two_ranks", shards, out],
        env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


def flat(batches):
    return [label for batch in batches for label in batch]


@pytest.mark.parametrize("sizing", ["before", "after", "unsplit"])
def test_samples_learning_rates_and_weights_are_the_stock_loaders(ranks, sizing):
    for rank in ranks:
        stock, ours = rank[f"training, sized {sizing}"]
        assert ours == stock
        assert [synced for _, synced, _ in ours[0]] == [False, True, True] * 2


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("gathering shards", 21),
        ("gathering a list", 13),
        ("gathering fewer than a batch", 3),
        ("drop_last", 16),
        ("split_batches", 21),
        ("a sampler", 13),
        ("a sampler of whole batches", 14),
        ("an IterableDataset", 13),
    ],
)
def test_gathering_gives_each_sample_once_as_with_the_stock_loader(ranks, case, count):
    for rank in ranks:
        stock, ours = rank[case]
        assert ours == stock
        assert [sorted(flat(epoch)) for epoch in ours[1]] == [[*range(count)]] * 2


def test_a_saved_state_resumes_at_the_next_batch_with_or_without_skipping(ranks):
    for rank in ranks:
        whole, rests = rank["resume"]
        assert len(whole) == 6 and rests == [whole[2:]] * 2


def test_resuming_a_sampler_that_draws_anew_warns_though_accelerate_wraps_it(ranks):
    for rank in ranks:
        (warning,) = rank["resume a random sampler"]
        assert "draws a new order" in warning


def test_without_the_helper_the_loader_still_splits_and_warns_once(ranks):
    (first, warned), (second, _) = (rank["without the helper"] for rank in ranks)
    assert sorted(flat(first + second)) == EVERY_SAMPLE
    assert len(warned) == 1 and "learning rate" in warned[0]


def test_the_hugging_face_recipe_trains_and_evaluates_as_the_stock_trainer(ranks):
    for rank in ranks:
        stock, ours, _ = rank["hugging face"]
        assert ours == stock
        assert ours["predicted"] == EVERY_SAMPLE and len(ours["rates"]) == 6


def test_the_hugging_face_recipe_resumes_in_mid_epoch(ranks):
    for rank in ranks:
        _, whole, resumed = rank["hugging face"]
        if resumed is None:
            pytest.skip("this Trainer has no get_resumed_dataloader")
        assert resumed["seen"] == whole["seen"][8:]
        assert (resumed["rates"], resumed["scores"]) == (whole["rates"], whole["scores"])


def test_an_order_that_prepare_does_not_split_is_warned_of(ranks):
    assert [rank["warned after prepare"] for rank in ranks] == [[True, True, False, False]] * 2


def test_deepspeeds_tensor_parallel_group_gets_the_same_batches(ranks):
    assert ranks[0]["autotp"] == ranks[1]["autotp"]
    assert sorted(ranks[0]["autotp"]) == EVERY_SAMPLE
