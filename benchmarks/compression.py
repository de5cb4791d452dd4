"""What --compress costs and saves: size, patches, augmentation, photos and conversion time.

    python -m benchmarks.compression [PART...] [--volumes 8] [--sources DIR...] [--photo FILE]

The scans are generated. `--sources` adds real folders to the table of sizes, and `--photo` makes
the JPEGs from a real photo. Every loader gets one worker for each core.
"""

import argparse
import json
import math
import random
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import nibabel
import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

import shardloader
from benchmarks.contenders import CORES, stock
from benchmarks.conversion import convert_dataset, head, seconds
from benchmarks.harness import interleaved, median, table_of_records, touch, with_spread
from benchmarks.patches import BATCH_SIZE, EXTENT, PER_VOLUME, SIZE, pairs, with_monai
from benchmarks.workloads import files_under, warm
from shardloader import RandomPatches, ShardDataset, ShardLoader
from shardloader.bench import meter
from shardloader.shards.encodings import cache

PARTS = ("sizes", "patches", "augmented", "photos", "conversion")
PHOTO_SIZES = ((500, 375), (1800, 1200))
CROP, PHOTO_BATCH_SIZE = 224, 32


def write_scans(root, count, shape):
    """Distinct heads with masks, gzipped at gzip's default level as most tools do."""
    nibabel.openers.Opener.default_compresslevel = 6
    for folder in ("imagesTr", "labelsTr"):
        (root / folder).mkdir(parents=True)
    for index in range(count):
        image = head(shape, index)
        mask = (np.roll(head(shape, 0) != 0, shape[0] // 3, 0) & (image != 0)).astype(np.uint8)
        for folder, array in (("imagesTr", image), ("labelsTr", mask)):
            nibabel.Nifti1Image(array, np.eye(4)).to_filename(root / folder / f"{index}.nii.gz")
    return root


def write_photos(root, count, size, photo):
    """JPEGs of quality 90. All differ, since equal ones might be decoded only once."""
    picture = Image.open(photo).convert("RGB") if photo else textured(size)
    pixels = np.asarray(ImageOps.fit(picture, size))
    root.mkdir()
    for index in range(count):
        shifted = np.roll(pixels, divmod(index, size[0]), (0, 1))
        Image.fromarray(shifted).save(root / f"{index}.jpg", quality=90)
    return root


def textured(size):
    """Noise at several scales, which JPEG compresses about as well as a photo."""
    rng, total = np.random.default_rng(0), 0
    for step, weight in ((64, 0.5), (16, 0.25), (4, 0.15), (1, 0.1)):
        noise = rng.integers(0, 256, (size[1] // step + 1, size[0] // step + 1, 3), np.uint8)
        layer = Image.fromarray(noise).resize(size).filter(ImageFilter.SMOOTH)
        total = total + weight * np.asarray(layer)
    return Image.fromarray(total.astype(np.uint8))


def converted(source, **options):
    output = source.with_name("-".join([source.name, *map(str, options.values()), "shards"]))
    return shardloader.convert(source, output, **options).path


def sizes(sources, folder):
    """The whole output folder, over the files that it was made from."""
    rows = []
    for source in sources:
        for steps in ({}, {"normalize": "zscore"}):
            row = {"source": source.name + ", z-scored" * bool(steps)}
            for to, codec in (
                ("arrow", None),
                ("arrow", "zstd"),
                ("hdf5", "deflate"),
                ("arrow", "lz4"),
            ):
                summary = shardloader.convert(source, folder / "sized", to, codec=codec, **steps)
                nbytes = sum(path.stat().st_size for path in files_under(summary.path))
                row[f"{to}, {codec or 'raw'}"] = nbytes / summary.source_bytes
                shutil.rmtree(summary.path)
            rows.append(row)
            if "affine" not in summary.fields:  # Pictures are not z-scored on disk.
                break
    return rows


def our_patches(path, size=SIZE, augmented=False):
    augment = {"augment": shardloader.Augment.nnunet()} if augmented else {}
    patches = RandomPatches(ShardDataset(path), size, PER_VOLUME, **augment)
    return ShardLoader(patches, BATCH_SIZE, shuffle=True, num_workers=CORES)


def monai_patches(path):
    return with_monai(path, CORES, cached=False)


def write_blosc2(scans):
    """Through nnU-Net's own code: z-scored float32 and int16 masks, blocked for the patch."""
    from nnunetv2.training.dataloading import nnunet_dataset as nnunet

    (root := scans.with_name("blosc2")).mkdir()
    for index, case in enumerate(pairs(scans)):
        image, mask = (np.asarray(nibabel.load(path).dataobj)[None] for path in case.values())
        image, mask = ((image - image.mean()) / image.std()).astype("f4"), mask.astype("i2")
        blocks, chunks = nnunet.comp_blosc2_params(image.shape, (SIZE,) * 3, 4)
        mask_blocks, mask_chunks = nnunet.comp_blosc2_params(mask.shape, (SIZE,) * 3, 2)
        nnunet.nnUNetDatasetBlosc2.save_case(
            image, mask, {}, str(root / str(index)), chunks, blocks, mask_chunks, mask_blocks
        )
    return root


class Blosc2Patches:
    """As nnU-Net's loader does: open a case, and slice it."""

    def __init__(self, path):
        from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

        self.cases = nnUNetDatasetBlosc2(str(path))

    def __len__(self):
        return len(self.cases.identifiers) * PER_VOLUME

    def __getitem__(self, index):
        image, mask, _, _ = self.cases.load_case(self.cases.identifiers[index // PER_VOLUME])
        origin = [np.random.randint(max(extent - SIZE, 0) + 1) for extent in image.shape[1:]]
        box = (slice(None), *(slice(at, at + SIZE) for at in origin))
        return {"image": image[box], "mask": mask[box]}


def blosc2_patches(path):
    return stock(Blosc2Patches(path), BATCH_SIZE, CORES)


def our_photos(path):
    augment = shardloader.Augment(resized_crop=CROP, flip=(1,))
    return ShardLoader(
        ShardDataset(path, augment=augment), PHOTO_BATCH_SIZE, True, num_workers=CORES
    )


class PillowCrops:
    """The steps of torchvision's ImageFolder, RandomResizedCrop, flip and PILToTensor."""

    def __init__(self, path):
        self.files = files_under(path)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        picture = Image.open(self.files[index]).convert("RGB")
        picture = picture.crop(random_box(*picture.size)).resize((CROP, CROP), Image.BILINEAR)
        if random.random() < 0.5:
            picture = ImageOps.mirror(picture)
        return {"image": torch.from_numpy(np.array(picture)).permute(2, 0, 1)}


def random_box(width, height):
    while True:
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down


def pillow_photos(path):
    return stock(PillowCrops(path), PHOTO_BATCH_SIZE, CORES)


def trial(duration, make, path, *options):
    warnings.simplefilter("ignore")
    # A real dataset dwarfs the cache of decoded chunks, and this one does not. Workers are forked.
    cache.DECODED_BYTES = 1 << 20
    warm(path)
    batches = meter.endless(make(path, *options))
    next(batches)
    speed = meter.measure_speed(batches, touch, duration)
    return {"rate": speed.rate, "cpu_ms": 1000 * speed.cpu_seconds / speed.samples}


def race(contenders, options):
    """Each contender's speed, and how it compares with the first."""
    trials = {name: (trial, options.seconds, *call) for name, call in contenders.items()}
    results = interleaved(trials, options.repeats)
    first = median(next(iter(results.values()))["rate"])
    return [
        {
            "loader": name,
            "samples/s": with_spread(figures["rate"]),
            "CPU ms each": median(figures["cpu_ms"]),
            "over the first": median(figures["rate"]) / first,
        }
        for name, figures in results.items()
    ]


def patch_tables(scans, options):
    stored = {"MONAI on .nii.gz": (monai_patches, scans)} if find_spec("monai") else {}
    stored["--compress"] = (our_patches, converted(scans, codec="zstd"))
    stored["--compress --to hdf5"] = (our_patches, converted(scans, codec="deflate", to="hdf5"))
    yield "96-cubed int16 patches", race(stored, options)
    scored = {}
    if find_spec("nnunetv2") and find_spec("blosc2"):
        scored["nnU-Net's blosc2 arrays"] = (blosc2_patches, write_blosc2(scans))
    scored["--codec lz4"] = (our_patches, converted(scans, codec="lz4", normalize="zscore"))
    yield "96-cubed z-scored patches", race(scored, options)


def augmented_table(scans, size, options):
    contenders = {
        name: (our_patches, converted(scans, codec=codec, normalize="zscore"), size, True)
        for name, codec in (("uncompressed", None), ("--compress", "zstd"), ("--codec lz4", "lz4"))
    }
    return race(contenders, options)


def photo_table(photos, options):
    ours = (our_photos, converted(photos, codec="zstd"))
    return race({"Pillow, stock loader": (pillow_photos, photos), "--compress": ours}, options)


def conversion_times(sources, folder, repeats):
    rows, output = [], folder / "timed"
    for source, *flags in sources:
        times = {"raw": [], "compressed": []}
        for _ in range(repeats):
            for name, more in (("raw", []), ("compressed", ["--compress"])):
                times[name].append(seconds(*convert_dataset(source, output, CORES, *flags, *more)))
                shutil.rmtree(output)
        raw, compressed = map(median, times.values())
        rows.append(
            {
                "conversion": " ".join([source.name, *flags]),
                "seconds": raw,
                "with --compress": compressed,
                "ratio": compressed / raw,
            }
        )
    return rows


def tables(options, folder):
    parts = options.parts or PARTS
    scans = write_scans(folder / "scans", options.volumes, options.shape)
    counts = (options.photos, max(options.photos // 4, 1))
    photos = [
        write_photos(folder / "x".join(map(str, size)), count, size, options.photo)
        for size, count in zip(PHOTO_SIZES, counts, strict=False)
    ]
    if "sizes" in parts:
        yield "size over the source files", sizes([scans, photos[0], *options.sources], folder)
    if "patches" in parts:
        yield from patch_tables(scans, options)
    if "augmented" in parts:
        for size in (SIZE, 128):
            yield f"Augment.nnunet(), {size} cubed", augmented_table(scans, size, options)
    if "photos" in parts:
        for root in photos:
            yield f"random resized crop and flip, {root.name}", photo_table(root, options)
    if "conversion" in parts:
        arrow, hdf5, zscore = ("--to", "arrow"), ("--to", "hdf5"), ("--normalize", "zscore")
        runs = [(scans, *arrow), (scans, *hdf5), (scans, *arrow, *zscore), (photos[0], *arrow)]
        yield "conversion time", conversion_times(runs, folder, options.repeats)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{PARTS}; default: all")
    parser.add_argument("--volumes", type=int, default=8)
    parser.add_argument("--shape", type=int, nargs=3, default=EXTENT)
    parser.add_argument("--photos", type=int, default=1024, help="and a quarter as many large")
    parser.add_argument("--photo", type=Path, help="a real photo to make the JPEGs from")
    parser.add_argument("--sources", type=Path, nargs="*", default=[], help="real folders to size")
    parser.add_argument("--seconds", type=float, default=2, help="of each timing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        results = dict(tables(options, Path(name)))
    if options.json:
        print(json.dumps({"cores": CORES, **results}, indent=2))
        return
    for title, rows in results.items():
        print(f"## {title}\n\n{table_of_records(rows)}")


if __name__ == "__main__":
    main()
