"""Patches at another spacing, against MONAI: python -m benchmarks.spacing

The volumes are those of the patches suite, at 1 mm. MONAI has them in memory, as in a CacheDataset.
Each figure is CPU milliseconds a patch, with its mask, on one thread.
"""

import time

import torch

from benchmarks.harness import interleaved, machine, table, with_spread
from benchmarks.patches import SIZE, generate, pairs
from shardloader import Augment, RandomPatches, ShardDataset
from shardloader.kernels import compiling

SECONDS, REPEATS, SPACINGS = 1, 3, (0.8, 1.5)


def cost(patch, count):
    torch.set_num_threads(1)
    for index in range(count):
        assert patch(index)["image"].shape[1:] == (SIZE,) * 3
    done, start = 0, time.process_time()
    while time.process_time() - start < SECONDS:
        patch(done % count)
        done += 1
    return {"ms": 1000 * (time.process_time() - start) / done}


def ours(root, spacing, augment=None, numba=True):
    if not numba:
        compiling.has_numba = lambda: False
    patches = RandomPatches(ShardDataset(root / "shards"), SIZE, spacing=spacing, augment=augment)
    return cost(patches.__getitem__, len(patches))


def with_monai(root, spacing, lazy):
    from monai import transforms

    keys = ["image", "mask"]
    load = transforms.LoadImaged(keys, ensure_channel_first=True)
    cases = list(map(load, pairs(root / "nifti")))
    respace = transforms.Spacingd(keys, (spacing,) * 3, mode=("bilinear", "nearest"))
    modes = {"image": {"mode": "bilinear"}, "mask": {"mode": "nearest"}}
    crop = transforms.RandSpatialCropd(keys, (SIZE,) * 3)
    steps = transforms.Compose([respace, crop], lazy=lazy, overrides=modes)
    # Lazy steps note their work on the tensors, so each call gets its own.
    return cost(lambda index: steps({key: cases[index][key].detach() for key in keys}), len(cases))


if __name__ == "__main__":
    root = generate(4)
    contenders = {
        "spacing=": (ours,),
        "spacing=, without Numba": (ours, None, False),
        "spacing= and rotate=30": (ours, Augment(rotate=30)),
        "MONAI: Spacingd, RandSpatialCropd": (with_monai, False),
        "the same, lazy": (with_monai, True),
    }
    trials = {
        (name, spacing): (function, root, spacing, *options)
        for name, (function, *options) in contenders.items()
        for spacing in SPACINGS
    }
    results = interleaved(trials, REPEATS)
    rows = [[name, *(with_spread(results[name, s]["ms"]) for s in SPACINGS)] for name in contenders]
    print(f"On {machine()}\n\n{table(['ms a patch', *(f'{s} mm' for s in SPACINGS)], rows)}")
