"""A Hugging Face dataset on disk, with its class names: Parquet files, or what save_to_disk wrote.

python converters/hugging_face.py food.shards food101/data --compress
"""

import argparse
import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardloader

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")


def batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix == ".parquet":
        with pq.ParquetFile(path) as file:
            yield from file.iter_batches(batch_size=64)
    else:
        with pa.memory_map(str(path)) as file:
            yield from pa.ipc.open_stream(file)


def class_names(path: Path) -> dict[str, list[str]]:
    """For each ClassLabel column. The library writes them into the file's schema."""
    schema = pq.read_schema(path) if path.suffix == ".parquet" else pa.ipc.open_stream(path).schema
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {name: one["names"] for name, one in features.items() if is_class_label(one)}


def is_class_label(feature: object) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def fields(name: str, cell: pa.Scalar, folder: Path) -> Iterator[tuple[str, object]]:
    """A picture becomes a file, a dict a field for each entry, and a list of texts JSON."""
    kind, depth, value = cell.type, 0, cell.as_py()
    while hasattr(kind, "value_type"):  # The type decides, since a list may be empty.
        kind, depth = kind.value_type, depth + 1
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        yield name, folder / value["path"] if value["bytes"] is None else io.BytesIO(value["bytes"])
    elif isinstance(value, dict):
        for inner, entry in cell.items():
            yield from fields(f"{name}_{inner}", entry, folder)
    elif isinstance(value, list) and not pa.types.is_primitive(kind):
        yield name, json.dumps(value)
    elif value == []:
        yield name, pa.array([], kind).to_numpy(zero_copy_only=False).reshape((0,) * depth)
    else:
        yield name, value


def rows(path: Path) -> Iterator[dict[str, object]]:
    for batch in batches(path):
        for cells in zip(*batch.columns, strict=True):
            named = zip(batch.schema.names, cells, strict=True)
            yield dict(field for name, cell in named for field in fields(name, cell, path.parent))


class Split:
    def __init__(self, name: str, files: list[Path], label: str | None) -> None:
        if len(folders := {str(path.parent) for path in files}) > 1:
            raise shardloader.SourceError(f"{sorted(folders)} each hold a {name} split. Give one.")
        names = class_names(files[0])
        if label and label not in names:
            raise shardloader.SourceError(f"{files[0]} has classes for {list(names)}, not {label}.")
        self.name, self.files = name, files
        self.label = label or ("label" if "label" in names else next(iter(names), None))
        self.classes = names.get(self.label, [])

    def __iter__(self) -> Iterator[dict[str, object]]:
        for index, row in enumerate(row for path in self.files for row in rows(path)):
            if self.label and self.label != "label" and "label" in row:
                row["other_label"] = row.pop("label")
            if self.label and (number := row.pop(self.label)) != -1:  # A test set's are all -1.
                row["label"] = number
            yield {"key": f"{self.name}/{index}", **row}


def split_in(name: str) -> str | None:
    """A split's word keeps its name. A longer name, as in mnist_test, gives train, val or test."""
    if name.lower() in SPLITS:
        return name.lower()
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {SPLITS.get(word.lower().removesuffix("set")) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def split_of(path: Path, root: Path) -> str | None:
    """As in train-00000-of-00002.parquet, train/data-00000-of-00002.arrow or mnist_test.parquet."""
    if path.suffix == ".arrow" and path.name.startswith("data-"):
        return None if path.parent == root else path.parent.name
    names = path.relative_to(root).with_suffix("").parts[::-1]
    exact = [word for name in names for word in re.split("[-.]", name.lower()) if word in SPLITS]
    numbered = re.findall(r"(\w+)-\d{5}-of-\d{5}", path.name)
    return next(filter(None, [*exact, *numbered, *map(split_in, names)]), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("dataset", type=Path, help="a folder, or one file")
    parser.add_argument("--label", help="the column of classes, if there are several")
    parser.add_argument("--masks", nargs="+", default=[], help="columns that are segmentations")
    parser.add_argument("--role", action="append", default=[], metavar="NAME=ROLE")
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--size", type=int, help="resize pictures to this many pixels a side")
    parser.add_argument("--compress", action="store_true", help="keep JPEGs and PNGs as they are")
    parser.add_argument("--on-error", choices=["fail", "skip"], default="fail")
    options = vars(parser.parse_args())
    source, label, files = options.pop("dataset"), options.pop("label"), defaultdict(list)
    root = source if source.is_dir() else source.parent
    for path in sorted(source.rglob("[!.]*")) if source.is_dir() else [source]:
        if path.suffix in (".parquet", ".arrow") and not path.name.startswith("cache-"):
            files[split_of(path, root)].append(path)
    if not files:
        parser.error(f"{source} holds no .parquet or .arrow files")
    if None in files and len(files) > 1:
        parser.error(
            f"{files[None][0]} has no split in its name, while other files have. "
            "Put train, val or test into its name, or move it away"
        )
    splits = {name or "train": Split(name or "train", one, label) for name, one in files.items()}
    if not all("=" in text for text in options["role"]):
        parser.error("give --role a field and its role, as in depth=image")
    roles = dict.fromkeys(options.pop("masks"), "mask")
    roles |= dict(text.rsplit("=", 1) for text in options.pop("role"))
    try:
        summary = shardloader.convert(splits, roles=roles, **options)
    except ValueError as error:  # Such as a role that is unknown, or that does not fit.
        sys.exit(str(error))
    classes = max(len(split.classes) for split in splits.values())
    print(f"Wrote {summary.samples} samples of {classes} named classes to {options['output']}")
    print("Splits:", ", ".join(splits))


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
