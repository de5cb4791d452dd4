"""2D augmentation against albumentations, and ImageNet's recipes from JPEG files.

Every loader has two workers. The peers hold their arrays, or their files' bytes, in memory. The
JPEGs are made from the photo that $BENCHMARK_PHOTO names, or else from noise.
"""

import io
import os
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import shardloader
from benchmarks.compression import random_box, write_photos
from benchmarks.contenders import stock
from benchmarks.harness import interleaved, median, rounded, table, touch, with_spread
from benchmarks.workloads import DATA, files_under, warm
from shardloader import Augment, ShardDataset, ShardLoader
from shardloader.bench import meter

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for its version.

REAL_PHOTO = os.environ.get("BENCHMARK_PHOTO")
WORKERS, OURS = 2, "ShardLoader"
DEGREES, ZOOMS, JITTER = 30, (0.8, 1.25), 0.25
PHOTO, RESIZE, CROP = (500, 375), 256, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = Augment(rotate=DEGREES, scale=ZOOMS, flip=(1,), brightness=JITTER, contrast=JITTER)
TRAINING = Augment(resized_crop=CROP, flip=(1,), normalize=(MEAN, STD))
EVALUATION = Augment(resize=RESIZE, center_crop=CROP, normalize=(MEAN, STD))


@dataclass(frozen=True)
class Arrays:
    shape: tuple[int, int, int]
    dtype: str
    length: int
    has_mask: bool = False

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        values = np.random.default_rng(index).random(self.shape, np.float32)
        image = values if self.dtype == "float32" else (256 * values).astype(self.dtype)
        mask = {"mask": (4 * values).astype(np.uint8)} if self.has_mask else {}
        return {"image": image, **mask, "label": index % 10}

    def shards(self):
        path = DATA / f"pictures-{self.length}x{self.shape[-1]}.shards"
        if not (path / "manifest.json").exists():
            shardloader.convert(self, path)
        return path


@dataclass(frozen=True)
class Photos:
    length: int

    @property
    def name(self):
        return f"photos-{self.length}-{Path(REAL_PHOTO or 'generated').stem}"

    def files(self):
        root = DATA / self.name
        if not root.exists():
            DATA.mkdir(parents=True, exist_ok=True)
            write_photos(root, self.length, PHOTO, REAL_PHOTO)
        return root

    def shards(self):
        path = DATA / f"{self.name}.shards"
        if not (path / "manifest.json").exists():
            shardloader.convert(self.files(), path, compress=True)
        return path


class InMemory:
    def __init__(self, items, change):
        self.items, self.change = items, change

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return {**self.change(self.items[index]), "label": index % 10}


def ours(data, augment):
    warm(path := data.shards())
    dataset = ShardDataset(path, augment=augment)
    dataset.fields = [name for name in dataset.fields if name != "key"]
    return dataset


def with_albumentations(data, augment):
    import albumentations as steps
    import cv2

    cv2.setNumThreads(1)  # Each worker has one core.
    flip, normalize = steps.HorizontalFlip(), steps.Normalize(MEAN, STD)
    recipes = {
        STEPS: [
            steps.Affine(ZOOMS, rotate=(-DEGREES, DEGREES), keep_ratio=True, p=1),
            flip,
            steps.RandomBrightnessContrast(JITTER, JITTER, p=1),
        ],
        TRAINING: [steps.RandomResizedCrop((CROP, CROP)), flip, normalize],
        EVALUATION: [steps.SmallestMaxSize(RESIZE), steps.CenterCrop(CROP, CROP), normalize],
    }
    recipe = steps.Compose([*recipes[augment], steps.ToTensorV2(transpose_mask=True)])
    if isinstance(data, Photos):
        files = [np.fromfile(path, np.uint8) for path in files_under(data.files())]
        return InMemory(files, lambda file: recipe(image=cv2.imdecode(file, cv2.IMREAD_COLOR_RGB)))
    arrays = [
        {
            name: array.transpose(1, 2, 0).copy()
            for name, array in data[n].items()
            if name != "label"
        }
        for n in range(len(data))
    ]
    return InMemory(arrays, lambda sample: recipe(**sample))


def with_pillow(data, augment):
    """The calls that torchvision's transforms make."""
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))

    def change(file):
        picture = Image.open(io.BytesIO(file)).convert("RGB")
        if augment == TRAINING:
            picture = picture.crop(random_box(*picture.size)).resize((CROP, CROP), Image.BILINEAR)
            picture = ImageOps.mirror(picture) if random.random() < 0.5 else picture
        else:
            size = [RESIZE * side // min(picture.size) for side in picture.size]
            left, top = (round((side - CROP) / 2) for side in size)
            picture = picture.resize(size, Image.BILINEAR).crop(
                (left, top, left + CROP, top + CROP)
            )
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous()
        return {"image": pixels.float().div_(255).sub_(mean).div_(std)}

    return InMemory([path.read_bytes() for path in files_under(data.files())], change)


def works(scale):
    """By title: the data, the batch size, the steps and the peers."""

    def many(count):
        return max(int(count * scale), 4)

    one = {"albumentations": with_albumentations}
    both = {"OpenCV and albumentations": with_albumentations, "Pillow": with_pillow}
    return {
        "256² slices with masks": (
            Arrays((1, 256, 256), "float32", many(4096), True),
            32,
            STEPS,
            one,
        ),
        "224² pictures": (Arrays((3, 224, 224), "uint8", many(4096)), 64, STEPS, one),
        "32² pictures": (Arrays((3, 32, 32), "uint8", many(50_000)), 256, STEPS, one),
        "ImageNet's training, from JPEGs": (Photos(many(4096)), 64, TRAINING, both),
        "ImageNet's evaluation, from JPEGs": (Photos(many(4096)), 64, EVALUATION, both),
    }


def trial(make, data, batch_size, augment, seconds):
    warnings.simplefilter("ignore")
    try:
        dataset = make(data, augment)
    except ImportError as error:
        return {"missing": error.name}
    if make is ours:
        loader = ShardLoader(dataset, batch_size, True, num_workers=WORKERS)
    else:
        loader = stock(dataset, batch_size, WORKERS, multiprocessing_context="fork")
    batches = meter.endless(loader)
    meter.measure_speed(batches, touch, seconds / 2)
    speed = meter.measure_speed(batches, touch, 2 * seconds)
    return {"rate": speed.rate, "cpu_us": 1e6 * speed.cpu_seconds / speed.samples}


def run(effort):
    results = {}
    for title, (data, batch_size, augment, peers) in works(effort.scale).items():
        data.shards()
        trials = {
            name: (trial, make, data, batch_size, augment, effort.seconds)
            for name, make in {OURS: ours, **peers}.items()
        }
        results[title] = interleaved(trials, effort.repeats)
    return results


def report(results):
    rows = []
    for title, contenders in results.items():
        our_rate = median(contenders[OURS]["rate"])
        for name, one in contenders.items():
            if "missing" in one:
                rows.append([title, name, f"not run: {one['missing'][0]} is not installed", "", ""])
                continue
            ratio = "" if name == OURS else f"{our_rate / median(one['rate']):.1f}x"
            rows.append(
                [title, name, with_spread(one["rate"]), rounded(median(one["cpu_us"])), ratio]
            )
    return table(["work", "loader", "samples/s", "CPU µs each", "ShardLoader is"], rows)
