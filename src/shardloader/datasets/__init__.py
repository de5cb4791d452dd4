"""What a sample is: the shard-backed datasets, and the one way their fields are read."""
