"""--missing-modality zeros: make room for the channels that a case lacks, and say which."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shardloader.conversion.plan.recipes import Recipe
from shardloader.schema import MODALITY_PRESENT
from shardloader.sources.formats import ArrayInfo, Header, Item
from shardloader.sources.layouts.cases import Layout
from shardloader.sources.listing import some


def fill_gaps(
    layout: Layout, recipes: Mapping[str, Recipe], headers: Mapping[Item, Header]
) -> None:
    """A missing file takes as many channels as its like has in the other cases."""
    cases = [case for case in layout.cases if case.present and case.key in recipes]
    widths: dict[int, int] = {}
    own_widths: dict[str, dict[int, int]] = {}
    for case in cases:
        own = own_widths[case.key] = {}
        for place, part in zip(
            case.by_place("image"), recipes[case.key].parts["image"], strict=True
        ):
            shape = next(iter(headers[part.item].arrays.values())).shape
            own[place] = 1 if part.add_axis else 3 if part.rgb else shape[0]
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
