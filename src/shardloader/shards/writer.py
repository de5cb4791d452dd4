"""Write one shard in bounded memory, and find the schema that several shards share."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shardloader.errors import SourceError
from shardloader.schema import Encoding, Field, Value, as_value, dtype_holding, may_round, shape_key
from shardloader.shards.columns import (
    Stored,
    checked_fields,
    checksum_name,
    checksums_of,
    with_checksums,
)
from shardloader.shards.containers import container_module, layout_of
from shardloader.shards.encodings.choice import (
    cast_value,
    encode_value,
    encoded_if_large,
    under_codec,
)
from shardloader.shards.encodings.pictures import Picture
from shardloader.shards.files import file_checksums, publish
from shardloader.shards.manifest import SUFFIXES, Manifest, Shard, fields_from_json, fields_to_json
from shardloader.shards.reader import ShardReader

# A block is held in memory until it is full. The count bounds the overhead of tiny samples.
BLOCK_BYTES = 8 << 20
BLOCK_SAMPLES = 16384

Sample: TypeAlias = dict[str, Value | Picture]


@dataclass(frozen=True)
class WrittenShard:
    """A finished shard, with the fields as that one file stores them."""

    shard: Shard
    fields: dict[str, Field]

    def to_json(self) -> dict[str, Any]:
        return {"shard": vars(self.shard), "fields": fields_to_json(self.fields)}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> WrittenShard:
        return cls(Shard(**document["shard"]), fields_from_json(document["fields"]))

    def samples(self, folder: Path) -> Iterator[Sample]:
        """Each sample in a form that a ShardWriter stores again without loss, in any encoding."""
        manifest = Manifest("", self.fields, [self.shard])
        reader = ShardReader(folder, manifest)
        for index in range(len(reader)):
            yield {name: reader.storable(name, index) for name in self.fields}


class ShardWriter:
    """Streams samples into a hidden file, which gets its name `path` in `finish`.

    `fields` is the expected schema. A sample that needs a wider one makes the writer start over
    from what it has written, so a correct guess saves time and a wrong one costs nothing else.

    With a `codec`, large arrays are compressed and a Picture keeps its bytes. Without one, each
    field keeps the encoding that it has in `fields`. `nbytes` counts the values as decoded.
    """

    def __init__(
        self,
        path: Path,
        fields: Mapping[str, Field] | None = None,
        split: str | None = None,
        codec: str | None = None,
    ) -> None:
        self.samples = 0
        self.nbytes = 0
        self._path, self._split, self._codec = path, split, codec
        self._fields = dict(fields or {})
        if codec:
            self._fields = {name: under_codec(one, codec) for name, one in self._fields.items()}
        self._last_found: dict[str, Field] = {}
        self._block: list[dict[str, Stored]] = []
        self._block_bytes = 0
        self._container: Any = None
        self._partial = path
        self._hidden_files: list[Path] = []

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # A full disk fails the last flush too.
            if self._container:
                self._container.close()
        for path in self._hidden_files:
            with suppress(OSError):
                path.unlink()

    def add(self, sample: Mapping[str, object]) -> None:
        """Raises SourceError, and stores nothing, if the sample cannot join those before it."""
        values: Sample = {}
        for name, value in sample.items():
            if not isinstance(name, str) or not name or not name.isprintable():
                raise SourceError(f"{name!r} cannot name a field. Use printable, non-empty text.")
            with _blaming(name):
                values[name] = value if isinstance(value, Picture) else as_value(value)
        found = {name: self._field_of(value) for name, value in values.items()}
        fields = self._fields if found and found == self._last_found else self._widened(found)
        fields = holding(fields, found, [values])
        values = _cast(values, fields)
        if any(not field.stored_like(fields[name]) for name, field in self._fields.items()):
            fields = self._start_over(fields)
            values = _cast(values, fields)
        self._fields, self._last_found = fields, found
        self._append(values)

    def add_field(self, name: str, values: Sequence[Value]) -> None:
        """Give the samples so far one more field, by writing them again."""
        self._flush()
        earlier = self._seal(self._partial.name)
        pairs = zip(earlier.samples(self._path.parent), values, strict=True)
        fields = merged_fields([self._fields, *({name: Field.of(value)} for value in values)])
        self._refill(({**sample, name: value} for sample, value in pairs), fields)

    def finish(self) -> WrittenShard:
        if not self.samples:
            raise ValueError(f"{self._path} would hold no samples")
        written = self._seal(self._path.name)
        publish(self._partial, self._path)
        return written

    def _field_of(self, value: Value | Picture) -> Field:
        if not isinstance(value, Picture):
            return Field.of(value)
        field = Field.of_array(value.dtype, value.shape)
        return replace(field, encoding=Encoding("picture", self._codec)) if self._codec else field

    def _widened(self, found: Mapping[str, Field]) -> dict[str, Field]:
        if not found:
            raise SourceError("It has no fields. Yield a dict with at least one.")
        if self._fields and found.keys() != self._fields.keys():
            raise SourceError(
                f"It has the fields {sorted(found)}, but the others have {sorted(self._fields)}. "
                "Give every sample the same fields."
            )
        fields = merged_fields([self._fields, found])
        if codec := self._codec:
            return {name: encoded_if_large(field, codec) for name, field in fields.items()}
        return fields

    def _start_over(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Returns `fields`, or wider ones if the samples so far need them."""
        if not self.samples:
            return fields
        folder = self._path.parent
        self._flush()
        earlier = self._seal(self._partial.name)
        fields = holding(fields, earlier.fields, earlier.samples(folder))
        try:
            self._refill(earlier.samples(folder), fields)
        except SourceError:  # The wider type cannot hold an earlier value: undo.
            self._refill(earlier.samples(folder), earlier.fields)
            raise
        return fields

    def _refill(self, samples: Iterator[Sample], fields: dict[str, Field]) -> None:
        if self._container:
            self._container.close()
        self._fields, self._container, self._block = fields, None, []
        self.samples = self.nbytes = self._block_bytes = 0
        for sample in samples:
            self._append(_cast(sample, fields))

    def _append(self, values: Sample) -> None:
        for_hdf5 = self._path.suffix == SUFFIXES["hdf5"]
        stored: dict[str, Stored] = {
            name: encode_value(value, self._fields[name], for_hdf5=for_hdf5)
            for name, value in values.items()
        }
        nbytes = sum(map(_size, stored.values()))
        if self._block_bytes + nbytes > BLOCK_BYTES:
            self._flush()
        # A sample that waits is copied, since its maker may reuse the buffer for the next one.
        alone = nbytes > BLOCK_BYTES // 2 and not self._block
        for name, value in stored.items():
            if isinstance(value, np.ndarray) and not (alone and value.flags.c_contiguous):
                stored[name] = value.copy()
        self._block.append(stored)
        self._block_bytes += nbytes
        self.nbytes += sum(map(_decoded_size, values.values()))
        self.samples += 1
        if alone or len(self._block) == BLOCK_SAMPLES:
            self._flush()

    def _flush(self) -> None:
        if not self._block:
            return
        checked = checked_fields(self._fields)
        if self._container is None:
            name = f".{self._path.name}.{secrets.token_hex(4)}.partial"
            self._partial = self._path.with_name(name)
            self._hidden_files.append(self._partial)
            stored = with_checksums(self._fields, checked)
            self._container = container_module(self._path).Container(self._partial, stored)
        block, self._block, self._block_bytes = self._block, [], 0
        values: dict[str, Any] = {name: [sample[name] for sample in block] for name in self._fields}
        for name in checked:
            values[checksum_name(name)] = checksums_of(self._fields[name], values[name])
        self._container.append(values)

    def _seal(self, name: str) -> WrittenShard:
        self._flush()
        self._container.finish()
        container, checked = container_module(self._path), checked_fields(self._fields)
        blocks, extents = layout_of(container, self._partial, self._fields, checked)
        nbytes = self._partial.stat().st_size
        checksum, pages = file_checksums(self._partial)
        shard = Shard(name, self._split, nbytes, checksum, blocks, extents, page_checksums=pages)
        return WrittenShard(shard, self._fields)


