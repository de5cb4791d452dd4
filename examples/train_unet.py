"""Train a small 3D U-Net on patches, validate by sliding window, and write NIfTI predictions.

convert-dataset Task04_Hippocampus --to arrow -o task.shards --normalize zscore \\
    --split train=0.8,val=0.2
python examples/train_unet.py task.shards predictions --augment
torchrun --nproc-per-node 2 examples/train_unet.py task.shards predictions --augment
"""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from launch import RANK, WORLD_SIZE, joined, parallel
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset

from shardloader import (
    Augment,
    GridPatches,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Stitcher,
    save_nifti,
)


def block(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, padding=1),
        nn.GroupNorm(4, outputs),
        nn.LeakyReLU(),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.LeakyReLU(),
    )


class UNet(nn.Module):
    def __init__(self, channels, classes, widths=(8, 16, 32, 64)):
        super().__init__()
        pairs = list(pairwise(widths))
        self.first = block(channels, widths[0])
        self.down = nn.ModuleList(block(narrow, wide, stride=2) for narrow, wide in pairs)
        self.up = nn.ModuleList(block(narrow + wide, narrow) for narrow, wide in reversed(pairs))
        self.last = nn.Conv3d(widths[0], classes, 1)

    def forward(self, image):
        skips = [self.first(image.float())]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for up, skip in zip(self.up, reversed(skips), strict=True):
            features = up(torch.cat([functional.interpolate(features, skip.shape[2:]), skip], 1))
        return self.last(features)


def dice(scores, mask):
    """For each class but the background. `scores` is (N, classes, ...), `mask` (N, 1, ...)."""
    truth, axes = torch.zeros_like(scores).scatter(1, mask.long(), 1), (0, 2, 3, 4)
    return ((2 * (scores * truth).sum(axes) + 1e-5) / ((scores + truth).sum(axes) + 1e-5))[1:]


def train(model, loader, epochs):
    network = parallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    for epoch in range(epochs):
        for batch in loader:
            logits, mask = network(batch["image"]), batch["mask"]
            loss = functional.cross_entropy(logits, mask[:, 0].long())
            loss = loss + 1 - dice(logits.softmax(1), mask).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        if RANK == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def validate(model, volumes, args, device):
    """The Dice of each case of this rank. Ranks share out whole volumes, so each can stitch."""
    mine = Subset(volumes, range(RANK, len(volumes), WORLD_SIZE))
    patches = GridPatches(mine, args.size, overlap=0.5)
    stitcher, cases, scores = Stitcher(patches), iter(mine), []
    for batch in ShardLoader(patches, 4, distributed=False, device=device):
        for key, probabilities in stitcher.add(batch, model(batch["image"]).softmax(1)):
            save_nifti(probabilities, volumes, key, args.predictions / f"{key}.nii.gz", argmax=True)
            labels = probabilities.argmax(0).cpu()
            chosen = functional.one_hot(labels, args.classes).movedim(-1, 0).float()
            scores.append(dice(chosen[None], next(cases)["mask"][None]))
            print(f"{key}: Dice", *(f"{value:.3f}" for value in scores[-1]), flush=True)
    return scores


def main(args, device):
    torch.manual_seed(0)
    training, held_out = (ShardDataset(args.shards, split=split) for split in ("train", "val"))
    model = UNet(len(training[0]["image"]), args.classes).to(device)
    augment = Augment.nnunet() if args.augment else None
    patches = RandomPatches(training, args.size, per_volume=8, foreground=0.33, augment=augment)
    train(model, ShardLoader(patches, 2, shuffle=True, seed=0, device=device), args.epochs)
    scores = validate(model.eval(), held_out, args, device)
    total = sum((score.mean() for score in scores), torch.zeros(())).to(device)
    if WORLD_SIZE > 1:
        dist.all_reduce(total)
    if RANK == 0:
        print(f"mean Dice over {len(held_out)} held-out cases: {total.item() / len(held_out):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--classes", type=int, default=3, help="including the background")
    parser.add_argument("--size", type=int, default=32, help="of a patch")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--augment", action="store_true", help="as nnU-Net does by default")
    args = parser.parse_args()
    with joined() as device:
        main(args, device)
