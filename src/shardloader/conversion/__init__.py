"""Sources to shards: plan from headers, write each shard in a worker, then commit a manifest."""

from shardloader.cohort.changes import Changes
from shardloader.conversion.api import convert
from shardloader.conversion.summary import Summary
from shardloader.conversion.write.removal import remove

__all__ = ["Changes", "Summary", "convert", "remove"]
