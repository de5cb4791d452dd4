"""A Summary as text for people, and as JSON for programs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shardloader.conversion import Changes, Summary
from shardloader.conversion.messages import printable
from shardloader.conversion.preprocess.figures import Figures
from shardloader.errors import FormatError
from shardloader.schema import MAIN_GRID, Field
from shardloader.shards.encodings.choice import is_worth_compressing
from shardloader.shards.manifest import FORMAT_VERSION
from shardloader.shards.overview import Overview
from shardloader.sizes import format_size
from shardloader.sources.listing import some
from shardloader.sources.structures.names import flag_for

_FAR_LARGER = 3
_KEYS_SHOWN = 10
_STRUCTURES_SHOWN = 200
_HEADINGS = {
    "converted": "{}",
    "updated": "{} was updated",
    "unchanged": "{} is up to date; nothing was written",
    "planned": "{} (dry run: nothing was written)",
}


def as_text(summary: Summary, overview: Overview | None = None) -> str:
    return _lines(summary, _rows(summary, overview))


def as_removal(summary: Summary) -> str:
    assert summary.changes is not None
    if summary.status == "unchanged":
        return f"{_short_path(summary.path)} no longer holds them; there was nothing to remove"
    left = summary.samples
    if summary.status == "planned":
        left -= len(summary.changes.removed)
    return _lines(summary, [*_changes(summary.changes), ("samples", [f"{left:,} are left"])])


def _lines(summary: Summary, rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    lines = [_HEADINGS[summary.status].format(_short_path(summary.path))]
    for title, values in rows:
        lines += [f"  {'' if n else title:<10}{value}" for n, value in enumerate(values)]
    return "\n".join(map(printable, lines))


def as_json(summary: Summary, overview: Overview) -> str:
    document: dict[str, Any] = {
        "path": str(summary.path),
        "format": summary.settings["to"],
        "samples": summary.samples,
        "shards": summary.shards,
        "nbytes": summary.nbytes,
        "fields": {name: field.to_json() for name, field in summary.fields.items()},
        "classes": summary.classes,
        "splits": {name: count for name, count in summary.splits.items() if name is not None},
        "settings": summary.settings,
        "source": summary.source,
        **vars(overview),
    }
    return json.dumps(document, indent=2)


def _rows(summary: Summary, overview: Overview | None) -> Iterator[tuple[str, Sequence[str]]]:
    source, planned = summary.source, summary.status == "planned"
    if summary.changes:
        yield from _changes(summary.changes)
    if "layout" in source:
        table = f", with labels from {source['table']}" if "table" in source else ""
        yield "layout", [source["layout"] + table]
    splits = some(f"{name} {count:,}" for name, count in summary.splits.items() if name)
    yield "samples", [f"{summary.samples:,}" + (f" ({splits})" if splits else "")]
    if len(summary.splits) > 1:
        yield "splits", ['loading needs split=NAME, or split="all" for the fields they share']
    if overview:
        yield from _overview(overview)
    yield from _fields(summary)
    if summary.structures:
        yield "segments", list(_structures(summary))
    if "figures" in source:
        yield "figures", list(_figures(source["figures"]))
    if summary.classes:
        counts = [f" ({count:,})" for count in source.get("class_counts", [])]
        counts = counts or [""] * len(summary.classes)
        yield "classes", [some(map("".join, zip(summary.classes, counts, strict=False)))]
    size = ("about " if planned else "") + format_size(summary.nbytes)
    shards = f"{summary.shards:,} {summary.settings['to']} shard{'s' * (summary.shards != 1)}"
    yield "size", [f"{size} in {shards}", *_compression_advice(summary)]
    if options := [f"{name}={value}" for name, value in summary.settings.items() if name != "to"]:
        yield "settings", [", ".join(options)]
    if summary.findings:
        found = some(f"{count:,} {finding}" for finding, count in summary.findings.items())
        yield "check", [f"{found}; `shardloader report` shows which"]
    yield "ignored", list(_ignored(summary.ignored))
    if planned:
        yield "problems", [reason for _, reason in summary.skipped] or ["none"]
        return
    if summary.skipped:
        keys = some((key for key, _ in summary.skipped), 5)
        yield "skipped", [f"{len(summary.skipped):,}: {keys} (the reasons are in manifest.json)"]
    split = f", split={_quoted(next(iter(summary.splits)))}" if len(summary.splits) > 1 else ""
    loader = f"ShardLoader({_quoted(_short_path(summary.path))}{split}, batch_size=4, shuffle=True)"
    yield "load", [f"from shardloader import ShardLoader; loader = {loader}"]


def _fields(summary: Summary) -> Iterator[tuple[str, Sequence[str]]]:
    fields = summary.fields
    width = max(map(len, fields), default=0) + 2
    yield "fields", [f"{name:<{width}}{_stored(field)}" for name, field in fields.items()]
    on_grids = {name: field for name, field in fields.items() if field.grid is not None}
    roles = [f"{name:<{width}}{_meaning(field)}" for name, field in on_grids.items()]
    if others := [name for name in fields if name not in on_grids]:
        roles.append(f"other, and so left alone: {some(others)}")
    yield "roles", roles
    if "channels" in summary.source and not any(field.channels for field in on_grids.values()):
        yield "stacked", [some(summary.source["channels"])]  # Some file has several channels.


def _meaning(field: Field) -> str:
    parts = [f"{field.role}, {field.rank}D"]
    if field.grid != MAIN_GRID:
        parts.append("on a grid of its own")
    if field.channel_axis == "last":
        parts.append("channels last")
    if field.channels:
        parts.append(f"channels {some(field.channels)}")
    elif field.has_voxels and field.channel_count > 1:
        parts.append(f"{field.channel_count} channels")
    if field.classes:
        parts.append(f"classes {some(f'{value} {name}' for value, name in field.classes.items())}")
    if field.ignore is not None:
        parts.append(f"ignore label {field.ignore}")
    return "; ".join(parts)


def _structures(summary: Summary) -> Iterator[str]:
    counted = (f"{name} ({count:,})" for name, count in summary.structures.items())
    yield f"found, with the number of cases: {some(counted, _STRUCTURES_SHOWN)}"
    if "segments" not in summary.settings:
        yield f"to build the masks by name, pass a flag such as {flag_for(summary.structures)}"


def _overview(overview: Overview) -> Iterator[tuple[str, Sequence[str]]]:
    if overview.subjects is not None:
        yield "subjects", [f"{overview.subjects:,}"]
    if overview.folds:
        sizes = some(f"{count:,}" for count in overview.folds.values())
        yield "folds", [f"{len(overview.folds)}, of {sizes} samples"]
    yield "table", [some(overview.columns)] if overview.columns else []
    yield "version", [overview.about_format]


def _changes(changes: Changes) -> Iterator[tuple[str, Sequence[str]]]:
    def counted(items: Sequence[str], note: str = "") -> list[str]:
        return [f"{len(items):,}{note}: {some(items, _KEYS_SHOWN)}"] if items else []

    if changes.migrated:
        yield "migrated", [f"from format 1 to format {FORMAT_VERSION}"]
    yield "added", counted(changes.added)
    why_redone = ", as format 1 cannot tell what changed" if changes.migrated else ""
    yield "redone", counted(changes.redone, why_redone)
    for column, edits in changes.edited.items():
        cells = [f"{key} ({before} -> {after})" for key, before, after in edits]
        yield "changed", counted(cells, f" in {column}")
    new_columns = counted(changes.new_columns, " new")
    yield "columns", new_columns + counted(changes.dropped_columns, " dropped")
    yield "gone", counted(changes.gone, " kept although the source is gone (--prune erases them)")
    yield "removed", counted(changes.removed)
    if changes.withdrawn:
        yield "withdrawn", [f"{changes.withdrawn:,} left out, as removed earlier"]


def _stored(field: Field) -> str:
    codec = field.encoding.codec
    forms = {"raw": "", "chunks": f", as {codec} chunks", "picture": ", as JPEG or PNG files"}
    return f"{field}{forms[field.encoding.name]}"


def _compression_advice(summary: Summary) -> Iterator[str]:
    growth = summary.nbytes / summary.source_bytes if summary.source_bytes else 0
    can_shrink = any(map(is_worth_compressing, summary.fields.values()))
    if growth >= _FAR_LARGER and can_shrink and "codec" not in summary.settings:
        yield f"{growth:.1f} times the source files; --compress saves space and changes no value"


def _figures(entries: dict[str, Any]) -> Iterator[str]:
    try:
        figures = Figures.from_json(entries)
    except ValueError as error:
        raise FormatError(f"manifest.json cannot be used: {error}. Copy it again.") from None
    if figures.spacing:
        yield f"median spacing {' x '.join(f'{mm:g}' for mm in figures.spacing)} mm"
    for name, channels in figures.foreground.items():
        for index, channel in enumerate(channels):
            values = some(f"{key} {value:g}" for key, value in channel._asdict().items())
            yield f"{name}[{index}]: {values}"


def _ignored(ignored: Sequence[tuple[Path, str]]) -> Iterator[str]:
    names = defaultdict(list)
    for path, reason in ignored:
        names[reason].append(path.name)
    for reason, files in names.items():
        yield f"{some(files, 5)} ({reason})"


def _short_path(path: Path | str) -> str:
    if isinstance(path, str):  # A URL.
        return path
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _quoted(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)
