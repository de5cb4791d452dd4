"""Classify volumes, alone or under DDP. Stop it at any time and rerun it, on any number of ranks.

python examples/train_classifier.py mri.shards --checkpoint run.pt
torchrun --nproc-per-node 2 examples/train_classifier.py mri.shards --checkpoint run.pt
"""

import argparse
from pathlib import Path

import torch
from launch import RANK, joined, parallel
from torch import nn

from shardloader import Augment, ShardLoader


def main(args, device):
    # No DistributedSampler: the loader takes this rank's share by itself.
    loader = ShardLoader(
        args.shards,
        4,
        shuffle=True,
        split=args.split,
        device=device,
        augment=Augment(rotate=15, scale=0.1, flip=(0,), noise=20) if args.augment else None,
        dtype={"image": torch.float32},
    )
    model = nn.Sequential(
        nn.InstanceNorm3d(1),
        nn.Conv3d(1, 8, 4, stride=4),
        nn.AdaptiveMaxPool3d(1),
        nn.Flatten(),
        nn.Linear(8, len(loader.dataset.classes)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    network = parallel(model)

    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)  # Keeps a position that was just loaded.
        for batch in loader:
            loss = nn.functional.cross_entropy(network(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if args.checkpoint and RANK == 0:  # The loader's state is the same on every rank.
                partial = args.checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(args.checkpoint)
        if RANK == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    if RANK == 0:
        print(loader.stats())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--split")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--augment", action="store_true", help="turn, zoom, mirror and add noise")
    args = parser.parse_args()
    with joined() as device:
        main(args, device)
