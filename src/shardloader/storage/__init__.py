"""Where a shard folder lies, and the node cache through which a remote or slow one is read."""
