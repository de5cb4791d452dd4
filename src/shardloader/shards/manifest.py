"""manifest.json: what a shard folder holds, and where. See docs/reference/format.md."""

from __future__ import annotations

import dataclasses
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

import shardloader
from shardloader.errors import OVERWRITE, FormatError
from shardloader.schema import (
    CODECS,
    ENCODINGS,
    NUMBER_TYPES,
    ROLES,
    TEXT_TYPES,
    Field,
    Role,
)
from shardloader.shards.files import publish
from shardloader.storage.locations import as_store
from shardloader.storage.pages import page_count, parse_page_checksums
from shardloader.storage.stores import Store

MANIFEST_NAME = "manifest.json"
FORMAT_NAME = "shardloader"
FORMAT_VERSION = 3
SUFFIXES = {"arrow": ".arrow", "hdf5": ".h5"}
TABLE_SUFFIX = ".feather"

_MAX_COUNT = 2**62  # Sums and offsets must fit an int64.
_T = TypeVar("_T")


@dataclass(frozen=True)
class Shard:
    """One file. Its samples come in blocks, within which each column is contiguous.

    `extents[field][column]` holds a byte offset and a byte length for each block, flattened.
    `split` belongs to version 1. `replaces` is the checksum of a version 1 shard that held the same
    samples in the same order: loader states know the shard by that. `page_checksums` lets a part
    of the file be checked (see storage/pages.py); release 0.1.0 wrote none.
    """

    file: str
    split: str | None
    nbytes: int
    checksum: str
    blocks: list[int]
    extents: dict[str, dict[str, list[int]]]
    replaces: str | None = None
    page_checksums: str | None = None

    @property
    def samples(self) -> int:
        return sum(self.blocks)


@dataclass(frozen=True)
class TableEntry:
    """The table's file, the columns that are fields of a sample, and the rows in each split."""

    file: str
    nbytes: int
    checksum: str
    fields: list[str]
    splits: dict[str | None, int]
    page_checksums: str | None = None


@dataclass(frozen=True)
class Manifest:
    """`settings` (what was asked for) and `source` (what was found) are free-form JSON.

    `fields` has every field in sample order, whether the shards or the table hold it. `writer` is
    the release that saved the manifest. legacy.py says what the earlier versions lack.
    """

    container: str
    fields: dict[str, Field]
    shards: list[Shard]
    classes: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    source: dict[str, Any] = dataclasses.field(default_factory=dict)
    table: TableEntry | None = None
    writer: str | None = dataclasses.field(default=None, compare=False)
    version: int = FORMAT_VERSION

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def splits(self) -> dict[str | None, int]:
        """Samples in each split. An unsplit dataset has the one key None."""
        if self.table is not None:
            return dict(self.table.splits)
        counts: dict[str | None, int] = {}
        for shard in self.shards:
            counts[shard.split] = counts.get(shard.split, 0) + shard.samples
        return counts

    @property
    def files(self) -> list[str]:
        """Every file of the folder, apart from the manifest itself."""
        return [shard.file for shard in self.shards] + ([self.table.file] if self.table else [])

    @property
    def table_files(self) -> list[str]:
        """Those that the table of samples is read from."""
        return [self.table.file] if self.table else self.files

    def save(self, folder: Path) -> None:
        """Write atomically. The folder is the new version from this moment."""
        document = json.loads(json.dumps(self.to_json()))  # As a reader will see it.
        if self.version > 2:
            document["checksum"] = _checksum_of(document)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        partial = folder / f".{MANIFEST_NAME}.partial"
        partial.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())
        publish(partial, folder / MANIFEST_NAME)

    def to_json(self) -> dict[str, Any]:
        document = {
            "format": FORMAT_NAME,
            "version": self.version,
            "writer": shardloader.__version__,
            "container": self.container,
            "fields": fields_to_json(self.fields),
            "classes": self.classes,
            "settings": self.settings,
            "source": self.source,
            "shards": [_shard_to_json(shard, self.version) for shard in self.shards],
        }
        if self.table is not None:
            splits = [{"name": name, "samples": count} for name, count in self.splits.items()]
            document["table"] = {**vars(self.table), "splits": splits}
        return document

    @classmethod
    def load(cls, folder: Path | Store) -> Manifest:
        store = as_store(folder)
        if store.folder is not None and not store.folder.is_dir():
            raise FormatError(
                f"{store.path} is not a folder. Give the one that convert-dataset wrote."
            )
        try:
            text = store.read(MANIFEST_NAME)
        except FileNotFoundError:
            raise FormatError(
                f"{store.path} has no {MANIFEST_NAME}: it is not a shard folder, or its conversion "
                "is unfinished. Run convert-dataset to make or finish it."
            ) from None
        return cls.parse(text, store.describe(MANIFEST_NAME))

    @classmethod
    def parse(cls, text: bytes, path: str) -> Manifest:
        """Raises FormatError, naming `path`, unless `text` is a whole and consistent manifest."""
        try:
            return _manifest_from_json(json.loads(text, object_pairs_hook=_object), path)
        except (RecursionError, ValueError) as error:
            raise FormatError(
                f"{path} is damaged: {error}. Copy it again, or convert again with {OVERWRITE}."
            ) from None


