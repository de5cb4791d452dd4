"""What the steps share that mix red, green and blue."""

from shardloader.augmentation.geometry import Space
from shardloader.augmentation.step import IntensityStep
from shardloader.schema import Field


class ColourStep(IntensityStep):
    """Its volumes are whole pictures, (M, 3, H, W). It passes over grey ones."""

    def check(self, space: Space) -> None:
        if space.is_waveform:
            raise ValueError(f"{space.subject} looks like a waveform. Leave {self.name} out.")

    def check_image(self, name: str, field: Field, rank: int) -> None:
        if rank != 2 or field.shape[:-2] not in ((), (1,), (3,)):
            raise ValueError(
                f"{self.name} needs the channels red, green and blue, as in (3, H, W), but "
                f"{name!r} is {field}. Leave {self.name} out, or spare that field with "
                f'roles={{"{name}": "target"}}.'
            )
