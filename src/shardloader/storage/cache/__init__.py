"""The node cache, through which a remote or slow folder is read. Others import only this module.

`CachedFiles.map` shows files in a window, with a gate. The gate's `require` fetches byte ranges
into that window, and its `prefetch` only into the cache.
"""

from shardloader.storage.cache.fetch import seconds_waited, take_fetched_bytes
from shardloader.storage.cache.files import CachedFiles
from shardloader.storage.cache.folder import CacheFolder
from shardloader.storage.cache.prefetch import Prefetcher

__all__ = ["CacheFolder", "CachedFiles", "Prefetcher", "seconds_waited", "take_fetched_bytes"]
