"""The recipes of a whole tree. Some of what each does depends on the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from shardloader.conversion.plan.parts import Part
from shardloader.conversion.plan.plan import FileSamples
from shardloader.conversion.plan.recipes import ReadingRules, Recipe, write_recipe
from shardloader.conversion.plan.stored_files import Probes
from shardloader.conversion.plan.tree_shards import file_samples
from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.schema import MODALITY_PRESENT
from shardloader.sizes import format_size
from shardloader.sources.formats import STRUCTURE_SETS, ArrayInfo, Header, Item
from shardloader.sources.layouts.cases import Case, Layout
from shardloader.sources.listing import some


def write_recipes(
    layout: Layout, probes: Probes, rules: ReadingRules, max_bytes: int
) -> dict[str, Recipe]:
    _require_named_grid(layout, rules)
    headers = {item: probe.header for item, probe in probes.items()}
    to_rgb = _mixed_colours(layout.cases, headers)
    recipes = {}
    for case in layout.cases:
        if not all(item in probes for item in case.all_items):
            continue
        layout.warnings += [text for item in case.all_items for text in headers[item].warnings]
        try:
            recipe = write_recipe(case, headers, to_rgb, rules, layout.warnings)
        except SourceError as error:
            layout.refuse(case.key, str(error))
            continue
        if (nbytes := recipe.nbytes) > max_bytes:
            layout.refuse(
                case.key,
                f"{recipe.title} makes a sample of {format_size(nbytes)}, above the limit of "
                f"{format_size(max_bytes)}. If that is its true size, raise --max-sample-size.",
            )
            continue
        recipe.constants |= probes[case.first].tags
        recipes[case.key] = recipe
    _fill_gaps(layout, recipes, headers)
    if any("affine" in recipe.constants for recipe in recipes.values()):
        for recipe in recipes.values():
            if "affine" not in recipe.names:
                recipe.constants["affine"] = np.eye(4)
                layout.warnings.append(
                    f"{recipe.title} has no geometry, unlike others; its affine is the identity."
                )
    return recipes


def _require_named_grid(layout: Layout, rules: ReadingRules) -> None:
    if not (rules.resample_to and layout.cases):
        return
    fields = {name: None for case in layout.cases for name in case.items}
    if rules.segments:  # That mask has no grid of its own.
        fields.pop(MASK, None)
    channels = map(str.casefold, rules.channels)
    if rules.resample_to not in fields and rules.resample_to.casefold() not in channels:
        raise ValueError(
            f"--resample-to is {rules.resample_to!r}, but no field or channel is called so. Choose "
            f"from {some([*fields, *rules.channels])}."
        )


def leftovers(layout: Layout, probes: Probes) -> list[FileSamples]:
    """The files of refused cases, each alone, since they may have faults of their own."""
    used = {item for case in layout.cases for item in case.all_items}
    unused = {path for path, _ in layout.ignored}
    recipes = [
        Recipe(item.name, probe.header.kind, {"image": [Part(item)]}, probe.header.arrays)
        for item, probe in probes.items()
        if item.files and item not in used and item.path not in unused
        if item.format not in STRUCTURE_SETS
    ]
    return [file_samples([recipe], probes) for recipe in recipes]


def _mixed_colours(cases: Sequence[Case], headers: Mapping[Item, Header]) -> set[tuple[str, int]]:
    """The fields, and places in their stacks, whose pictures differ in their channel count."""
    counts = defaultdict(set)
    for case in cases:
        for name in case.items:
            for place, item in case.by_place(name).items():
                if item in headers and headers[item].picture_mode:
                    counts[name, place].add(headers[item].arrays["image"].shape[0])
    return {slot for slot, found in counts.items() if len(found) > 1}


def _fill_gaps(
    layout: Layout, recipes: Mapping[str, Recipe], headers: Mapping[Item, Header]
) -> None:
    """For --missing-modality zeros. A missing file takes as many channels as its like has."""
    cases = [case for case in layout.cases if case.present and case.key in recipes]
    widths: dict[int, int] = {}
    own_widths: dict[str, dict[int, int]] = {}
    for case in cases:
        own = own_widths[case.key] = {}
        for place, part in zip(
            case.by_place("image"), recipes[case.key].parts["image"], strict=True
        ):
            shape = next(iter(headers[part.item].arrays.values())).shape
            if part.add_axis:
                own[place] = 1
            else:
                own[place] = 3 if part.rgb else shape[0]
        widths = own | widths
    for case in cases:
        recipe, sizes = recipes[case.key], widths | own_widths[case.key]
        present = np.repeat(case.present, [sizes.get(at, 1) for at in range(len(case.present))])
        image = recipe.arrays["image"]
        recipe.arrays["image"] = ArrayInfo((len(present), *image.shape[1:]), image.dtype)
        recipe.constants[MODALITY_PRESENT] = present
    if lacking := [case.key for case in cases if not all(case.present)]:
        layout.warnings.append(
            f"Missing modalities are zeros in {len(lacking):,} of {len(cases):,} cases "
            f"({some(lacking, 5)}). The field {MODALITY_PRESENT} says which channels are real."
        )
