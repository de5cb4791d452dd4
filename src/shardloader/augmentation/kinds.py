"""How a field's voxels are sampled, by `Augment` and by `spacing=` alike."""

from typing import Literal, TypeAlias

from shardloader.schema import Field

# A picture is 2D and uint8.
Kind: TypeAlias = Literal["image", "picture", "complex", "mask"]
# What the kinds come as that do not keep their own type.
WIDENED_TYPES: dict[Kind, str] = {"image": "float32", "complex": "complex64"}


def kind_of(field: Field, rank: int) -> Kind:
    """`rank` is the number of its axes that move."""
    if field.role == "mask" or field.dtype == "bool":
        return "mask"
    if field.dtype.startswith("complex"):
        return "complex"
    return "picture" if field.dtype == "uint8" and rank == 2 else "image"
