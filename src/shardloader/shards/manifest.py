"""manifest.json: what a shard folder holds, and where. See docs/reference/format.md."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import shardloader
from shardloader.errors import OVERWRITE, FormatError
from shardloader.schema import CODECS, ENCODINGS, NUMBER_TYPES, ROLES, TEXT_TYPES, Field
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
_MAX_AXES = 64  # NumPy's limit.
_T = TypeVar("_T")
_MEANING_TYPES: dict[str, type] = {
    **dict.fromkeys(("grid", "rank", "ignore"), int),
    **dict.fromkeys(("is_main", "has_affine", "is_stated", "is_indexed"), bool),
    "channels": list,
    "classes": dict,
}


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
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in self.to_json().items())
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
            manifest = _manifest_from_json(json.loads(text, object_pairs_hook=_object), path)
            _require_consistent(manifest)
        except (RecursionError, ValueError) as error:
            raise FormatError(
                f"{path} is damaged: {error}. Copy it again, or convert again with {OVERWRITE}."
            ) from None
        return manifest


def fields_to_json(fields: Mapping[str, Field]) -> dict[str, Any]:
    return {name: field.to_json() for name, field in fields.items()}


def fields_from_json(entries: Mapping[str, Any]) -> dict[str, Field]:
    return {name: _field_from_json(entry, f"field {name!r}") for name, entry in entries.items()}


def _shard_to_json(shard: Shard, version: int) -> dict[str, Any]:
    entry = {key: value for key, value in vars(shard).items() if value is not None}
    return {**entry, "split": shard.split} if version == 1 else entry


def _manifest_from_json(document: object, path: str) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise FormatError(f"{path} is not a shard manifest. Run convert-dataset to make one.")
    version = _member(document, "version", int)
    _require_known(path, "format version", version, range(1, FORMAT_VERSION + 1))
    container = _member(document, "container", str)
    _require_known(path, "container", container, SUFFIXES)
    fields = _member(document, "fields", dict)
    for name, entry in fields.items():
        what = f"field {name!r}"
        encoding, dtype = _member(entry, "encoding", str, what), _member(entry, "dtype", str, what)
        _require_known(path, f"{what} with encoding", encoding, ENCODINGS)
        _require_known(path, f"{what} with codec", entry.get("codec"), (None, *CODECS))
        _require_known(path, f"{what} with role", entry.get("role") or "other", ROLES)
        _require_known(path, f"{what} with dtype", dtype, NUMBER_TYPES + TEXT_TYPES)
    if version == 1 and "table" in document:
        raise ValueError("it has a table, which version 1 cannot")
    return Manifest(
        container,
        fields_from_json(fields),
        [
            _shard_from_json(entry, SUFFIXES[container], path)
            for entry in _member(document, "shards", list)
        ],
        _items(document, "classes", str),
        _checked_settings(_member(document, "settings", dict)),
        _checked_source(_member(document, "source", dict)),
        None if version == 1 else _table_from_json(_member(document, "table", dict), path),
        _optional(document, "writer", str),
        version,
    )


def _field_from_json(entry: Any, what: str) -> Field:
    shape, max_shape = _member(entry, "shape", list, what), _items(entry, "max_shape", int, what)
    if len(shape) != len(max_shape) or not set(map(type, shape)) <= {int, type(None)}:
        raise ValueError(f"{what} has shape {reprlib.repr(shape)} but max_shape {max_shape}")
    for key, kind in _MEANING_TYPES.items():
        _optional(entry, key, kind, what)
    field = Field.from_json(entry)
    names = [*field.channels, *field.classes.values()]
    fits = 0 <= field.rank <= _MAX_AXES and field.channel_axis in (None, "first", "last")
    if not fits or not set(map(type, names)) <= {str}:
        raise ValueError(f"{what} has the impossible description {reprlib.repr(entry)}")
    too_many_axes = len(shape) > (0 if field.is_text else _MAX_AXES)
    fixed_but_unstorable = not field.varies and not 0 < math.prod(max_shape) < 2**30
    if too_many_axes or fixed_but_unstorable or max(max_shape, default=0) > _MAX_COUNT:
        raise ValueError(f"{what} cannot be {field}")
    return field


def _shard_from_json(entry: Any, suffix: str, path: str) -> Shard:
    file = _file_name(entry, suffix, "a shard", path)
    shard = Shard(
        file,
        _optional(entry, "split", str, file),
        _member(entry, "nbytes", int, file),
        _member(entry, "checksum", str, file),
        _items(entry, "blocks", int, file),
        _member(entry, "extents", dict, file),
        _optional(entry, "replaces", str, file),
        _page_checksums(entry, file),
    )
    if min(shard.blocks, default=0) < 1 or not shard.samples <= shard.nbytes <= _MAX_COUNT:
        raise ValueError(
            f"{file} cannot have the blocks {reprlib.repr(shard.blocks)} in {shard.nbytes} bytes"
        )
    for name in shard.extents:
        columns, what = _member(shard.extents, name, dict, file), f"field {name!r} of {file}"
        for column in columns:
            if len(_items(columns, column, int, what)) != 2 * len(shard.blocks):
                raise ValueError(f"{what} does not have an offset and a length for each block")
    return shard


def _table_from_json(entry: dict[str, Any], path: str) -> TableEntry:
    splits = [
        (_optional(split, "name", str, "a split"), _member(split, "samples", int, "a split"))
        for split in _items(entry, "splits", dict, "the table")
    ]
    _require_unique("the split", (name for name, _ in splits))
    if any(count < 1 for _, count in splits):
        raise ValueError("a split has no samples")
    return TableEntry(
        _file_name(entry, TABLE_SUFFIX, "the table", path),
        _member(entry, "nbytes", int, "the table"),
        _member(entry, "checksum", str, "the table"),
        _items(entry, "fields", str, "the table"),
        dict(splits),
        _page_checksums(entry, "the table"),
    )


def _page_checksums(entry: Any, what: str) -> str | None:
    text = _optional(entry, "page_checksums", str, what)
    pages = page_count(_member(entry, "nbytes", int, what))
    if text is not None and len(parse_page_checksums(text)) != pages:
        raise ValueError(f"{what} does not have a checksum for each of its {pages} pages")
    return text


def _checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Like `_checked_source`."""
    _optional(settings, "ignore_label", int, "settings")
    for name in _optional(settings, "fields", dict, "settings") or ():
        _items(settings["fields"], name, str, "the setting fields")
    if any(role not in ROLES for role in (_optional(settings, "roles", dict) or {}).values()):
        raise ValueError(f"the setting roles is {reprlib.repr(settings['roles'])}")
    return settings


