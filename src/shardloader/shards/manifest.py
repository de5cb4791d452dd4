"""manifest.json: what a shard folder holds, and where. See docs/reference/format.md."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.errors import FormatError
from shardloader.schema import NUMBER_TYPES, TEXT_TYPES, Field
from shardloader.shards.files import publish

MANIFEST_NAME = "manifest.json"
FORMAT_NAME = "shardloader"
FORMAT_VERSION = 1
SUFFIXES = {"arrow": ".arrow", "hdf5": ".h5"}


@dataclass(frozen=True)
class Shard:
    """One file. Its samples come in blocks, within which each column is contiguous.

    `extents[field][column]` holds a byte offset and a byte length for each block, flattened.
    """

    file: str
    split: str | None
    nbytes: int
    checksum: str
    blocks: list[int]
    extents: dict[str, dict[str, list[int]]]

    @property
    def samples(self) -> int:
        return sum(self.blocks)


@dataclass(frozen=True)
class Manifest:
    """`settings` (what was asked for) and `source` (what was found) are free-form JSON."""

    container: str
    fields: dict[str, Field]
    shards: list[Shard]
    classes: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    source: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def splits(self) -> dict[str | None, int]:
        """Samples in each split. An unsplit dataset has the one key None."""
        counts: dict[str | None, int] = {}
        for shard in self.shards:
            counts[shard.split] = counts.get(shard.split, 0) + shard.samples
        return counts

    def save(self, folder: Path) -> None:
        """Write atomically. A folder counts as finished from this moment."""
        document = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "container": self.container,
            "fields": fields_to_json(self.fields),
            "classes": self.classes,
            "settings": self.settings,
            "source": self.source,
            "shards": [vars(shard) for shard in self.shards],
        }
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        partial = folder / f".{MANIFEST_NAME}.partial"
        partial.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())
        publish(partial, folder / MANIFEST_NAME)

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_NAME
        if not folder.is_dir():
            raise FormatError(f"{folder} is not a folder. Give the one that convert-dataset wrote.")
        try:
            return cls._from_json(json.loads(path.read_bytes()), path)
        except FileNotFoundError:
            raise FormatError(
                f"{folder} has no {MANIFEST_NAME}: it is not a shard folder, or its conversion is "
                "unfinished. Run convert-dataset to make or finish it."
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is damaged ({error!r}). Copy or convert again.") from None

    @classmethod
    def _from_json(cls, document: dict[str, Any], path: Path) -> Manifest:
        if document.get("format") != FORMAT_NAME:
            raise FormatError(f"{path} is not a shard manifest. Run convert-dataset to make one.")
        _require_known(path, "format version", document["version"], (FORMAT_VERSION,))
        _require_known(path, "container", document["container"], tuple(SUFFIXES))
        for name, entry in document["fields"].items():
            _require_known(path, f"field {name!r} with encoding", entry["encoding"], ("raw",))
            types = NUMBER_TYPES + TEXT_TYPES
            _require_known(path, f"field {name!r} with dtype", entry["dtype"], types)
        keys = [field.name for field in dataclasses.fields(Shard)]
        shards = [Shard(*(entry[key] for key in keys)) for entry in document["shards"]]
        for shard in shards:
            if os.path.basename(shard.file) != shard.file:
                raise FormatError(f"{path} names {shard.file!r}, which is outside its folder.")
            if min(shard.blocks) < 1 or not shard.extents.keys() <= document["fields"].keys():
                raise ValueError(f"the entry for {shard.file} is inconsistent")
        return cls(
            document["container"],
            fields_from_json(document["fields"]),
            shards,
            document["classes"],
            document["settings"],
            document["source"],
        )


def fields_to_json(fields: Mapping[str, Field]) -> dict[str, Any]:
    return {name: {**vars(field), "encoding": "raw"} for name, field in fields.items()}


def fields_from_json(entries: Mapping[str, Any]) -> dict[str, Field]:
    fields = {}
    for name, entry in entries.items():
        shape, max_shape = tuple(entry["shape"]), tuple(entry["max_shape"])
        for size, most in zip(shape, max_shape, strict=True):
            if most < 0 or size not in (None, most):
                raise ValueError(f"field {name!r} has shape {shape} but max_shape {max_shape}")
        fields[name] = Field(entry["dtype"], shape, max_shape)
    return fields


def _require_known(path: Path, what: str, found: object, known: tuple[object, ...]) -> None:
    if found not in known:
        raise FormatError(
            f"{path} has {what} {found!r}; this release reads {', '.join(map(str, known))}. "
            "Upgrade shardloader."
        )
