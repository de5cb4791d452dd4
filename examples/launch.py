"""What the training examples share: running alone or under torchrun, with or without GPUs."""

import os
from contextlib import contextmanager

import torch
import torch.distributed as dist

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined():
    """Join the other ranks, if there are any, and give this one's device."""
    device = torch.device("cpu")
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < torch.cuda.device_count() < ranks_here:
        print(f"There are fewer GPUs than the {ranks_here} ranks here, so all use the CPU.")
    elif torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    if WORLD_SIZE > 1:
        dist.barrier()  # torch 2.6 can deadlock if the group ends right after a collective.
        dist.destroy_process_group()


def parallel(model):
    return torch.nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model
