"""Feed nnU-Net's own trainer from shards of its own preprocessed data."""
