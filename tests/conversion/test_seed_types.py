"""A seed means the same as a NumPy integer and as a plain one."""

import numpy as np

from shardloader import ShardDataset, convert
from tests.conversion.trees import save, voxels


def add_scans(root, numbers):
    for number in numbers:
        save(root / f"scan{number:02}.nii.gz", voxels(f"scan{number}", (2, 2, 2)))


def splits_in(folder):
    table = ShardDataset(folder, split="all").table
    return dict(zip(table["key"].to_pylist(), table["split"].to_pylist(), strict=True))


def test_subjects_keep_their_splits_when_the_seed_changes_only_its_type(tmp_path):
    root, out = tmp_path / "scans", tmp_path / "out"
    options = {"split": "train=0.5,val=0.5", "jobs": 1}
    add_scans(root, range(8))
    before = splits_in(convert(root, out, seed=np.int64(3), **options))
    add_scans(root, range(8, 15))
    after = splits_in(convert(root, out, seed=3, overwrite=True, **options))
    assert {key: after[key] for key in before} == before
    assert convert(root, out, seed=np.int64(3), **options).status == "unchanged"
