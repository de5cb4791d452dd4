"""What a conversion needs to know about folders of format 1."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardloader.conversion.plan.fingerprints import digest
from shardloader.conversion.plan.plan import ConversionPlan, Earlier
from shardloader.conversion.plan.tree_cohort import TreeCohort
from shardloader.conversion.write.revision import Revision
from shardloader.shards.table import STORED_ROW


def fingerprint(plan: ConversionPlan) -> str:
    """Format 1 has no stamp for each sample, but this one digest of the whole plan."""
    assert isinstance(plan.cohort, TreeCohort)
    source = {name: value for name, value in plan.source.items() if name != "transform"}
    if plan.classes:
        counts = Counter(str(entry.label) for entry in plan.cohort.entries)
        source["class_counts"] = [counts[name] for name in plan.classes]
    shards = [shard.fingerprint for shard in plan.shards]
    return digest([shards, plan.classes, source, [problem.key for problem in plan.problems]])


def linked(revision: Revision, earlier: Earlier) -> Revision:
    """Mark the new shards that hold just an old one's samples, so that loader states still fit."""
    old = earlier.kept
    if not old or old.manifest.table or "key" not in old.table.column_names:
        return revision
    old_shards = old.manifest.shards
    old_keys = _keys_by_shard(old.table, [shard.samples for shard in old_shards])
    checksums = {keys: shard.checksum for keys, shard in zip(old_keys, old_shards, strict=True)}
    shards = list(revision.shards)
    new_keys = _keys_by_shard(revision.table, [written.shard.samples for written in shards])
    for place in range(len(old_shards), len(shards)):
        shard = replace(shards[place].shard, replaces=checksums.get(new_keys[place]))
        shards[place] = replace(shards[place], shard=shard)
    return replace(revision, shards=shards)


def _keys_by_shard(table: pa.Table, sizes: list[int]) -> list[tuple[object, ...]]:
    keys = np.full(sum(sizes), None, object)
    keys[table[STORED_ROW].to_numpy()] = table["key"].to_pylist()
    return [tuple(part) for part in np.split(keys, np.cumsum(sizes)[:-1])]
