"""WebDataset tars: the files that share a name up to its first dot are one sample.

python converters/webdataset_tars.py train.shards train-*.tar --compress
"""

import argparse
import io
import itertools
import posixpath
import sys
import tarfile
from collections.abc import Iterator

import numpy as np

import shardloader


def members(path: str) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key, extension and content. A key ends at the first dot of the file's name."""
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            folder, name = posixpath.split(posixpath.normpath(member.name))
            stem, _, extension = name.partition(".")
            if member.isfile() and stem and extension:
                content = archive.extractfile(member).read()
                yield posixpath.join(folder, stem), extension.lower(), content


def decode(extension: str, content: bytes, title: str) -> tuple[str, object]:
    """A field's name and value. Add your dataset's own extensions here."""
    if extension in ("jpg", "jpeg", "png", "webp"):
        file = io.BytesIO(content)
        file.name = title  # What messages call it.
        return "image", file
    if extension == "cls":
        return "label", int(content)
    if extension.endswith("npy"):
        return extension.removesuffix(".npy"), np.load(io.BytesIO(content), allow_pickle=False)
    if extension in ("txt", "json"):
        return extension, content.decode()
    return extension.replace(".", "_"), content


def samples(paths: list[str]) -> Iterator[dict[str, object]]:
    for path in paths:
        for key, files in itertools.groupby(members(path), key=lambda member: member[0]):
            sample: dict[str, object] = {"key": key}
            for _, extension, content in files:
                title = f"{path}: {key}.{extension}"
                try:
                    name, value = decode(extension, content, title)
                except (OSError, ValueError) as error:
                    raise shardloader.SourceError(f"{title}: {error}") from error
                if name in sample:
                    raise shardloader.SourceError(f"{path}: {key} has two files for {name!r}.")
                sample[name] = value
            yield sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("tars", nargs="+")
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--size", type=int, help="resize pictures to this many pixels a side")
    parser.add_argument("--compress", action="store_true", help="keep JPEGs and PNGs as they are")
    parser.add_argument("--on-error", choices=["fail", "skip"], default="fail")
    options = vars(parser.parse_args())
    summary = shardloader.convert(samples(options.pop("tars")), **options)
    print(f"Wrote {summary.samples} samples to {options['output']}")


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
