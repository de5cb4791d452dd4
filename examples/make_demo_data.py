"""Write a small MRI-like tree: heads with and without a bright lesion, in class folders.

python examples/make_demo_data.py mri
"""

import argparse
from pathlib import Path

import nibabel
import numpy as np

EXTENT = (96, 96, 64)
AFFINE = np.diag([2.0, 2.0, 2.5, 1.0])


def head(rng, with_lesion):
    axes = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in EXTENT)]

    def ball(centre, radius):
        return sum((axis - at) ** 2 for axis, at in zip(axes, centre, strict=True)) < radius**2

    volume = ball((0, 0, 0), rng.uniform(0.75, 0.9)) * rng.normal(400, 30, EXTENT)
    if with_lesion:
        volume += 500 * ball(rng.uniform(-0.3, 0.3, 3), 0.25)
    return volume.astype(np.int16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, np.random.default_rng(0)
    for index in range(32):
        path = folder / ("control", "lesion")[index % 2] / f"sub-{index:02}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(head(rng, index % 2), AFFINE).to_filename(path)
    print(f"wrote 32 volumes to {folder}")
