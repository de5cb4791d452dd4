"""What a conversion needs to know about folders of format 1."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardloader.cohort.cohort import Cohort
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.write.next_version import NextVersion
from shardloader.shards.table import STORED_ROW

_FORMAT_1_SOURCE = ("layout", "bare_arrays", "channels", "mask_classes", "table")


def plan_hash(plan: ConversionPlan, cohort: Cohort) -> str:
    """Format 1 has no hash for each sample, but this one of the whole plan."""
    source = {name: plan.source[name] for name in _FORMAT_1_SOURCE if name in plan.source}
    if plan.classes:
        counts = Counter(str(cohort.label_of(entry)) for entry in cohort.entries)
        source["class_counts"] = [counts[name] for name in plan.classes]
    shards = [shard.shard_hash for shard in plan.shards]
    return digest([shards, plan.classes, source, [problem.key for problem in plan.problems]])


def linked(next_version: NextVersion, previous: Previous) -> NextVersion:
    """Mark the new shards that hold just an old one's samples, so that loader states still fit."""
    old = previous.kept
    if not old or not old.needs_migration or "key" not in old.table.column_names:
        return next_version
    old_shards = old.manifest.shards
    old_keys = _keys_by_shard(old.table, [shard.samples for shard in old_shards])
    checksums = {keys: shard.checksum for keys, shard in zip(old_keys, old_shards, strict=True)}
    shards = list(next_version.shards)
    new_keys = _keys_by_shard(next_version.table, [written.shard.samples for written in shards])
    for place in range(len(old_shards), len(shards)):
        shard = replace(shards[place].shard, replaces=checksums.get(new_keys[place]))
        shards[place] = replace(shards[place], shard=shard)
    return replace(next_version, shards=shards)


def _keys_by_shard(table: pa.Table, sizes: list[int]) -> list[tuple[object, ...]]:
    keys = np.full(sum(sizes), None, object)
    keys[table[STORED_ROW].to_numpy()] = table["key"].to_pylist()
    return [tuple(part) for part in np.split(keys, np.cumsum(sizes)[:-1])]