# What the JSON must look like. Keys that are not named here are ignored.
class _Split(Struct):
    samples: Annotated[int, Meta(ge=1)]
    name: str | None = None


class _Skipped(Struct):
    key: str
    reason: str


class _Settings(TypedDict, total=False):
    ignore_label: int | None
    fields: dict[str, list[str]] | None
    roles: dict[str, Role] | None


class _Source(TypedDict, total=False):
    layout: str
    table: str
    table_path: str
    bare_arrays: bool
    channels: list[str]
    class_counts: list[int]
    mask_classes: dict[str, Any]
    figures: dict[str, Any]
    stages: list[dict[str, Any]]
    skipped: list[_Skipped]
    withdrawn: list[str]
    former_subjects: dict[str, tuple[Any, Any]]


class _Document(Struct):
    container: str
    fields: dict[str, dict[str, Any]]
    classes: list[str]
    settings: _Settings
    source: _Source
    shards: list[dict[str, Any]]
    table: dict[str, Any] | None = None
    writer: str | None = None
    checksum: str | None = None


def fields_to_json(fields: Mapping[str, Field]) -> dict[str, Any]:
    return {name: field.to_json() for name, field in fields.items()}


def fields_from_json(entries: Mapping[str, Any], path: str = "") -> dict[str, Field]:
    return {name: _field_from_json(one, f"field {name!r}", path) for name, one in entries.items()}


def _shard_to_json(shard: Shard, version: int) -> dict[str, Any]:
    entry = {key: value for key, value in vars(shard).items() if value is not None}
    return {**entry, "split": shard.split} if version == 1 else entry


def _checksum_of(document: Mapping[str, Any]) -> str:
    """Of the entries that decide a sample's values. How the file is laid out plays no part."""
    keys = ("version", "container", "fields", "classes", "shards", "table")
    entries = [document.get(key) for key in keys]
    return f"xxh3_64:{xxh3_64_hexdigest(json.dumps(entries, sort_keys=True).encode())}"


def _manifest_from_json(document: object, path: str) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise FormatError(f"{path} is not a shard manifest. Run convert-dataset to make one.")
    version = _typed(document.get("version"), int, "'version'")
    _require_known(path, "format version", version, range(1, FORMAT_VERSION + 1))
    found = _typed(document, _Document, "the manifest")
    _require_known(path, "container", found.container, SUFFIXES)
    if (version == 1) != (found.table is None):
        raise ValueError(f"it has {'a' if version == 1 else 'no'} table, unlike version {version}")
    manifest = Manifest(
        found.container,
        fields_from_json(found.fields, path),
        [_shard_from_json(entry, SUFFIXES[found.container], path) for entry in found.shards],
        found.classes,
        document["settings"],
        document["source"],
        None if found.table is None else _table_from_json(found.table, path),
        found.writer,
        version,
    )
    _require_consistent(manifest)
    if found.checksum is not None and found.checksum != _checksum_of(document):
        raise ValueError("it fails its own checksum")
    return manifest


def _field_from_json(entry: Any, what: str, path: str) -> Field:
    known = {"encoding": ENCODINGS, "codec": CODECS, "role": ROLES}
    for key, values in {**known, "dtype": NUMBER_TYPES + TEXT_TYPES}.items():
        if isinstance(entry.get(key), str):
            _require_known(path, f"{what} with {key}", entry[key], values)
    try:
        return Field.from_json(entry)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"in {what}: {error}") from None


