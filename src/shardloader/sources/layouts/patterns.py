"""Layouts spelled out by the user: --field image='{id}/t1.nii.gz'."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardloader.errors import SourceError
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Layout, paths, shorten_keys
from shardloader.sources.listing import some

_PLACEHOLDERS = ("split", "label", "subject", "id")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises ValueError for a pattern without {id}, or with an unknown placeholder."""
    pieces, seen = [], set()
    for piece in re.split(r"(\{[^{}]*\}|\*\*/|[*?])", pattern.removeprefix("./")):
        if not piece.startswith("{"):
            pieces.append(_WILDCARDS.get(piece) or re.escape(piece))
            continue
        if (name := piece[1:-1]) not in _PLACEHOLDERS:
            known = some(f"{{{name}}}" for name in _PLACEHOLDERS)
            raise ValueError(f"The pattern {pattern!r} has {piece}; the placeholders are {known}.")
        pieces.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+)")
        seen.add(name)
    if "id" not in seen:
        raise ValueError(f"The pattern {pattern!r} needs {{id}} where the case's id stands.")
    return re.compile("".join(pieces))


def arrange(root: Path, items: Sequence[Item], fields: Mapping[str, Sequence[str]]) -> Layout:
    layout = Layout("patterns")
    slots = [(name, text) for name, texts in fields.items() for text in texts]
    compiled = [compile_pattern(text) for _, text in slots]
    identity = [name for name in _PLACEHOLDERS if all(name in p.groupindex for p in compiled)]
    found: dict[str, dict[int, list[Item]]] = defaultdict(dict)
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for item in items:
        names = (item.path.relative_to(root).as_posix(), item.name)
        hits = {
            slot: match
            for slot, pattern in enumerate(compiled)
            if (match := pattern.fullmatch(names[0]) or pattern.fullmatch(names[1]))
        }
        if not hits:
            layout.ignored.append((item.path, "matches no --field"))
        # a_seg.nii fits both {id}.nii and {id}_seg.nii. It belongs to the one that says more.
        shortest = min((len(match["id"]) for match in hits.values()), default=0)
        for slot, match in hits.items():
            if len(match["id"]) == shortest:
                key = "/".join(match[name] for name in identity)
                found[key].setdefault(slot, []).append(item)
                values[key] |= match.groupdict()
    matched = {slot for case in found.values() for slot in case}
    for slot, (name, text) in enumerate(slots):
        if slot not in matched:
            examples = some((item.path.relative_to(root).as_posix() for item in items), 3)
            raise SourceError(
                f"--field {name}={text!r} matches nothing in {root}. Patterns cover the whole "
                f"path under it, such as {examples}."
            )
    for key, files in found.items():
        if case := _case(layout, key, slots, files):
            case.split, case.label = values[key].get("split"), values[key].get("label")
            case.subjects += [values[key][name] for name in ("subject",) if name in values[key]]
            layout.cases.append(case)
    if len(fields.get("image", ())) > 1:
        layout.channels = list(fields["image"])
    shorten_keys(layout.cases)
    return layout


def _case(
    layout: Layout, key: str, slots: Sequence[tuple[str, str]], files: Mapping[int, list[Item]]
) -> Case | None:
    case = Case(key, {})
    for slot, (name, text) in enumerate(slots):
        items = files.get(slot, [])
        if len(items) > 1:
            layout.refuse(key, f"{paths(items)} all match {text!r} for case {key}. Narrow it.")
            return None
        if items:
            case.items.setdefault(name, []).extend(items)
        elif name != "mask":
            others = paths(item for items in files.values() for item in items)
            layout.refuse(key, f"Case {key} has {others}, but nothing that matches {text!r}.")
            return None
    return case
