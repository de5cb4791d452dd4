"""This process's place in a distributed job. Only looked up, never communicated."""

import os

import torch.distributed

from shardloader.loading.devices import accelerator_count
from shardloader.machine import usable_cores


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Each from its argument, else torch.distributed, else RANK and WORLD_SIZE."""
    found: tuple[int | None, int]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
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


def local_ranks(world_size: int) -> int:
    """How many ranks share this process's cores and memory."""
    if count := _variable("LOCAL_WORLD_SIZE"):
        return count
    if world_size == 1 or "SLURM_PROCID" in os.environ:  # srun gives each task its own cores.
        return 1
    return min(world_size, accelerator_count() or world_size)


def cores_per_rank(world_size: int) -> int:
    return max(usable_cores() // local_ranks(world_size), 1)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdigit():
        raise ValueError(f"The environment variable {name} is {text!r}. Set it to a number.")
    return int(text) if text else None