def merged_fields(schemas: Sequence[Mapping[str, Field]]) -> dict[str, Field]:
    """The narrowest schema that holds them all. Raises SourceError if there is none."""
    fields: dict[str, Field] = {}
    for schema in schemas:
        for name, field in schema.items():
            if fields.setdefault(name, field) != field:
                with _blaming(name):
                    fields[name] = fields[name].merge(field)
    for name, field in fields.items():
        if field.varies and shape_key(name) in fields:
            raise SourceError(
                f"Field {name!r} varies in shape, so the name {shape_key(name)!r} is needed for "
                "its shapes. Rename that field."
            )
    return fields


def holding(
    fields: dict[str, Field], found: Mapping[str, Field], samples: Iterable[Mapping[str, Any]]
) -> dict[str, Field]:
    """`fields`, in double precision where single would round an integer of these samples.

    `found` are the samples' own fields. The samples are read only if it can happen.
    """
    at_risk = [n for n, one in found.items() if may_round(one.dtype, fields[n].dtype)]
    for sample in samples if at_risk else ():
        for name in at_risk:
            with _blaming(name):
                dtype = dtype_holding(fields[name].dtype, [sample[name]]).name
            fields = {**fields, name: replace(fields[name], dtype=dtype)}
    return fields


def _cast(values: Sample, fields: Mapping[str, Field]) -> Sample:
    cast = {}
    for name, value in values.items():
        with _blaming(name):
            cast[name] = cast_value(value, fields[name])
    return cast


def _size(value: Stored) -> int:
    return len(value) if isinstance(value, str | bytes) else value.nbytes


def _decoded_size(value: Value | Picture) -> int:
    if isinstance(value, Picture):
        return math.prod(value.shape) * value.dtype.itemsize
    return _size(value)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SourceError(f"Field {name!r} cannot be stored: {error}.") from None
