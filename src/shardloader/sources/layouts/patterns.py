"""Layouts spelled out by the user: --field image='{id}/t1.nii.gz'."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardloader.errors import SourceError
from shardloader.roles.names import TEXT_ENDINGS
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import (
    ZEROS_HINT,
    Case,
    Fields,
    Layout,
    SourceTree,
    annotations_in,
    paths,
    shorten_keys,
)
from shardloader.sources.listing import some

_PLACEHOLDERS = ("split", "label", "subject", "id")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises ValueError for a pattern without {id}, or with an unknown placeholder."""
    pieces, seen = [], set()
    for piece in re.split(r"(\{[^{}]*\}|\*\*/|[*?])", _without_idle_stars(pattern)):
        if not re.fullmatch(r"\{[^{}]*\}", piece):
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


def literal(path: str) -> str:
    """A pattern for this path. Patterns have no escapes, so ? stands in for a special character."""
    return re.sub(r"[{}*]", "?", path)


def _without_idle_stars(pattern: str) -> str:
    """A second star in a run matches nothing more, but multiplies the time of a mismatch."""
    pattern = re.sub(r"(?:\*\*/)+", "**/", pattern.removeprefix("./"))
    return re.sub(r"(?:(?!\*\*/)[*?])+", _with_one_star, pattern)


def _with_one_star(wildcards: re.Match[str]) -> str:
    run = wildcards[0]
    return "*" + run.replace("*", "") if "*" in run else run


def arrange(tree: SourceTree, fields: Fields) -> Layout:
    layout = Layout("patterns")
    wanted = [(name, text) for name, texts in fields.items() for text in texts]
    compiled = [compile_pattern(text) for _, text in wanted]
    identity = [name for name in _PLACEHOLDERS if all(name in p.groupindex for p in compiled)]
    # For each case, the files that each pattern matches, under the pattern's place in `wanted`.
    found: dict[str, dict[int, list[Item]]] = defaultdict(dict)
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for item in tree.items:
        matches = (tree.match(pattern, item) for pattern in compiled)
        hits = {at: match for at, match in enumerate(matches) if match}
        if not hits:
            layout.ignored.append((item.path, "matches no --field"))
        # a_seg.nii fits both {id}.nii and {id}_seg.nii. It belongs to the one that says more.
        keys = {at: "/".join(match[name] for name in identity) for at, match in hits.items()}
        for at, key in keys.items():
            if len(key) == min(map(len, keys.values())):
                found[key].setdefault(at, []).append(item)
                values[key] |= hits[at].groupdict()
    matched = {at for case in found.values() for at in case}
    for at, (name, text) in enumerate(wanted):
        if at not in matched:
            examples = some(map(tree.path_of, tree.items), 3)
            raise SourceError(
                f"--field {name}={text!r} matches nothing in {tree.root}. Patterns cover the "
                f"whole path under it, such as {examples}. A text file is read only by a field of "
                f"its own, such as caption, with one pattern that ends in {some(TEXT_ENDINGS)}."
            )
    for key, files in found.items():
        if case := _case(layout, key, wanted, files, tree):
            case.split, case.label = values[key].get("split"), values[key].get("label")
            if "subject" in values[key]:
                case.subjects.append(values[key]["subject"])
            layout.cases.append(case)
    if len(fields.get("image", ())) > 1:
        layout.channels = list(fields["image"])
    shorten_keys(layout.cases)
    return layout


def _case(
    layout: Layout,
    key: str,
    wanted: Sequence[tuple[str, str]],
    files: Mapping[int, list[Item]],
    tree: SourceTree,
) -> Case | None:
    case = Case(key, {})
    present = tuple(at in files for at, (name, _) in enumerate(wanted) if name == "image")
    is_stack = len(present) > 1 and any(present)
    case.present = present if is_stack and tree.allow_missing_modality else ()
    for at, (name, text) in enumerate(wanted):
        items = files.get(at, [])
        if len(items) > 1:
            layout.refuse(key, f"{paths(items)} all match {text!r} for case {key}. Narrow it.")
            return None
        if items:
            case.items.setdefault(name, []).extend(items)
        elif name not in annotations_in(tree.roles) and not (name == "image" and case.present):
            others = paths(item for items in files.values() for item in items)
            hint = f" {ZEROS_HINT}" if name == "image" and is_stack else ""
            layout.refuse(key, f"Case {key} has {others}, but nothing that matches {text!r}.{hint}")
            return None
    return case
