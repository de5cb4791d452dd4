"""Decide what to write, before any voxel is read: the samples, their fields, splits and shards.

tree.py is the `Source` for a folder of files, and datasets.py that for Python objects. Each
describes its samples, and has the cohort package reconcile them with the stored ones.
"""
