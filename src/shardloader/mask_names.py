"""Which names mean a mask: the one answer for fields, files and BIDS suffixes."""

import re

# The one mask that conversion checks, narrows and indexes for patch sampling has this name.
MASK = "mask"

# At the start or end of a file's name, these are clear enough to pair it with an image.
MASK_WORDS = (
    r"masks?|labels?|labelmaps?|lbl|segm?|segs|dseg|segmentations?|gt|ground[-_ ]?truth"
    r"|annotations?"
)
_MENTION = re.compile(
    rf"mask(?!ed)|label(?!l?ed)|(?<![a-z])(?:seg|roi\b|(?:{MASK_WORDS}|probseg)(?![a-z]))",
    re.IGNORECASE,
)


def is_mask(name: str) -> bool:
    """Whether an array of this name holds classes, which are never blended or normalised."""
    return bool(_MENTION.search(name))
