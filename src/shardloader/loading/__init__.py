"""From a dataset to batches: their order, how they are built, and the way to the device."""
