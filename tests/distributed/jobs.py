"""What the tests run under torchrun: python -m tests.distributed.jobs JOB SOURCE OUT."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from shardloader import ShardLoader
from tests.builders import Numbered, checked_labels


def open_loader(source, batch_size, **options):
    if source == "dataset":
        return ShardLoader(Numbered(), batch_size, distributed=True, **options)
    return ShardLoader(source, batch_size, **options)


def fit(source, batch_size):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    network = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = open_loader(source, batch_size, shuffle=True, drop_last=True, seed=0, num_workers=1)
    for _ in range(2):
        for batch in loader:
            guess = network(batch["image"][:, :3].double().sin())
            optimizer.zero_grad()
            (guess[:, 0] - batch["label"] / 40).square().mean().backward()
            optimizer.step()
    return [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


def train_and_validate(source, out):
    weights, counts = fit(source, 3), torch.zeros(40)
    for batch in open_loader(source, 13):  # On three ranks, one sample is left for the last step.
        seen = torch.bincount(batch["label"], minlength=40).float()
        dist.all_reduce(seen)  # Hangs unless all ranks take equally many steps.
        counts += seen
    (out / f"{dist.get_rank()}.json").write_text(json.dumps([weights, counts.tolist()]))


def epoch_with_checkpoints(source, out):
    """The first run dies after three steps. Any later one goes on from its checkpoint."""
    checkpoint = out / "checkpoint.json"
    resuming = checkpoint.exists()
    loader = open_loader(source, 3, shuffle=True, num_workers=1 if resuming else 2)
    seen = []
    if resuming:
        state, seen = json.loads(checkpoint.read_text())
        loader.load_state_dict(state)
    for step, batch in enumerate(loader):
        shares = [None] * dist.get_world_size()
        dist.all_gather_object(shares, (checked_labels([batch]), loader.state_dict()))
        assert all(state == loader.state_dict() for _, state in shares)
        seen += [label for labels, _ in shares for label in labels]
        if dist.get_rank() == 0:
            checkpoint.write_text(json.dumps([loader.state_dict(), seen]))
        dist.barrier()
        if step == 2 and not resuming:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    job, source, out = sys.argv[1:]
    dist.init_process_group("gloo")
    globals()[job](source, Path(out))
    dist.barrier()
    dist.destroy_process_group()
