"""Sources to shards: plan from headers, write each shard in a worker, then the manifest."""

from shardloader.conversion.api import convert
from shardloader.conversion.summary import Summary

__all__ = ["Summary", "convert"]
