"""What to type if a tree's splits may divide a subject. Patterns are tried first."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardloader.cohort import leaks
from shardloader.cohort.leaks import Cut
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.roles.names import MASK, without_texts
from shardloader.sources import layouts
from shardloader.sources.layouts import advice
from shardloader.sources.layouts.cases import Case, Fields, Layout, SourceTree, folders_of
from shardloader.sources.structures.offers import images_of


def warnings_for(
    tree: SourceTree,
    layout: Layout,
    subject_of: Mapping[str, str],
    settings: ConversionSettings,
) -> list[str]:
    """Nothing if the user has said who the subjects are."""
    in_pattern = any("{subject}" in text for own in settings.fields.values() for text in own)
    if not settings.deals or settings.subject_column or in_pattern:
        return []
    cases = layout.cases
    keys, subjects = [case.key for case in cases], [subject_of[case.key] for case in cases]
    names = dict.fromkeys(name for case in cases for name in case.persons)
    if column := leaks.in_columns({n: [c.persons.get(n) for c in cases] for n in names}, subjects):
        return [
            f"Several samples share a value in the table's column {column!r}, but count as "
            "different subjects, so they may be split up. To keep them together, pass "
            f"--subject-column {shlex.quote(column)}."
        ]
    if not (cuts := leaks.in_names(keys, subjects, [case.label for case in cases])):
        return []
    ways = ["pass --labels TABLE --subject-column NAME"]
    if fields := _fields_with_subject(images_of(tree, layout.structure_files), settings, cuts):
        has_own = bool(settings.fields) or settings.layout != "auto"
        instead = " in place of your --field or --layout" if has_own else ""
        ways.insert(0, f"pass {advice.as_flags(fields)}{instead}")
    return [f"{leaks.describe(cuts)} To keep them together, {', or '.join(ways)}."]


def _fields_with_subject(
    tree: SourceTree, settings: ConversionSettings, cuts: Mapping[str, Cut]
) -> Fields | None:
    """Patterns that give the same cases, splits and classes as now, and these subjects."""
    for_arrays = without_texts(settings.fields)
    # Under --segments, such patterns only choose among the structures, which `tree` lacks.
    choosing = {MASK: for_arrays.pop(MASK)} if settings.segments and MASK in for_arrays else {}
    now = layouts.arrange(tree, settings.layout, for_arrays)  # As it was before the table.
    cases = [case for case in now.cases if case.key in cuts]
    if not cases or now.mask_classes:  # Patterns would lose the names in dataset.json.
        return None
    example = max(cases, key=lambda case: len(case.all_items))
    wanted = {c.first: (c.items, c.split, c.label) for c in now.cases}
    for name in _forms_of_name(cuts[example.key], [cut.rest for cut in cuts.values()]):
        fields = _patterns(tree, example, cuts[example.key], name)
        try:
            then = {case.first: case for case in layouts.arrange(tree, fields=fields).cases}
        except (SourceError, ValueError):
            continue
        is_same = wanted == {first: (c.items, c.split, c.label) for first, c in then.items()}
        if is_same and all(cuts[case.key].subject in then[case.first].subjects for case in cases):
            texts = {n: own for n, own in settings.fields.items() if n not in for_arrays}
            texts = {n: [own[0].replace("{id}", name)] for n, own in texts.items()}
            return {**fields, **texts, **choosing}
    return None


def _forms_of_name(cut: Cut, rests: Sequence[str]) -> list[str]:
    """{subject} takes in all that it can, so what follows must hold it back."""
    if cut.separator == "/":
        return ["{id}"]
    lead = re.sub(r"[\d{}*?].*", "", os.path.commonprefix(list(rests)))  # noqa: RUF071
    starred = re.sub(r"[^-_. ]+(?=[-_. ])", "*", re.sub(r"[^-_. ]*$", "", cut.rest, count=1))
    return [
        "{subject}" + cut.separator + text + "{id}" for text in dict.fromkeys(["", lead, starred])
    ]


def _patterns(tree: SourceTree, case: Case, cut: Cut, name: str) -> dict[str, list[str]]:
    """From the paths of one case, in which `name` stands for the name that was cut."""
    meanings = {cut.subject: "{subject}", cut.rest if cut.separator == "/" else "".join(cut): name}
    in_all = set.intersection(*(set(folders_of(item)) for item in case.all_items))
    fields = defaultdict(list)
    for field, items in case.items.items():
        for item in items:
            *folders, file = tree.path_of(item).split("/")
            levels = []
            for folder in folders:
                if folder.lower() == case.split or folder == case.label:
                    levels.append("{label}" if folder == case.label else "{split}")
                elif folder in in_all and folder not in meanings:
                    levels.append("*")
                else:
                    levels.append(advice.generalise(folder, meanings))
            fields[field].append("/".join([*levels, advice.generalise(file, meanings)]))
    return dict(fields)
