"""What is on disk: the manifest, Arrow and HDF5 shards, and reads by offset."""
