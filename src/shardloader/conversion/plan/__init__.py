"""Decide what to write, from headers alone: the samples, their fields, splits and shards.

tree.py plans a folder of files, and datasets.py a Python source. A tree's table is made like this:

    roster       pairs the source's cases with the stored rows, and finds their subjects
    labels       joins the user's table to the cases
    entries      gives each usable case its planned row
    tree_cohort  adds the stored rows that stay, and says what has changed
    dealing      gives all of them a split and a fold

dataset_cohort does the same for a Python source, once its samples have been read. Either table
then goes to write/next_version.py, which makes it the folder's next version.
"""
