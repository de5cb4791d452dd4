"""Does the GPU stay busy? A U-Net of nnU-Net's size trains on patches with nnU-Net's augmentation.

python -m benchmarks.gpu_training [--workers 2 12] [--seconds 8]
"""

import argparse
import itertools
from functools import partial

import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks import augmentation_peers as peers
from benchmarks.augmentation import BATCH_SIZE, ENDLESS, EXTENT, SIZE, generate
from benchmarks.augmented_training import train_unet
from benchmarks.harness import machine, rounded, table
from benchmarks.workloads import warm
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader
from shardloader.bench import meter
from shardloader.loading.device import backend as devices

CHANNELS, CLASSES, WIDTHS = 4, 4, (32, 64, 128, 256, 320)


def in_workers(volumes, size, device, workers):
    patches = RandomPatches(volumes, size, ENDLESS, augment=Augment.nnunet())
    with ShardLoader(patches, BATCH_SIZE, True, num_workers=workers, device=device) as loader:
        yield from loader


def on_the_device(volumes, size, device, workers):
    patches = RandomPatches(volumes, size, ENDLESS)
    options = {"device": device, "device_transform": Augment.nnunet()}
    with ShardLoader(patches, BATCH_SIZE, True, num_workers=workers, **options) as loader:
        yield from loader


def with_nnunet(volumes, size, device, workers):
    held = [(case["image"], case["mask"]) for case in volumes]
    patches = peers.PatchesInMemory(held, peers.nnunet(size), ENDLESS * len(held))
    options = {"pin_memory": devices.has_streams(device), "multiprocessing_context": "fork"}
    for batch in DataLoader(patches, BATCH_SIZE, True, num_workers=workers, **options):
        yield {name: value.to(device, non_blocking=True) for name, value in batch.items()}


LOADERS = {
    "ShardLoader, `augment=`": in_workers,
    "ShardLoader, `device_transform=`": on_the_device,
    "stock, nnU-Net's transforms": with_nnunet,
}


def make_step(device, widths):
    model = train_unet.UNet(CHANNELS, CLASSES, widths).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = functional.cross_entropy(model(batch["image"]), batch["mask"][:, 0].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # Most loops read their loss, which makes the host wait for the device.
        return BATCH_SIZE

    return step


def run(device, worker_counts, seconds, count=8, scale=1.0, widths=WIDTHS):
    extent, size = tuple(round(length * scale) for length in EXTENT), round(SIZE * scale)
    shards = generate(count, CHANNELS, extent) / "shards"
    warm(shards)
    volumes, step = ShardDataset(shards), make_step(device, widths)

    def rate(batches, consume):
        settle = partial(devices.synchronize, device)
        meter.measure_speed(batches, consume, seconds / 3, settle)  # Uses up what was prefetched.
        return meter.measure_speed(batches, consume, seconds, settle).rate

    best = rate(itertools.repeat(next(on_the_device(volumes, size, device, 0))), step)
    rows = [["none: one batch, kept on the device", "", "", rounded(best), "100%"]]
    for workers, (name, start) in itertools.product(worker_counts, LOADERS.items()):
        batches = start(volumes, size, device, workers)
        try:
            alone, training = rate(batches, lambda batch: BATCH_SIZE), rate(batches, step)
        except ImportError as error:
            rows.append([name, workers, f"not run: {error.name} is not installed", "", ""])
        else:
            share = f"{training / best:.0%}"
            rows.append([name, workers, rounded(alone), rounded(training), share])
        batches.close()
    titles = ["loader", "workers", "patches/s, loading only", "patches/s, training", "of the best"]
    return table(titles, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_training", description=__doc__)
    parser.add_argument("--device", type=devices.require_device, default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 12])
    parser.add_argument("--seconds", type=float, default=8, help="of each timing")
    arguments = parser.parse_args()
    print(machine())
    print(run(arguments.device, arguments.workers, arguments.seconds))
