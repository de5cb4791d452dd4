"""Which fields are images and masks. Conversion records it, so that loading need not guess."""

from __future__ import annotations

import math
from collections.abc import Mapping

from shardloader.mask_names import is_mask
from shardloader.schema import Role, is_internal


def roles_of(shapes: Mapping[str, tuple[int, ...]], *, has_channels: bool) -> dict[str, Role]:
    """Arrays on the grid of the main image are images or masks, and move with it in patches."""
    roles: dict[str, Role] = dict.fromkeys(shapes, "other")
    arrays = {n: shape for n, shape in shapes.items() if n != "affine" and not is_internal(n)}
    main = arrays.get("image") or max(arrays.values(), key=math.prod, default=())
    rank = len(main) - 1 if has_channels and len(main) >= 3 else min(len(main), 3)
    for name, shape in arrays.items():
        if rank >= 2 and shape[-rank:] == main[-rank:]:
            roles[name] = "mask" if is_mask(name) else "image"
    return roles
