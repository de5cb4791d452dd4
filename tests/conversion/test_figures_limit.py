"""max_sample_size also holds while the training split is measured."""

import numpy as np

from shardloader import convert
from tests.conversion.trees import save, voxels


def test_a_file_that_is_too_large_has_no_say_in_the_median_spacing(tmp_path):
    small, large = tmp_path / "small.nii.gz", tmp_path / "large.nii.gz"
    save(small, voxels("small", (4, 4, 4)), np.diag([2.0, 2, 2, 1]))
    save(large, voxels("large", (40, 40, 40)), np.diag([4.0, 4, 4, 1]))
    samples = [{"image": small}, {"image": large}]
    summary = convert(
        samples, tmp_path / "out", spacing="median", max_sample_size=10_000, on_error="skip"
    )
    assert [key for key, _ in summary.skipped] == ["1"]
    assert summary.source["figures"]["spacing"] == [2, 2, 2]
