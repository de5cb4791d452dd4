"""Other libraries' augmentation, on volumes held in memory.

Each maker takes the patch size, and gives a function from a volume's (image, mask, rng) to a patch.
Apart from nnU-Net, which has its own way, the peers change only the cut patch. That is the cheapest
way to use them, though it leaves the corners of a turned patch empty.
"""

import math

import numpy as np
import torch

DEGREES, ZOOMS, NOISE = 30, (0.7, 1.4), 0.1
KEYS = ("image", "mask")


class Patches:
    def __init__(self, volumes, make_patch, per_volume):
        self.volumes, self.make_patch, self.per_volume = volumes, make_patch, per_volume

    def __len__(self):
        return len(self.volumes) * self.per_volume

    def __getitem__(self, index):
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        image, mask = self.make_patch(*self.volumes[index % len(self.volumes)], rng)
        return {"image": image, "mask": mask}


def random_origin(extent, size, rng):
    return [int(rng.integers(max(length - size, 0) + 1)) for length in extent]


def crop(image, mask, size, rng):
    box = (..., *(slice(at, at + size) for at in random_origin(image.shape[1:], size, rng)))
    return image[box], mask[box]


def nnunet_transforms(size):
    """What nnU-Net 2.8's get_training_transforms builds, without deep supervision."""
    from batchgeneratorsv2.transforms.intensity import brightness, contrast, gamma, gaussian_noise
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial import low_resolution, mirroring, spatial
    from batchgeneratorsv2.transforms.utils import compose, random, remove_label

    factors, exponents = contrast.BGContrast((0.75, 1.25)), contrast.BGContrast((0.7, 1.5))
    chances = [
        (0.1, gaussian_noise.GaussianNoiseTransform((0, 0.1), 1, synchronize_channels=True)),
        (0.2, GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5, benchmark=True)),
        (0.15, brightness.MultiplicativeBrightnessTransform(factors, False)),
        (0.15, contrast.ContrastTransform(factors, True, False)),
        (
            0.25,
            low_resolution.SimulateLowResolutionTransform((0.5, 1), False, True, None, None, 0.5),
        ),
        (0.1, gamma.GammaTransform(exponents, 1, False, 1, 1)),
        (0.3, gamma.GammaTransform(exponents, 0, False, 1, 1)),
    ]
    turn = spatial.SpatialTransform(
        (size,) * 3,
        patch_center_dist_from_border=0,
        random_crop=False,
        p_rotation=0.2,
        rotation=(-math.radians(DEGREES), math.radians(DEGREES)),
        p_scaling=0.2,
        scaling=ZOOMS,
        p_synchronize_scaling_across_axes=1,
        border_mode_seg="constant",
        padding_value_seg=-1,
    )
    return compose.ComposeTransforms(
        [
            turn,
            *(random.RandomTransform(step, chance) for chance, step in chances),
            mirroring.MirrorTransform((0, 1, 2)),
            remove_label.RemoveLabelTansform(-1, 0),
        ]
    )


def nnunet(size):
    """As nnU-Net's loader does, cut and pad a box that is large enough to turn the patch in."""
    steps, angle = nnunet_transforms(size), math.radians(DEGREES)
    larger = int(size * (math.cos(angle) + math.sin(angle)) / 0.85)

    def padded(array, starts, value, dtype):
        axes = zip(starts, array.shape[1:], strict=True)
        box = [slice(max(start, 0), min(start + larger, length)) for start, length in axes]
        inside = [slice(b.start - s, b.stop - s) for b, s in zip(box, starts, strict=True)]
        out = torch.full((len(array), *[larger] * 3), value, dtype=dtype)
        out[(..., *inside)] = array[(..., *box)]
        return out

    def make_patch(image, mask, rng, origin=None):
        origin = origin or random_origin(image.shape[1:], size, rng)
        starts = [at - (larger - size) // 2 for at in origin]
        patch = steps(
            image=padded(image, starts, 0, torch.float32),
            segmentation=padded(mask, starts, -1, torch.int16),
        )
        return patch["image"], patch["segmentation"]

    return make_patch


def monai_affine(size):
    from monai.transforms import RandAffined

    step = RandAffined(
        KEYS,
        (size,) * 3,
        prob=1,
        rotate_range=[math.radians(DEGREES)] * 3,
        scale_range=[(ZOOMS[0] - 1, ZOOMS[1] - 1)] * 3,
        mode=("bilinear", "nearest"),
        padding_mode="zeros",
        cache_grid=True,
    )

    def make_patch(image, mask, rng):
        step.set_random_state(int(rng.integers(2**31)))
        patch = step(dict(zip(KEYS, crop(image, mask, size, rng), strict=True)))
        return patch["image"].as_tensor(), patch["mask"].as_tensor()

    return make_patch


def torchio_affine(size):
    import SimpleITK
    import torchio

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)  # Each worker has one core.
    step = torchio.RandomAffine(ZOOMS, DEGREES, isotropic=True, default_pad_value=0, copy=False)

    def make_patch(image, mask, rng):
        image, mask = crop(image, mask, size, rng)
        images = {"image": torchio.ScalarImage(tensor=image), "mask": torchio.LabelMap(tensor=mask)}
        patch = step(torchio.Subject(images))
        return patch["image"].data, patch["mask"].data

    return make_patch


def medrs_crops(size):
    """medrs crops as it reads, so its volumes are (path, extent) of cached .nii files."""
    import medrs

    def make_patch(image, mask, rng):
        origin, seed = random_origin(image[1], size, rng), int(rng.integers(2**62))
        crops = [medrs.load_cropped(str(path), origin, [size] * 3) for path, _ in (image, mask)]
        image, mask = (medrs.random_flip(one, [0, 1, 2], 0.5, seed) for one in crops)
        image = medrs.random_gaussian_noise(image, NOISE, seed)
        return image.to_torch()[None], mask.to_torch()[None]

    return make_patch
