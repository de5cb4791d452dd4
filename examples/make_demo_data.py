"""Write a small MRI-like tree: heads with and without a bright lesion, in class folders.

python examples/make_demo_data.py mri
python examples/make_demo_data.py scans --masks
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
    lesion = ball(rng.uniform(-0.3, 0.3, 3), 0.25) if with_lesion else np.zeros(EXTENT, bool)
    return (volume + 500 * lesion).astype(np.int16), lesion.astype(np.uint8)


def save(voxels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, AFFINE).to_filename(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--masks", action="store_true", help="subject folders with lesion masks")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    for index in range(32):
        subject = f"sub-{index:02}"
        image, mask = head(rng, with_lesion=args.masks or index % 2)
        if args.masks:
            save(image, args.folder / subject / "t1.nii.gz")
            save(mask, args.folder / subject / "seg.nii.gz")
        else:
            save(image, args.folder / ("control", "lesion")[index % 2] / f"{subject}.nii.gz")
    print(f"wrote 32 volumes to {args.folder}")