def _checked_source(source: dict[str, Any]) -> dict[str, Any]:
    """`source` is free-form, but the keys that this package reads back must be what it wrote."""
    kinds = {
        "layout": str,
        "table": str,
        "bare_arrays": bool,
        "mask_classes": dict,
        "figures": dict,
        "table_path": str,
        "former_subjects": dict,
    }
    for key, kind in kinds.items():
        if key in source:
            _member(source, key, kind, "source")
    lists = {
        "channels": str,
        "class_counts": int,
        "skipped": dict,
        "withdrawn": str,
        "stages": dict,
    }
    for key, kind in lists.items():
        if key in source:
            _items(source, key, kind, "source")
    for places in source.get("former_subjects", {}).values():
        if type(places) is not list or len(places) != 2:
            raise ValueError(f"a former subject has the split and fold {reprlib.repr(places)}")
    for entry in source.get("skipped", []):
        _member(entry, "key", str, "a skipped sample")
        _member(entry, "reason", str, "a skipped sample")
    return source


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


def _file_name(entry: Any, suffix: str, what: str, path: str) -> str:
    name = _member(entry, "file", str, what)
    if re.search(r"[/\\:]", name):
        raise FormatError(f"{path} names {name!r}, which is outside its folder.")
    if not (name.isprintable() and name.endswith(suffix) and len(name.encode()) <= 255):
        raise ValueError(f"{what} is named {reprlib.repr(name)}, which is no {suffix} file")
    return name


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's parser would keep the last of two equal keys, and say nothing."""
    members = dict(pairs)
    if len(members) < len(pairs):
        _require_unique("the key", (key for key, _ in pairs))
    return members


def _member(entry: Any, key: str, kind: type[_T], what: str = "the manifest") -> _T:
    if not isinstance(entry, dict) or key not in entry:
        raise ValueError(f"{what} has no {key!r}")
    value = entry[key]
    if type(value) is not kind:  # Not isinstance: true is no number.
        raise ValueError(f"{key!r} of {what} is {reprlib.repr(value)}, which is no {kind.__name__}")
    return value


def _optional(entry: Any, key: str, kind: type[_T], what: str = "the manifest") -> _T | None:
    return None if entry.get(key) is None else _member(entry, key, kind, what)


def _items(entry: Any, key: str, kind: type[_T], what: str = "the manifest") -> list[_T]:
    items = _member(entry, key, list, what)
    if not set(map(type, items)) <= {kind}:
        raise ValueError(f"{key!r} of {what} holds something that is no {kind.__name__}")
    return items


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
