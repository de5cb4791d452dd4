from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader.sampling.shares import Shares

sizes = {"total": st.integers(0, 120), "batch": st.integers(1, 7), "world": st.integers(1, 9)}


def dealt(shares):
    """For each rank, its batches of positions."""
    return [
        [list(shares.positions(step, rank)) for step in range(shares.batches(rank))]
        for rank in range(shares.world_size)
    ]


def flat(ranks):
    return sorted(position for batches in ranks for batch in batches for position in batch)


@settings(max_examples=1000)
@given(**sizes, start=st.integers(0, 120), drop_last=st.booleans(), even=st.booleans())
def test_ranks_cover_the_rest_of_an_epoch_once(total, batch, world, start, drop_last, even):
    start = min(start, total)
    shares = Shares(total, start, batch, world, drop_last, even)
    ranks, left = dealt(shares), total - start
    end = total - left % (batch * world) if drop_last else total + shares.repeats
    assert flat(ranks) == list(range(start, end))
    assert all(1 <= len(one) <= batch for batches in ranks for one in batches)
    assert [len(flat([one])) for one in ranks] == [*map(shares.samples, range(world))]
    if even or drop_last:
        assert len({len(batches) for batches in ranks}) == 1
    unavoidable = even and not drop_last and (batch == 1 or left < world)
    assert shares.repeats == (-left % world if unavoidable else 0)


@settings(max_examples=500)
@given(**sizes, drop_last=st.booleans(), data=st.data())
def test_resuming_after_any_step_gives_the_remaining_steps(total, batch, world, drop_last, data):
    shares = Shares(total, 0, batch, world, drop_last)
    done = data.draw(st.integers(0, shares.steps))
    resumed = Shares(total, shares.end(done - 1), batch, world, drop_last)
    assert dealt(resumed) == [batches[done:] for batches in dealt(shares)]


@given(**sizes)
def test_steps_but_the_last_two_do_not_depend_on_the_world_size(total, batch, world):
    (alone,), ranks = (
        dealt(Shares(total, 0, batch * world, 1)),
        dealt(Shares(total, 0, batch, world)),
    )
    for step, positions in enumerate(alone[:-2]):
        assert [position for batches in ranks for position in batches[step]] == positions
