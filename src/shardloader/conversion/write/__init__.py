"""Carry out a plan: write the shards, then commit them to the output folder."""
