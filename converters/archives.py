"""Pictures in class folders inside tars or zips, and ImageNet's tar of class tars.

python converters/archives.py imagenet.shards train=ILSVRC2012_img_train.tar --compress
"""

import argparse
import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO

import shardloader

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".tif", ".tiff")
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Member = tuple[PurePosixPath, Callable[[], IO[bytes]]]


def members(file: IO[bytes], folder: str = "") -> Iterator[Member]:
    """Each picture's name, and how to open it. A tar inside counts as a folder."""
    for name, open_member in entries(file):
        path = PurePosixPath(folder, name)
        if any(part.startswith(".") for part in path.parts):
            continue
        if path.suffix.lower() == ".tar":
            yield from members(open_member(), str(path.with_suffix("")))
        elif path.suffix.lower() in PICTURES:
            yield path, open_member


def entries(file: IO[bytes]) -> Iterator[tuple[str, Callable[[], IO[bytes]]]]:
    if tarfile.is_tarfile(file):
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            yield from ((one.name, partial(tar.extractfile, one)) for one in tar if not one.isdir())
    else:
        with zipfile.ZipFile(file) as archive:
            yield from ((name, partial(archive.open, name)) for name in archive.namelist())


def split_and_class(folders: tuple[str, ...]) -> tuple[str | None, str | None]:
    """The class is the folder below the split's, or else the one that the picture lies in."""
    for depth, name in enumerate(folders):
        if name.lower() in SPLITS:
            return SPLITS[name.lower()], next(iter(folders[depth + 1 :]), None)
    return None, folders[-1] if folders else None


def pictures(arguments: list[str]) -> Iterator[tuple[str | None, str | None, str, Member]]:
    """Each picture's split, class and archive."""
    for argument in arguments:
        named_split, _, archive = argument.rpartition("=")
        try:
            with open(archive, "rb") as file:
                for member in members(file):
                    split, label = split_and_class(member[0].parent.parts)
                    yield named_split or split, label, archive, member
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise shardloader.SourceError(f"{archive} is no whole tar or zip: {error}") from error


@dataclass
class Split:
    arguments: list[str]
    name: str | None
    classes: list[str]

    def __iter__(self) -> Iterator[dict[str, object]]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        for split, label, archive, (path, open_member) in pictures(self.arguments):
            if split == self.name:
                with open_member() as member:
                    image = io.BytesIO(member.read())
                image.name = f"{archive}: {path}"  # What messages call it.
                sample = {"key": f"{PurePosixPath(archive).name}/{path}", "image": image}
                yield sample | ({"label": numbers[label]} if label else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("archives", nargs="+", metavar="[SPLIT=]ARCHIVE")
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--size", type=int, help="resize pictures to this many pixels a side")
    parser.add_argument("--compress", action="store_true", help="keep JPEGs and PNGs as they are")
    parser.add_argument("--on-error", choices=["fail", "skip"], default="fail")
    options = vars(parser.parse_args())
    archives = options.pop("archives")
    found = dict.fromkeys((split, label) for split, label, _, _ in pictures(archives))
    classes = sorted({label for _, label in found if label})
    splits = {split: Split(archives, split, classes) for split, _ in found}
    if None in splits and len(splits) > 1:
        parser.error("only some pictures have a split. Name each archive's, as in train=a.tar")
    trained = {label for split, label in found if split == "train"}
    if trained and (unknown := set(classes) - trained):
        parser.error(f"the folders {sorted(unknown)[:5]} are no classes of the training split")
    summary = shardloader.convert(splits.get(None, splits), **options)
    print(f"Wrote {summary.samples} samples of {len(classes)} classes to {options['output']}")


if __name__ == "__main__":
    main()
