"""What to change at random, by how much and how often."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from shardloader.augmentation.batches import augment_batch
from shardloader.augmentation.recipe import Recipe, is_left_out
from shardloader.augmentation.step import Step
from shardloader.augmentation.steps import STEPS
from shardloader.schema import Role

Range: TypeAlias = float | Sequence[float] | None
Chances: TypeAlias = float | Mapping[str, float]


class Augment:
    """An immutable description of random changes to 2D or 3D samples.

    Pass it as `augment=` to ShardDataset, RandomPatches or Slices, and samples are changed as they
    are read. Or pass it as a loader's `device_transform`, and batches are changed on the device.

    The spatial steps move images, masks, targets, points and boxes together. The others change
    images only, and run in the order in which they are listed here. A range is a pair
    `(low, high)`, or one number.

    Args:
        rotate: The largest angle in degrees, up to 180, or one for each of three axes. Volumes
            turn in millimetre space.
        scale: A range of zooms, where more than 1 enlarges. 0.1 means (0.9, 1.1).
        elastic: A range for the largest shift of a smooth deformation, in millimetres, or in
            voxels where there is no affine. 5 means (0, 5).
        resized_crop: The size to which a random part of the sample is resized, as one int or one
            for each spatial axis.
        crop_area: A range for the share of the area that `resized_crop` takes. 0.2 means (0.2, 1).
            The default is (0.08, 1).
        resize: The size to which the whole sample is resized: one int for its shortest side, or
            one for each spatial axis.
        center_crop: The size of the middle part that is kept, given like `resized_crop`.
        flip: The spatial axes to mirror, each half of the time. True means all of them. "LR", "AP"
            and "SI" name the axes that run left to right, front to back and head to foot.
        bias_field: A range for the strength of a smooth shading, as the largest logarithm of its
            factor. 0.3 means (0, 0.3).
        noise: A range for the standard deviation of Gaussian noise, in the image's units. For
            uint8 pictures it is a share of 255. 0.05 means (0, 0.05).
        blur: A range for the sigma of a Gaussian blur in voxels, drawn for each axis. 1 means
            (0, 1).
        brightness: A range of factors for the values. 0.25 means (0.75, 1.25).
        contrast: A range of factors for the distance from the mean. 0.25 means (0.75, 1.25).
            Values stay within their old range.
        saturation: A range of factors for a colour's distance from grey. 0.4 means (0.6, 1.4).
        hue: A range of turns of the colour wheel, up to 0.5. 0.1 means (-0.1, 0.1).
        low_resolution: A range for the share of voxels kept along each axis. 0.5 means (0.5, 1).
        inverted_gamma: Like `gamma`, on the negated image.
        gamma: A range of exponents for the values scaled to 0 to 1. The mean and deviation are
            kept. 0.3 means (0.7, 1.3).
        normalize: `(mean, std)`, each one number or one for each channel. For uint8 pictures they
            are shares of 255, and the pictures come as float32.
        p: The chance of each random step, as one number or by name. Those not named get 1.
        p_channel: Once an intensity step is chosen, its chance for each channel, given like `p`.
        keep_thick_slices: Turn, zoom, deform and coarsen only within the slice plane, in volumes
            whose slices are over three times as thick as their pixels are wide.
        **unknown: Any other keyword is refused, with a list of the steps.
    """

    __slots__ = ("_recipe",)

    def __init__(
        self,
        *,
        rotate: float | Sequence[float] | None = None,
        scale: Range = None,
        elastic: Range = None,
        resized_crop: int | Sequence[int] | None = None,
        crop_area: Range = None,
        resize: int | Sequence[int] | None = None,
        center_crop: int | Sequence[int] | None = None,
        flip: bool | int | str | Sequence[int | str] | None = None,
        bias_field: Range = None,
        noise: Range = None,
        blur: Range = None,
        brightness: Range = None,
        contrast: Range = None,
        saturation: Range = None,
        hue: Range = None,
        low_resolution: Range = None,
        inverted_gamma: Range = None,
        gamma: Range = None,
        normalize: Sequence[float | Sequence[float]] | None = None,
        p: Chances = 1.0,
        p_channel: Chances = 1.0,
        keep_thick_slices: bool = False,
        **unknown: object,
    ) -> None:
        given = locals()  # Each step has a keyword of its own name.
        steps = {step.name: given[step.name] for step in STEPS} | {"crop_area": crop_area}
        self._recipe = Recipe.of(steps | unknown, p, p_channel, keep_thick_slices)
        keywords = self._recipe.keywords()
        zooms_out = "scale" in keywords and keywords["scale"][0] < keywords["scale"][1] <= 1
        if zooms_out and "resized_crop" in keywords and is_left_out(crop_area):
            warnings.warn(
                f"scale={keywords['scale']} zooms out here, so that padding surrounds the picture. "
                f"For the `scale` of torchvision's RandomResizedCrop, give crop_area="
                f"{keywords['scale']} in its place. If you do mean to zoom out, add "
                "crop_area=(0.08, 1).",
                stacklevel=2,
            )

    @classmethod
    def nnunet(cls, **changes: Any) -> Augment:
        """The default steps, ranges and chances of nnU-Net 2.8.

        Args:
            **changes: Keywords of Augment that replace nnU-Net's, such as `flip=None`. A dict
                given as `p` or `p_channel` replaces only the chances that it names.
        """
        steps: dict[str, Any] = {
            "rotate": 30,
            "scale": (1 / 1.4, 1 / 0.7),  # nnU-Net's 0.7 to 1.4 scales the field of view.
            "flip": True,
            "noise": (0, 0.1),  # nnU-Net calls this a variance, but uses it as the deviation.
            "blur": (0.5, 1),
            "brightness": (0.75, 1.25),
            "contrast": (0.75, 1.25),
            "low_resolution": (0.5, 1),
            "inverted_gamma": (0.7, 1.5),
            "gamma": (0.7, 1.5),
            "keep_thick_slices": True,
            **changes,
        }
        left_out = {name for name, value in steps.items() if is_left_out(value)}
        for keyword, usual in _NNUNET_CHANCES.items():
            given = changes.get(keyword, {})
            if isinstance(given, Mapping):
                kept = {name: chance for name, chance in usual.items() if name not in left_out}
                steps[keyword] = {**kept, **given}
        return cls(**steps)

    @property
    def recipe(self) -> Recipe:
        """The checked steps, each with its range and chances."""
        return self._recipe

    @property
    def steps(self) -> tuple[Step, ...]:
        """Those of the recipe, each with its `name`, in the order in which they run."""
        return self._recipe.steps

    def __call__(
        self,
        batch: Any,
        pad: float | Mapping[str, float] = 0,
        *,
        roles: Mapping[Any, Role] | None = None,
    ) -> Any:
        """Augment a batch on its own device, with new draws from torch's CPU generator.

        Args:
            batch: A dict, a tuple that starts with the images, or the images alone. Images have
                the shape (N, C, H, W) or (N, C, D, H, W). The batch itself is not changed.
            pad: The value outside the images, for all fields or by name.
            roles: What some fields are, such as `{"dose": "target"}`. A tuple's items are named by
                their places. The other fields' roles are guessed.

        Returns:
            A batch of the same form.
        """
        return augment_batch(self._recipe, batch, pad, roles)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Augment) and self._recipe == other.recipe

    def __hash__(self) -> int:
        return hash(self._recipe)

    def __getstate__(self) -> dict[str, Any]:
        return self._recipe.keywords()

    def __setstate__(self, keywords: dict[str, Any]) -> None:
        with warnings.catch_warnings():  # They were given when it was first made.
            warnings.simplefilter("ignore")
            Augment.__init__(self, **keywords)

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self._recipe.keywords().items())
        return f"Augment({', '.join(keywords)})"


_NNUNET_CHANCES = {
    "p": {
        "rotate": 0.2,
        "scale": 0.2,
        "noise": 0.1,
        "blur": 0.2,
        "brightness": 0.15,
        "contrast": 0.15,
        "low_resolution": 0.25,
        "inverted_gamma": 0.1,
        "gamma": 0.3,
    },
    "p_channel": {"blur": 0.5, "low_resolution": 0.5},
}
