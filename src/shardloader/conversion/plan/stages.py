"""The preprocessing that made a folder: how it is recorded, and how it is repeated.

A folder that was made from another has been through that one's stages too.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardloader.conversion.messages import warn
from shardloader.conversion.preprocess.figures import Figures
from shardloader.conversion.preprocess.steps import STEP_KEYWORDS, Preprocess
from shardloader.conversion.previous_version import Previous
from shardloader.errors import OVERWRITE, FormatError, SourceError
from shardloader.schema import SOURCE_AFFINE, Field
from shardloader.shards.legacy import upgraded
from shardloader.shards.manifest import Manifest
from shardloader.storage.locations import Location, open_store

Record = dict[str, Any]  # One stage's settings, and its figures.


def history_of(manifest: Manifest) -> list[Record]:
    """Every stage that its samples have been through, in order."""
    names = [*STEP_KEYWORDS, "transform"]
    last = {name: manifest.settings[name] for name in names if name in manifest.settings}
    if last and "figures" in manifest.source:
        last["figures"] = manifest.source["figures"]
    return [*manifest.source.get("stages", []), *([last] if last else [])]


def like(
    location: Location, transform: object
) -> tuple[Preprocess, list[Record], dict[str, Field]]:
    """For --preprocess-like: a folder's last stage, those before it, and its fields."""
    store = open_store(os.path.expanduser(location))
    folder, manifest = store.path, Manifest.load(store)
    *earlier, last = history_of(manifest) or [{}]
    steps, doubts = _stage(last, folder), []
    lacking = [*earlier, last] if transform is None else earlier
    for name in [stage["transform"] for stage in lacking if "transform" in stage]:
        doubts.append(
            f"{folder} was made with the transform {name}, which is not stored. Pass it again."
        )
    is_explained = earlier or steps.changes_grid or "transform" in last
    if {"unknown": True} in earlier or (SOURCE_AFFINE in manifest.fields and not is_explained):
        doubts.append(
            f"{folder} was made from other shards, and does not say how those were preprocessed. "
            "Convert the new scans like them first, and then give their ShardDataset here."
        )
    warn(doubts)
    return steps, earlier, upgraded(manifest).fields


def continued(
    steps: Preprocess | None,
    wanted: Sequence[Record],
    previous: Previous,
    done: Sequence[Record] | None,
) -> tuple[Preprocess | None, list[Record]]:
    """The steps to run, and the stages before them that the folder is to record.

    `wanted` are those of --preprocess-like. `done` are those that the source has been through, or
    None if nobody knows. An update measures nothing anew: the stored samples have the old figures.
    """
    if kept := previous.kept:
        folder, source = kept.folder, kept.manifest.source
        if steps and replace(steps, figures=None).needs_figures:
            figures = _stage(
                {**steps.keywords(), "figures": source.get("figures", {})}, folder
            ).figures
            if steps.figures not in (None, figures):
                raise SourceError(
                    f"{folder} was made with other figures than --preprocess-like gives now. To "
                    f"replace it, pass {OVERWRITE}."
                )
            steps = replace(steps, figures=figures)
        if done is None and not wanted:
            return steps, source.get("stages", [])
        wanted = wanted or source.get("stages", [])
    done = list(done or ())
    if list(wanted[: len(done)]) != done:
        if wanted:
            warn(["The source was preprocessed otherwise than the folder that it is to be like."])
        return steps, done
    earlier = tuple(_stage(stage, "the folder") for stage in wanted[len(done) :])
    return (replace(steps or Preprocess(), earlier=earlier) if earlier else steps), list(wanted)


def _stage(record: Mapping[str, Any], folder: object) -> Preprocess:
    try:
        steps = Preprocess(**{name: record[name] for name in STEP_KEYWORDS if record.get(name)})
        if steps.needs_figures:
            steps = replace(steps, figures=Figures.from_json(record.get("figures", {})))
    except (AttributeError, TypeError, ValueError) as error:
        raise FormatError(
            f"The manifest of {folder} does not say how it was preprocessed: {error}. "
            "Copy it again."
        ) from None
    return steps
