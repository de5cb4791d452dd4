"""All samples of a split have the same fields. Those that differ get splits of their own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from shardloader.conversion.plan.recipes import Recipe
from shardloader.sources.layouts.cases import Case, Layout, folders_of
from shardloader.sources.listing import some


def separate(layout: Layout, recipes: Mapping[str, Recipe], annotations: Set[str]) -> None:
    """Nothing is invented and nothing dropped: a case without a mask becomes `unlabelled`."""
    names = {key: frozenset(recipe.names) for key, recipe in recipes.items()}
    _refuse_odd_files(layout, {key: found - annotations for key, found in names.items()})
    splits: dict[str | None, dict[frozenset[str], list[Case]]] = defaultdict(dict)
    for case in layout.cases:
        splits[case.split].setdefault(names[case.key], []).append(case)
    for split, groups in splits.items():
        if len(groups) == 1:
            continue
        new_names = _split_names(split, list(groups), annotations)
        for name, (fields, cases) in zip(new_names, groups.items(), strict=True):
            for case in cases:
                case.split = name
            if lacking := frozenset().union(*groups) - fields:
                layout.warnings.append(
                    f"No {' or '.join(sorted(lacking))} for {some(c.first.path for c in cases)}, "
                    f"unlike other samples. They form the split {name!r}."
                )


def _split_names(
    split: str | None, groups: Sequence[frozenset[str]], annotations: Set[str]
) -> list[str]:
    prefix = "" if split in (None, "train") else f"{split}-"
    if len({fields - annotations for fields in groups}) > 1:
        return [prefix + "+".join(sorted(fields - {"key", "affine"})) for fields in groups]
    everything = frozenset().union(*groups)
    simple = len(groups) == 2 and everything in groups
    names = []
    for fields in groups:
        lacking = "unlabelled" if simple else "-".join(["no", *sorted(everything - fields)])
        names.append((split or "train") if fields == everything else prefix + lacking)
    return names


def _refuse_odd_files(layout: Layout, names: Mapping[str, frozenset[str]]) -> None:
    """Folders may differ in kind, but a file unlike its neighbours is more likely a mistake."""
    counts: dict[tuple[str, ...], Counter[frozenset[str]]] = defaultdict(Counter)
    for case in layout.cases:
        counts[folders_of(case.first)][names[case.key]] += 1
    cases, layout.cases = layout.cases, []
    for case in cases:
        usual = counts[folders_of(case.first)].most_common(1)[0][0]
        if names[case.key] == usual:
            layout.cases.append(case)
        else:
            layout.refuse(
                case.key,
                f"{case.first.path} gives the fields {sorted(names[case.key] - {'key'})}, but its "
                f"neighbours give {sorted(usual - {'key'})}. Save the same arrays in every file.",
            )
