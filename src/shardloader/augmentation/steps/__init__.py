"""Every step. To add one, write its file, list it here, and give Augment its keyword."""

from shardloader.augmentation.step import Step
from shardloader.augmentation.steps.bias_field import BiasField
from shardloader.augmentation.steps.blur import Blur
from shardloader.augmentation.steps.brightness import Brightness
from shardloader.augmentation.steps.center_crop import CenterCrop
from shardloader.augmentation.steps.contrast import Contrast
from shardloader.augmentation.steps.elastic import Elastic
from shardloader.augmentation.steps.flip import Flip
from shardloader.augmentation.steps.gamma import Gamma, InvertedGamma
from shardloader.augmentation.steps.hue import Hue
from shardloader.augmentation.steps.low_resolution import LowResolution
from shardloader.augmentation.steps.noise import Noise
from shardloader.augmentation.steps.normalize import Normalize
from shardloader.augmentation.steps.resize import Resize
from shardloader.augmentation.steps.resized_crop import ResizedCrop
from shardloader.augmentation.steps.rotate import Rotate
from shardloader.augmentation.steps.saturation import Saturation
from shardloader.augmentation.steps.scale import Scale

# In the order in which they run.
STEPS: tuple[type[Step], ...] = (
    Rotate,
    Scale,
    Elastic,
    ResizedCrop,
    Resize,
    CenterCrop,
    Flip,
    BiasField,
    Noise,
    Blur,
    Brightness,
    Contrast,
    Saturation,
    Hue,
    LowResolution,
    InvertedGamma,
    Gamma,
    Normalize,
)
