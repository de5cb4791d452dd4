"""Decide what to write, from headers alone: the samples, their fields, splits and shards."""
