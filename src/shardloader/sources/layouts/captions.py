"""A text file for each case, kept like a column of a table: --field caption='{id}.txt'."""

from __future__ import annotations

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shardloader.errors import SourceError
from shardloader.roles.names import TEXT_ENDINGS, without_texts
from shardloader.sources.layouts import patterns
from shardloader.sources.layouts.cases import Case, Fields, Layout, SourceTree
from shardloader.sources.listing import some
from shardloader.sources.text import NOT_UTF_8, decode


def attach(
    tree: SourceTree,
    layout: Layout,
    fields: Fields,
    others: Iterable[Path],
    stored: Mapping[str, Mapping[str, object]],
) -> set[Path]:
    """Give each case its texts, from among the `others` that are no images. Returns those used.

    `stored` has the rows of cases whose files are gone. Their texts may be gone too.
    """
    texts = [path for path in others if path.name.lower().endswith(TEXT_ENDINGS)]
    for_arrays = without_texts(fields)
    names = [name for name in fields if name not in for_arrays]
    if texts and not names:
        layout.warnings += _hint(tree, layout.cases, fields, texts)
    used: set[Path] = set()
    for name in names:
        (pattern,) = fields[name]
        files = _files_of_cases(tree, layout.cases, fields, pattern, texts)
        if not any(files) and any(case.first.files for case in layout.cases) and not stored:
            examples = some((path.relative_to(tree.root).as_posix() for path in texts), 3)
            raise SourceError(
                f"--field {name}={pattern!r} gives no sample a text. It covers the whole path "
                f"under {tree.root}, whose text files are: {examples or 'none'}. {{id}} stands for "
                f"the end of a key, such as {layout.cases[0].key}."
            )
        cases, layout.cases = layout.cases, []
        for case, own in zip(cases, files, strict=True):
            try:
                if not own and name in stored.get(case.key, ()):
                    case.columns[name] = str(stored[case.key][name])
                else:
                    case.columns[name] = _read(case, pattern, own, layout.warnings)
                layout.cases.append(case)
            except SourceError as error:
                layout.refuse(case.key, str(error))
            used.update(own)
    return used


def _read(case: Case, pattern: str, files: Sequence[Path], warnings: list[str]) -> str:
    if not files:
        raise SourceError(
            f"Case {case.key} has {case.first.path}, but nothing that matches {pattern!r}."
        )
    if len(files) > 1:
        raise SourceError(f"{some(files)} all match {pattern!r} for case {case.key}. Narrow it.")
    try:
        text, is_guessed = decode(files[0].read_bytes())
    except (OSError, UnicodeError) as error:
        raise SourceError(f"{files[0]} cannot be read ({error}). Save it as UTF-8.") from None
    if is_guessed:
        warnings.append(f"{files[0]} {NOT_UTF_8}")
    return re.sub(r"\r\n?", "\n", text.strip())


def _files_of_cases(
    tree: SourceTree, cases: Sequence[Case], fields: Fields, pattern: str, texts: Sequence[Path]
) -> list[list[Path]]:
    """Those whose placeholders agree. Namesakes, as cat/1 and dog/1, get what lies beside them."""
    compiled = patterns.compile_pattern(pattern)
    own = [patterns.compile_pattern(t) for ts in without_texts(fields).values() for t in ts]
    shared = [n for n in compiled.groupindex if n == "id" or (own and n in own[0].groupindex)]
    found: dict[object, list[Path]] = defaultdict(list)
    for path in texts:
        if match := compiled.fullmatch("/".join(path.parts[len(tree.root.parts) :])):
            found[tuple(match[name] for name in shared), None].append(path)
            found[tuple(match[name] for name in shared), path.parent].append(path)
    ids = [tuple(map(_placeholders(tree, case, own).get, shared)) for case in cases]
    uses = Counter(ids)
    return [
        found[case_id, case.first.path.parent if uses[case_id] > 1 else None]
        for case, case_id in zip(cases, ids, strict=True)
    ]


def _placeholders(tree: SourceTree, case: Case, own: Sequence[re.Pattern[str]]) -> dict[str, str]:
    matches = (tree.match(pattern, case.first) for pattern in own)
    values = next((match.groupdict() for match in matches if match), {})
    return values | {"id": case.key.rpartition("/")[2]}


def _hint(
    tree: SourceTree, cases: Sequence[Case], fields: Fields, texts: Sequence[Path]
) -> list[str]:
    """The flag to type, if most cases would get a text by it."""
    ending = Counter(path.suffix for path in texts).most_common(1)[0][0]
    stems = [re.sub(r"(\.\w+)*$", "", text) for text in fields.get("image", ())[:1]]
    for pattern in (stem + ending for stem in (*stems, "{id}", "**/{id}")):
        files = [f for f in _files_of_cases(tree, cases, fields, pattern, texts) if len(f) == 1]
        if 2 * len(files) > len(cases):
            skip = " --on-error skip" if len(files) < len(cases) else ""
            return [
                f"{len(files):,} of {len(cases):,} samples have a text file that is not used, such "
                f"as {files[0][0]}. To keep it, add --field caption={shlex.quote(pattern)}{skip}."
            ]
    return []
