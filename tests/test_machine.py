"""A rank's share of cores and memory, under imitated cgroups, SLURM jobs and launchers."""

import os
import sys

import pytest

from shardloader import machine
from shardloader.loading.order import ranks

MIB = 1 << 20


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Makes this a node with the given cores, cgroup files and environment."""

    def imitate(cores=64, membership="", files=None, **environment):
        for name in list(os.environ):
            if name.startswith("SLURM_") or name.endswith(("RANK", "WORLD_SIZE")):
                monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        for name, text in {**(files or {}), "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)

    return imitate


def srun(tasks, per_node, cores, **more):
    return dict(
        SLURM_STEP_NUM_TASKS=tasks,
        SLURM_STEP_TASKS_PER_NODE=per_node,
        SLURM_CPUS_ON_NODE=cores,
        **more,
    )


@pytest.mark.parametrize(
    ("allowed", "environment", "world_size", "neighbours", "cores"),
    [
        (64, {"SLURM_PROCID": 0, "SLURM_NNODES": 1, "SLURM_CPUS_ON_NODE": 64}, 8, 8, 8),
        (64, srun(2, "1(x2)", 64, SLURM_STEP_NUM_NODES=2), 16, 8, 8),
        (64, srun(8, "8", 64), 8, 8, 8),
        (8, srun(8, "8", 64), 8, 8, 8),
        (64, srun(11, "4(x2),3", 12, SLURM_NODEID=2), 11, 3, 4),
        (32, srun(1, "1", 32, LOCAL_WORLD_SIZE=4), 4, 4, 8),
        (64, {"SLURM_CPUS_PER_TASK": 6}, 1, 1, 6),
        (64, {"LOCAL_WORLD_SIZE": 4}, 8, 4, 16),
    ],
    ids=[
        "ranks inside the batch script",
        "ranks inside one task a node",
        "unbound tasks",
        "bound tasks",
        "uneven nodes",
        "torchrun under srun",
        "an unconfined job",
        "torchrun",
    ],
)
def test_ranks_share_the_cores_of_their_job(
    node, allowed, environment, world_size, neighbours, cores
):
    node(allowed, **environment)
    assert ranks.local_ranks(world_size) == neighbours
    assert ranks.cores_per_rank(world_size) == cores


def test_ranks_share_a_cpu_quota(node):
    node(membership="0::/", files={"cpu.max": "1200000 100000"}, LOCAL_WORLD_SIZE=4)
    assert ranks.cores_per_rank(4) == 3


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/", {"memory.max": "9000", "memory.high": "5000", "memory.current": "3000"}, 2000),
        ("0::/", {"memory.max": "max", "memory.high": "5000", "memory.current": "6000"}, 0),
        (
            "0::/",
            {"memory.max": "5000", "memory.current": "5000", "memory.stat": "slab_reclaimable 900"},
            900,
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "hierarchical_memory_limit 5000",
            },
            2000,
        ),
    ],
    ids=["throttled", "over the throttle", "reclaimable slab", "a hidden ancestor"],
)
def test_the_tightest_cgroup_limit_bounds_memory(node, membership, files, room):
    node(membership=membership, files=files)
    assert machine.available_memory() == room


@pytest.mark.parametrize(
    "environment",
    [{"SLURM_MEM_PER_NODE": 8}, {"SLURM_MEM_PER_CPU": 2, "SLURM_CPUS_ON_NODE": 4}],
)
def test_memory_granted_by_slurm_binds_without_a_cgroup(node, environment):
    node(**environment)
    assert machine.available_memory() < 8 * MIB


def test_slurm_writes_all_of_a_node_as_zero(node):
    node(SLURM_MEM_PER_NODE=0)
    assert machine.available_memory() > 8 * MIB


def test_ranks_that_lightning_started_act_as_its_first_until_they_meet(node, monkeypatch):
    node(WORLD_SIZE=2, NODE_RANK=0, LOCAL_RANK=1)
    for name in ("lightning", "lightning_fabric"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ValueError, match="The rank is None"):
        ranks.find_rank(None, None)
    monkeypatch.setitem(sys.modules, "lightning", sys)
    assert ranks.find_rank(None, None) == (0, 1)
    assert ranks.find_rank(1, None) == (1, 2)
