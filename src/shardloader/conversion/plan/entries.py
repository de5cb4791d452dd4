"""A tree's sample as it is planned: its row of the table, and the hash of what it is made from."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardloader.conversion.cells import COHORT_COLUMNS, SAMPLE_HASH, Row
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.plan.headers import Probe
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.plan.roster import Candidate
from shardloader.conversion.settings import ConversionSettings
from shardloader.roles.names import MASK
from shardloader.sources.formats import Item


@dataclass(slots=True)
class Entry:
    """One sample of the next version.

    `row` is what the plan knows of it, and `old` the row that it has in the folder. `label` is
    the label as the source gives it, and `read_cells` names the cells that only reading can give:
    None for all, as under a transform.
    """

    row: Row
    subject_ids: Sequence[str]
    label: Any = None
    read_cells: Collection[str] | None = ()
    old: Row | None = None
    to_write: bool = True
    in_source: bool = True

    @property
    def key(self) -> str:
        return str(self.row["key"])


def _table_constants(recipe: Recipe) -> dict[str, Any]:
    """The fields that are known without reading, and fit in a cell."""
    return {
        name: value
        for name, value in recipe.constants.items()
        if name == "label" or not getattr(value, "ndim", 0)
    }


def fields_in_table(recipe: Recipe, settings: ConversionSettings) -> frozenset[str]:
    """A transform may do anything with a field, so its samples are stored as it leaves them."""
    if settings.transform is not None:
        return frozenset()
    return frozenset(_table_constants(recipe)).difference(COHORT_COLUMNS)


def entry_of(
    candidate: Candidate,
    recipe: Recipe,
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    code: str | None,
    orders: Mapping[str, list[int]],
) -> Entry:
    """`code` is the transform's digest. Without one there is no hash, so nothing is reused."""
    in_table = fields_in_table(recipe, settings)
    stored = {n: str(v) for n, v in recipe.constants.items() if n not in in_table and n != "affine"}
    shapes = {name: [info.shape, info.dtype.name] for name, info in recipe.arrays.items()}
    made_from: list[Any] = [
        code,
        recipe.key,
        stored,
        shapes,
        "affine" in recipe.names,
        parts_of(recipe, probes),
    ]
    made_from += [*_corrections(recipe, settings), *orders.items()]
    row = candidate.match_keys | _table_constants(recipe)
    row |= {"split": candidate.case.split, SAMPLE_HASH: code and digest(made_from)}
    read_cells = recipe.arrays if settings.transform is None else None
    return Entry(row, candidate.subject_ids, candidate.case.label, read_cells, candidate.old)


def _corrections(recipe: Recipe, settings: ConversionSettings) -> list[str]:
    """What earlier releases did wrong to such a sample, so that an update does it again."""
    turned = [name for name, (first, *_) in recipe.parts.items() if first.turn and name != MASK]
    steps, shapes = settings.preprocess, [info.shape[1:] for info in recipe.arrays.values()]
    is_slice = recipe.kind == "volume" and any(shape.count(1) == 1 for shape in shapes)
    is_cut_to_cube = steps and isinstance(steps.size, tuple) and len(steps.size) == 1
    return turned + ["one slice"] * bool(is_slice and is_cut_to_cube)


def parts_of(recipe: Recipe, probes: Mapping[Item, Probe]) -> list[Any]:
    """What is known of a sample's files. Their stamps cover their headers, so the affine too."""
    return [
        (name, part.item.name, part.rgb, probes[part.item].stamps)
        for name, parts in recipe.parts.items()
        for part in parts
    ]
