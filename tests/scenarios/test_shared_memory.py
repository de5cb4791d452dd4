"""The failures that bring people here, each on shards and on a user's dataset."""

import pytest

from shardloader import ShardLoader
from tests.builders import Numbered, checked_labels, numbered_shards
from tests.scenarios.running import linux_only, run


@linux_only
@pytest.mark.parametrize("kind", ["shards", "dataset"])
def test_32_mb_batches_load_with_a_full_1_mb_dev_shm(kind, tiny_shm, tmp_path):
    source = numbered_shards(tmp_path / "s", 12, 1 << 21) if kind == "shards" else None
    body = """
        with open("/dev/shm/left_by_a_preempted_job", "wb") as file:
            file.write(bytes(1 << 20))
        source = source if isinstance(source, str) else Numbered(12, 1 << 21)
        torch.multiprocessing.set_start_method("fork")
        for collate_fn in (None, lambda samples: torch.utils.data.default_collate(samples)):
            loader = ShardLoader(source, 4, num_workers=2, collate_fn=collate_fn)
            assert checked_labels(loader) == [*range(12)]
            say(loader.stats().slot_bytes >= 32 << 20)
    """
    assert run(body, source, tmp_path, tiny_shm).split() == ["True", "True"]


@linux_only
@pytest.mark.parametrize("kind", ["shards", "dataset"])
def test_descriptors_and_mappings_stay_flat_under_ulimit_128(kind, tmp_path):
    source = numbered_shards(tmp_path / "s", 7000, 4, per_shard=35) if kind == "shards" else None
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        source = source if isinstance(source, str) else Numbered(7000, 4)
        loader = ShardLoader(source, 14, True, num_workers=4, persistent_workers=True)
        kept, counts = [], []
        for _ in range(4):
            kept += loader
            family = [psutil.Process(), *psutil.Process().children()]
            files = [[m for m in p.memory_maps(False) if m.path.startswith("/")] for p in family]
            counts.append([(p.num_fds(), len(maps)) for p, maps in zip(family, files)])
        assert counts[1] == counts[3], counts
        say(len(checked_labels(kept)))
    """
    assert run(body, source, tmp_path).split() == ["28000"]


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_no_manager_starts_and_no_segment_is_made_under_either_strategy(source, method, tmp_path):
    body = f"""
        from tests.loading.test_parity import collate_and_count
        if not isinstance(source, str):
            source.table = torch.ones(1000)  # Spawning must not move this to shared memory.
        for strategy in ("file_system", "file_descriptor"):
            torch.multiprocessing.set_sharing_strategy(strategy)
            loader = ShardLoader(
                source, 4, num_workers=1, collate_fn=collate_and_count,
                multiprocessing_context={method!r}, persistent_workers=True,
            )
            kept = list(loader)
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                assert "shm_manager" not in process.name()
                assert not [m for m in process.memory_maps() if m.path.startswith("/dev/shm")]
            say(len(kept))
    """
    assert run(body, source, tmp_path).split() == ["10", "10"]


def test_thousands_of_kept_batches_stay_right_and_the_arena_never_grows(source):
    loader = ShardLoader(source, 1, True, num_workers=2, persistent_workers=True)
    kept, sizes = [], set()
    for _ in range(50):
        kept += [(batch["image"].numpy(), batch["label"].item()) for batch in loader]
        sizes.add(loader.stats().arena_bytes)
    assert len(kept) == 2000
    assert all((image == label).all() for image, label in kept)
    assert len(sizes) == 1


@linux_only
def test_32_workers_run_within_a_memory_limit(source):
    with ShardLoader(source, 1, num_workers=32, memory_limit="1MB") as loader:
        for _ in range(2):
            assert checked_labels(loader) == [*range(len(Numbered()))]
        assert 0 < loader.stats().arena_bytes <= 1_000_000
