"""Augmented 2D samples, against albumentations."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from benchmarks.measuring import WORKERS, files_under, rate, read_through
from benchmarks.workloads import ours, stock
from shardloader import Augment, ShardDataset, convert
from shardloader.bench import meter

DEGREES, ZOOMS, JITTER = 30, (0.8, 1.25), 0.25
PHOTO, RESIZE, CROP = (500, 375), 256, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = Augment(rotate=DEGREES, scale=ZOOMS, flip=(1,), brightness=JITTER, contrast=JITTER)
TRAINING = Augment(resized_crop=CROP, flip=(1,), normalize=(MEAN, STD))
EVALUATION = Augment(resize=RESIZE, center_crop=CROP, normalize=(MEAN, STD))


def speed(bench):
    """How fast are augmented pictures?

    Slices are float32, and pictures uint8 RGB. ImageNet's training is a resized crop and a flip,
    and its evaluation a resize and a centre crop. Both then normalise. Our JPEGs lie in compressed
    shards. Albumentations holds its arrays or its files' bytes in memory, and decodes with OpenCV.
    """
    for title, data, batch_size, augment in works(bench):
        loaders = {"ShardLoader": partial(our_pictures, data.shards(bench), augment, batch_size)}
        if bench.has("albumentations"):
            loaders["albumentations"] = partial(with_albumentations, data, augment, batch_size)
        found = bench.compare({n: partial(trial, one, bench.seconds) for n, one in loaders.items()})
        row = {"samples/s": title} | {name: one["rate"] for name, one in found.items()}
        if "albumentations" in row:
            row["our gain"] = row["ShardLoader"] / row["albumentations"]
        yield row


def works(bench):
    """The title, the data, the batch size and the steps."""
    few, many = bench.count(4096, least=4), bench.count(50_000, least=4)
    yield "256² slices with masks", Arrays((1, 256, 256), "float32", few, has_mask=True), 32, STEPS
    yield "224² pictures", Arrays((3, 224, 224), "uint8", few), 64, STEPS
    yield "32² pictures", Arrays((3, 32, 32), "uint8", many), 256, STEPS
    photos = Photos(bench.generated("photos", partial(write_photos, count=few)))
    yield "ImageNet's training", photos, 64, TRAINING
    yield "ImageNet's evaluation", photos, 64, EVALUATION


@dataclass(frozen=True)
class Arrays:
    shape: tuple[int, int, int]
    dtype: str
    length: int
    has_mask: bool = False

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {**self._arrays(index), "label": index % 10}

    def shards(self, bench):
        return bench.generated(f"pictures-{self.shape[-1]}.shards", partial(convert, self))

    def in_memory(self, recipe):
        samples = [
            {name: array.transpose(1, 2, 0).copy() for name, array in self._arrays(index).items()}
            for index in range(self.length)
        ]
        return InMemory(samples, lambda sample: recipe(**sample))

    def _arrays(self, index):
        values = np.random.default_rng(index).random(self.shape, np.float32)
        image = values if self.dtype == "float32" else (256 * values).astype(self.dtype)
        mask = {"mask": (4 * values).astype(np.uint8)} if self.has_mask else {}
        return {"image": image, **mask}


class Photos:
    def __init__(self, folder):
        self.folder = folder

    def shards(self, bench):
        return bench.generated("photos.shards", partial(convert, self.folder, compress=True))

    def in_memory(self, recipe):
        import cv2

        files = [np.fromfile(path, np.uint8) for path in files_under(self.folder)]
        return InMemory(files, lambda file: recipe(image=cv2.imdecode(file, cv2.IMREAD_COLOR_RGB)))


def write_photos(folder, count):
    """JPEGs of quality 90, from one real photo. All differ, or a cache might spare the decoding."""
    from sklearn.datasets import load_sample_image

    pixels = np.asarray(ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), PHOTO))
    folder.mkdir()
    for index in range(count):
        shifted = np.roll(pixels, divmod(index, PHOTO[0]), (0, 1))
        Image.fromarray(shifted).save(folder / f"{index}.jpg", quality=90)


class InMemory:
    def __init__(self, items, change):
        self.items, self.change = items, change

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return {**self.change(self.items[index]), "label": index % 10}


def our_pictures(shards, augment, batch_size):
    read_through(shards)
    dataset = ShardDataset(shards, augment=augment)
    dataset.fields = [name for name in dataset.fields if name != "key"]
    return ours(dataset, batch_size, WORKERS)


def with_albumentations(data, augment, batch_size):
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
    return stock(data.in_memory(recipe), batch_size, WORKERS)


def trial(make_loader, seconds):
    return {"rate": rate(meter.endless(make_loader()), seconds)}
