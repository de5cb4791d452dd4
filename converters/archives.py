"""Pictures in class folders inside tars or zips, and ImageNet's tar of class tars.

python converters/archives.py imagenet.shards train=ILSVRC2012_img_train.tar --compress
"""

import argparse
import io
import re
import sys
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO

import shardloader

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".tif", ".tiff")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")

Member = tuple[PurePosixPath, Callable[[], IO[bytes]]]
Folders = tuple[str, ...]
Place = tuple[str, Folders]  # An argument, and the folders around a picture in its archive.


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


def split_in(name: str) -> str | None:
    """A split's word keeps its name. A longer name, as in mnist_test, gives train, val or test."""
    if name.lower() in SPLITS:
        return name.lower()
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {SPLITS.get(word.lower().removesuffix("set")) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def names_at(depth: int, paths: set[Folders]) -> set[str]:
    return {path[depth] for path in paths if depth < len(path)}


def split_depth(paths: set[Folders]) -> int | None:
    """The level of the splits. train/ beside truck/ is a class, unless it holds several folders."""
    levels = {}
    for depth in range(max(map(len, paths))):
        names = names_at(depth, paths)
        splits = set(filter(split_in, names))
        inside = [{p for p in paths if p[depth : depth + 1] == (name,)} for name in splits]
        has_classes = any(len(names_at(depth + 1, one)) > 1 for one in inside)
        if splits == names or has_classes or sum(name.lower() in SPLITS for name in names) > 1:
            levels[depth] = len(set(map(split_in, splits)))
    return max(levels, key=levels.get, default=None)


def classes_of(paths: set[Folders]) -> dict[Folders, str]:
    """Each path's folder at the first level where they differ."""
    for depth in range(max(map(len, paths))):
        if len(names_at(depth, paths)) > 1:
            return {path: path[depth] for path in paths if depth < len(path)}
    return {}


def splits_and_classes(places: list[Place]) -> dict[Place, tuple[str | None, str | None]]:
    found, by_archive, by_split = {}, defaultdict(set), defaultdict(set)
    arguments = {argument for argument, _ in places}
    depths = {one: split_depth({path for a, path in places if a == one}) for one in arguments}
    for argument, path in places:
        depth, split, rest = depths[argument], None, path
        if depth is not None and depth < len(path):
            split, rest = split_in(path[depth]), path[:depth] + path[depth + 1 :]
        split = argument.rpartition("=")[0] or split
        found[argument, path] = split, rest
        by_archive[argument, split].add(rest)
        by_split[split].add(rest)
    within = {group: classes_of(paths) for group, paths in by_archive.items()}
    across = {split: classes_of(paths) for split, paths in by_split.items()}
    known = {name for one in within.values() for name in one.values()}
    for (argument, path), (split, rest) in found.items():
        # A folder without siblings is a class if it is one elsewhere, or if the archives differ.
        lone = next((name for name in rest if name in known), across[split].get(rest))
        found[argument, path] = split, within[argument, split].get(rest, lone)
    return found


def pictures(arguments: list[str]) -> Iterator[tuple[Place, str, Member]]:
    """Each picture's place and archive."""
    for argument in arguments:
        archive = argument.rpartition("=")[2]
        try:
            with open(archive, "rb") as file:
                for member in members(file):
                    yield (argument, member[0].parent.parts), archive, member
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise shardloader.SourceError(f"{archive} is no whole tar or zip: {error}") from error


@dataclass
class Split:
    arguments: list[str]
    name: str | None
    classes: list[str]
    found: dict[Place, tuple[str | None, str | None]]

    def __iter__(self) -> Iterator[dict[str, object]]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        for place, archive, (path, open_member) in pictures(self.arguments):
            split, label = self.found[place]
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
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--size", type=int, help="resize pictures to this many pixels a side")
    parser.add_argument("--compress", action="store_true", help="keep JPEGs and PNGs as they are")
    parser.add_argument("--on-error", choices=["fail", "skip"], default="fail")
    options = vars(parser.parse_args())
    archives = options.pop("archives")
    found = splits_and_classes(list(dict.fromkeys(place for place, _, _ in pictures(archives))))
    classes = sorted({label for _, label in found.values() if label})
    splits = {split: Split(archives, split, classes, found) for split, _ in found.values()}
    if None in splits and len(splits) > 1:
        archive, path = next(place for place, (split, _) in found.items() if not split)
        parser.error(
            f"the pictures in {PurePosixPath(archive, *path)} have no split, while others have. "
            "Move them into a split's folder, or name their archive's split, as in train=a.tar"
        )
    trained = {label for split, label in found.values() if SPLITS.get(split) == "train"}
    if trained and (unknown := set(classes) - trained):
        parser.error(f"the folders {sorted(unknown)[:5]} are no classes of the training split")
    summary = shardloader.convert(splits.get(None, splits), **options)
    print(f"Wrote {summary.samples} samples of {len(classes)} classes to {options['output']}")
    print("Splits:", ", ".join(filter(None, splits)) or "none")


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
