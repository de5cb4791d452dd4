"""Does it train as well? The U-Net example with no augmentation, nnU-Net's transforms and ours.

python -m benchmarks.augmented_training Task04_Hippocampus [--device cuda] [--json results.json]

For a seed, all three start from the same weights and take the same steps on patches from the same
places. Without --workers, the wall time holds all of the augmentation's cost.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import shardloader
from benchmarks import augmentation_peers as peers
from benchmarks.harness import table
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_unet


def with_nnunet(volumes, size):
    """A transform that cuts the patch again from memory, with the margin that nnU-Net needs."""
    make_patch, cases = peers.nnunet(size), {case["key"]: case for case in volumes}

    def transform(patch):
        case = cases[patch["key"]]
        image, mask = make_patch(case["image"], case["mask"], None, patch["origin"].tolist())
        return {"image": image, "mask": mask}

    return {"transform": transform}


ARMS = {
    "none": lambda volumes, size: {},
    "nnU-Net's transforms": with_nnunet,
    "Augment.nnunet()": lambda volumes, size: {"augment": Augment.nnunet()},
}


def trial(folder, arm, seed, options):
    training, held_out = (ShardDataset(folder / "shards", split=s) for s in ("train", "val"))
    changes = ARMS[arm](training, options.size)
    patches = RandomPatches(training, options.size, options.per_volume, 0.33, **changes)
    loader = ShardLoader(
        patches, 2, shuffle=True, seed=seed, num_workers=options.workers, device=options.device
    )
    torch.manual_seed(seed)
    model = train_unet.UNet(len(training[0]["image"]), options.classes).to(options.device)
    where = SimpleNamespace(**vars(options), predictions=folder / "predictions")
    torch.optim.AdamW(model.parameters())  # The first one in a process imports for seconds.
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        train_unet.train(model, loader, options.epochs)
        seconds = time.perf_counter() - start
        scores = train_unet.validate(model.eval(), held_out, where, options.device)
    dice = torch.stack(scores).mean().item()
    steps = options.epochs * len(loader)
    return {"dice": dice, "seconds": seconds, "steps": steps, "held_out": len(held_out)}


def run(options):
    results = {arm: [] for arm in ARMS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        split = "train=0.8,val=0.2"
        shardloader.convert(options.source, folder / "shards", normalize="zscore", split=split)
        for seed in range(options.seeds):
            for arm in ARMS:
                try:
                    results[arm].append(trial(folder, arm, seed, options))
                except ImportError as error:
                    results[arm] = f"not run: {error.name} is not installed"
    return results


def report(results):
    rows = []
    for arm, runs in results.items():
        if isinstance(runs, str):
            rows.append([arm, runs, "", ""])
            continue
        dice, seconds = ([one[figure] for one in runs] for figure in ("dice", "seconds"))
        each = ", ".join(f"{value:.3f}" for value in dice)
        rows.append([arm, f"{statistics.mean(dice):.3f}", each, f"{statistics.mean(seconds):.1f}"])
    first = results["none"][0]
    return (
        table(["augmentation", "mean held-out Dice", "by seed", "seconds to train"], rows)
        + f"\n{first['steps']} steps of 2 patches, and {first['held_out']} held-out cases.\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.augmented_training", description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with imagesTr and labelsTr")
    parser.add_argument("--classes", type=int, default=3, help="including the background")
    parser.add_argument("--size", type=int, default=32, help="of a patch")
    parser.add_argument("--per-volume", type=int, default=4, help="patches in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    figures = run(arguments)
    print(report(figures))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))
