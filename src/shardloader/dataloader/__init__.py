"""torch's own DataLoader, with its batches delivered through the ring: `shardloader run`.

Nothing here may import the shards' readers. Every spawned worker would pay for that.
"""
