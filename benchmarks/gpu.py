"""What needs a device: keeping it busy, copying to it, and training to a score on it."""

import contextlib
import io
import itertools
import statistics
import sys
import time
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.nn import functional

from benchmarks import augmentation, scans
from benchmarks import augmentation_peers as peers
from benchmarks.harness import BenchmarkError, isolated
from benchmarks.measuring import rate, read_through
from benchmarks.page import ROOT
from benchmarks.workloads import IMAGES, VOLUMES, MemmapDataset, ours, stock
from shardloader import Augment, RandomPatches, ShardDataset
from shardloader.bench import meter
from shardloader.loading.device import backend

CHANNELS, CLASSES, WIDTHS = 4, 4, (32, 64, 128, 256, 320)
READY = "none: one batch, kept on the GPU"
STEP_SECONDS = 0.02


def device_of(bench):
    try:
        return backend.require_device(bench.device)
    except ValueError as error:
        raise BenchmarkError(str(error)) from None


def unet_example():
    sys.path.insert(0, str(ROOT / "examples"))
    return import_module("train_unet")


def training(bench):
    """Does the GPU stay busy?

    The U-Net has nnU-Net's widths, 32 to 320. Each step reads its loss, as most loops do, which
    makes the host wait for the device.
    """
    device, size = device_of(bench), bench.side(augmentation.SIZE)
    _, shards = augmentation.tumours(bench, CHANNELS)
    on_device = partial(augmentation.our_patches, shards, size, device=device)
    loaders = {
        "ShardLoader, `augment=`": partial(on_device, Augment.nnunet()),
        "ShardLoader, `device_transform=`": partial(
            on_device, None, device_transform=Augment.nnunet()
        ),
    }
    if bench.has("batchgeneratorsv2"):
        patches = (partial(augmentation.in_memory, shards), peers.nnunet, size)
        loaders["DataLoader, nnU-Net's transforms"] = partial(
            augmentation.peer_patches, *patches, pin_memory=backend.has_streams(device)
        )
    widths = [4 * bench.count(width // 4, least=1) for width in WIDTHS]
    trial = partial(training_trial, device, widths, 3 * bench.seconds)
    trials = {(READY, None): partial(trial, partial(on_device, None, 0), is_kept=True)}
    for workers in sorted({2, bench.count(12, least=2)}):
        for name, make in loaders.items():
            trials[name, workers] = partial(trial, partial(make, workers))
    found = bench.compare(trials)
    for (name, workers), one in found.items():
        yield {
            "loader": name,
            "workers": workers,
            "patches/s, loading": one.get("loading"),
            "training": one["training"],
            "% of the first": one["training"].percent_of(found[READY, None]["training"]),
        }


def training_trial(device, widths, seconds, make_loader, is_kept=False):
    model = unet_example().UNet(CHANNELS, CLASSES, widths).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = functional.cross_entropy(model(batch["image"]), batch["mask"][:, 0].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        return len(batch["image"])

    batches = (
        {name: batch[name].to(device, non_blocking=True) for name in ("image", "mask")}
        for batch in make_loader()
    )
    timed = partial(rate, seconds=seconds, settle=partial(backend.synchronize, device))
    if is_kept:
        return {"training": timed(itertools.repeat(next(batches)), consume=step)}
    loading = timed(batches, consume=lambda batch: len(batch["image"]))
    return {"loading": loading, "training": timed(batches, consume=step)}


def copies(bench):
    """How fast do batches reach the GPU?

    A step multiplies matrices for about 20 ms, and then waits for the device.
    """
    device, workers = device_of(bench), bench.count(8, least=1)
    pin, speeds, idle = backend.has_streams(device), {}, {}
    for full in (VOLUMES, IMAGES):
        workload = full.sized(bench, times=2)
        shards, npy, size = workload.shards(bench), workload.npy(bench), workload.batch_size
        for path in (shards, npy):
            read_through(path)
        loaders = {
            "bare pinned copy": partial(one_buffer, workload, pin),
            "`ShardLoader(device=)`": partial(ours, shards, size, workers, device=device),
            "`ShardLoader(pin_memory=True)`": partial(ours, shards, size, workers, pin_memory=pin),
            "`DataLoader(pin_memory=True)`": partial(
                stock, MemmapDataset(npy), size, workers, pin_memory=pin
            ),
        }
        trial = partial(copying_trial, device, workload, 2 * bench.seconds)
        for name, one in bench.compare({n: partial(trial, m) for n, m in loaders.items()}).items():
            speeds.setdefault(name, {})[f"GB/s, {workload.name}"] = one["gb_per_second"]
            idle.setdefault(name, {})[f"% idle, {workload.name}"] = one["idle"]
    for name in speeds:
        yield {"way": name, **speeds[name], **idle[name]}


def one_buffer(workload, pin):
    shape, dtype = (workload.batch_size, *workload.shape), getattr(torch, workload.dtype)
    return itertools.repeat({"image": torch.ones(shape, dtype=dtype, pin_memory=pin)})


def copying_trial(device, workload, seconds, make_loader):
    synchronize = partial(backend.synchronize, device)
    side = 256 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)

    def multiply(times):
        start = time.perf_counter()
        for _ in range(times):
            matrix @ matrix
        synchronize()
        return time.perf_counter() - start

    multiply(3)  # This loads the kernel.
    times = max(round(STEP_SECONDS / (multiply(10) / 10)), 1)
    step_seconds = statistics.median(multiply(times) for _ in range(9))

    def step(image):
        image.view(-1)[:1] + 1  # The step waits for its batch.
        multiply(times)
        return 1

    batches = meter.endless(make_loader())
    images = (batch["image"].to(device, non_blocking=True) for batch in batches)
    samples = rate(images, seconds, consume=len, settle=synchronize)
    busy = rate(images, seconds, consume=step) * step_seconds
    return {"gb_per_second": samples * workload.sample_bytes / 1e9, "idle": 100 * max(1 - busy, 0)}


def quality(bench):
    """Does our augmentation train as well?

    A fifth of the cases are held out, and each repeat is a seed. For a seed, all three start from
    the same weights, and take the same steps on patches from the same places.
    """
    device, source = device_of(bench), bench.real_scans(required=True)
    shards = scans.converted(bench, source, normalize="zscore", split="train=0.8,val=0.2")
    arms = {"none": no_augmentation, "`Augment.nnunet()`": our_augmentation}
    if bench.has("batchgeneratorsv2"):
        arms["nnU-Net's transforms"] = nnunet_augmentation
    effort = {"per_volume": bench.count(50, least=1), "workers": bench.count(8, least=0)}
    trial = partial(quality_trial, shards, device, bench.side(32), **effort)
    for name, arm in arms.items():
        scores = [isolated(partial(trial, arm, seed)) for seed in range(bench.repeats)]
        yield {
            "augmentation": name,
            "mean Dice": f"{statistics.mean(scores):.3f}",
            "by seed": ", ".join(f"{score:.3f}" for score in scores),
        }


def no_augmentation(volumes, size):
    return {}


def our_augmentation(volumes, size):
    return {"augment": Augment.nnunet()}


def nnunet_augmentation(volumes, size):
    """A transform that cuts the patch again from memory, with the margin that nnU-Net needs."""
    make_patch, cases = peers.nnunet(size), {case["key"]: case for case in volumes}

    def transform(patch):
        case = cases[patch["key"]]
        image, mask = make_patch(case["image"], case["mask"], None, patch["origin"].tolist())
        return {"image": image, "mask": mask}

    return {"transform": transform}


def quality_trial(shards, device, size, arm, seed, per_volume, workers):
    example = unet_example()
    torch.set_num_threads(1)
    volumes, held_out = (ShardDataset(shards, split=split) for split in ("train", "val"))
    patches = RandomPatches(volumes, size, per_volume, 0.33, **arm(volumes, size))
    loader = ours(patches, 2, workers, seed=seed, device=device)
    torch.manual_seed(seed)
    options = SimpleNamespace(size=size, classes=3, predictions=shards.with_name("predictions"))
    model = example.UNet(len(volumes[0]["image"]), options.classes).to(device)
    with contextlib.redirect_stdout(io.StringIO()):
        example.train(model, loader, epochs=2)
        scores = example.validate(model.eval(), held_out, options, device)
    return torch.stack(scores).mean().item()
