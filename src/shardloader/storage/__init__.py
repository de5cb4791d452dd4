"""Where a shard folder lies, and how its files get into memory: in place, or through the cache."""