def _shard_from_json(entry: dict[str, Any], suffix: str, path: str) -> Shard:
    shard = _typed({"split": None, **entry}, Shard, f"the shard {reprlib.repr(entry.get('file'))}")
    _require_sound(shard, suffix, path)
    if min(shard.blocks, default=0) < 1 or not shard.samples <= shard.nbytes <= _MAX_COUNT:
        blocks = reprlib.repr(shard.blocks)
        raise ValueError(f"{shard.file} cannot have the blocks {blocks} in {shard.nbytes} bytes")
    for name, columns in shard.extents.items():
        if any(len(extents) != 2 * len(shard.blocks) for extents in columns.values()):
            what = f"field {name!r} of {shard.file}"
            raise ValueError(f"{what} does not have an offset and a length for each block")
    return shard


def _table_from_json(entry: dict[str, Any], path: str) -> TableEntry:
    splits = _typed(entry.get("splits"), list[_Split], "the table's splits")
    _require_unique("the split", (split.name for split in splits))
    table = _typed({**entry, "splits": {}}, TableEntry, "the table")
    _require_sound(table, TABLE_SUFFIX, path)
    return dataclasses.replace(table, splits={split.name: split.samples for split in splits})


def _require_sound(entry: Shard | TableEntry, suffix: str, path: str) -> None:
    name, checksums, pages = entry.file, entry.page_checksums, page_count(entry.nbytes)
    if re.search(r"[/\\:]", name):
        raise FormatError(f"{path} names {name!r}, which is outside its folder.")
    if not (name.isprintable() and name.endswith(suffix) and len(name.encode()) <= 255):
        raise ValueError(f"it names {reprlib.repr(name)}, which is no {suffix} file")
    if checksums is not None and len(parse_page_checksums(checksums)) != pages:
        raise ValueError(f"{name} does not have a checksum for each of its {pages} pages")


def _require_consistent(manifest: Manifest) -> None:
    if not manifest.shards or not manifest.fields:
        raise ValueError("it lists no shards or no fields")
    _require_unique("the file", manifest.files)
    for name, field in manifest.fields.items() if manifest.version > 2 else ():
        if not field.is_consistent:
            raise ValueError(f"field {name!r} is {field}, which does not fit its role {field.role}")
    stored = set().union(*(shard.extents for shard in manifest.shards))
    if manifest.table is None:
        _require_same_fields_in_each_split(manifest.shards)
    else:
        _require_table_fits(manifest, manifest.table)
        stored.update(manifest.table.fields)
    if unknown := stored - manifest.fields.keys():
        raise ValueError(f"field {min(unknown)!r} is stored but not described")
    if absent := manifest.fields.keys() - stored:
        raise ValueError(f"field {min(absent)!r} is described but not stored")


def _require_same_fields_in_each_split(shards: Iterable[Shard]) -> None:
    firsts: dict[str | None, Shard] = {}
    for shard in shards:
        first = firsts.setdefault(shard.split, shard)
        if differing := first.extents.keys() ^ shard.extents.keys():
            raise ValueError(
                f"only one of {first.file} and {shard.file} has the field {min(differing)!r}"
            )


def _require_table_fits(manifest: Manifest, table: TableEntry) -> None:
    _require_unique("the table's field", table.fields)
    if (rows := sum(table.splits.values())) != manifest.samples:
        raise ValueError(f"its table has {rows} samples, but its shards have {manifest.samples}")
    for shard in manifest.shards:
        if shard.split is not None:
            raise ValueError(f"{shard.file} has a split, which belongs in the table")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's parser would keep the last of two equal keys, and say nothing."""
    members = dict(pairs)
    if len(members) < len(pairs):
        _require_unique("the key", (key for key, _ in pairs))
    return members


def _typed(value: object, kind: type[_T], what: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {what}: {error}") from None


def _require_unique(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"it lists {what} {name!r} {count} times")


def _require_known(path: str, what: str, found: object, known: Iterable[object]) -> None:
    if found not in known:
        raise FormatError(
            f"{path} has {what} {found!r}; this release reads {', '.join(map(str, known))}. "
            "Upgrade shardloader."
        )
