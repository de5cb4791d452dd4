"""This process's place in a distributed job. Only looked up, never communicated."""

import math
import os
import sys

import torch.distributed

from shardloader.loading.device.backend import accelerator_count
from shardloader.machine import slurm_tasks_on_node, usable_cores


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Each from its argument, else torch.distributed, else RANK and WORLD_SIZE."""
    found: tuple[int | None, int]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    elif rank is None and _awaits_lightning():
        found = None, 1
    else:
        found = _variable("RANK"), _variable("WORLD_SIZE") or 1
    world_size = found[1] if world_size is None else world_size
    if rank is None and world_size == 1:
        return 0, 1
    rank = found[0] if rank is None else rank
    if rank is None or not 0 <= rank < world_size:
        raise ValueError(
            f"The rank is {rank} in a world of size {world_size}. Call "
            "torch.distributed.init_process_group first, or pass both rank and world_size."
        )
    return rank, world_size


def _awaits_lightning() -> bool:
    """Whether Lightning's launcher started this process, and `fit` has yet to join the ranks.

    Its first rank knows nothing of the others until then. All must act as that one does, or a
    schedule sized from len(loader) would differ between them.
    """
    imported = any(name in sys.modules for name in ("lightning", "lightning_fabric"))
    return imported and "NODE_RANK" in os.environ and "RANK" not in os.environ


def local_ranks(world_size: int) -> int:
    """How many ranks share this machine."""
    if count := _variable("LOCAL_WORLD_SIZE"):
        return count
    if world_size == 1:
        return 1
    if world_size == _variable("SLURM_STEP_NUM_TASKS"):  # srun started every rank.
        return slurm_tasks_on_node()
    if nodes := _variable("SLURM_STEP_NUM_NODES") or _variable("SLURM_NNODES"):
        return math.ceil(world_size / nodes)
    return min(world_size, accelerator_count() or world_size)


def cores_per_rank(world_size: int) -> int:
    return usable_cores(local_ranks(world_size))


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdigit():
        raise ValueError(f"The environment variable {name} is {text!r}. Set it to a number.")
    return int(text) if text else None
