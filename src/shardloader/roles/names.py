"""What the name of a field, a file or a class suggests."""

import re
from collections.abc import Mapping, Sequence

# These two names state their own role.
IMAGE, MASK = "image", "mask"

TEXT_ENDINGS = (".txt", ".text", ".caption")

# At the start or end of a file's name, these are clear enough to pair it with an image.
MASK_WORDS = (
    r"masks?|labels?|labelmaps?|lbl|segm?|segs|dseg|segmentations?|gt|ground[-_ ]?truth"
    r"|annotations?"
)
_MASK = re.compile(
    rf"mask(?!ed)|label(?!l?ed)|(?<![a-z])(?:seg|roi\b|(?:{MASK_WORDS}|probseg)(?![a-z]))",
    re.IGNORECASE,
)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{words})s?(?![a-z])", re.IGNORECASE)


# These are too weak to guess by. They only raise a doubt.
TARGET = _any_word(r"target|(?:rt)?dose|distance|sdf|sdm|heat_?map|depth|density|y")
VECTORS = _any_word(r"vector|flow|displacement|deformation|dvf|ddf|warp|velocity|normal")
BOXES = _any_word(r"b?box|b?boxe|rect")
POINTS = _any_word(r"(?:key)?point|landmark|coord|coordinate|joint|cent(?:er|re|roid)|vertice")
SIDE = _any_word(r"left|right")


def is_mask(name: str) -> bool:
    return bool(_MASK.search(name))


def without_texts(fields: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """The --field patterns that name arrays, and not text files such as captions.

    The patterns alone decide, since an update may find no file left to look at.
    """
    return {
        name: own
        for name, own in fields.items()
        if name in (IMAGE, MASK) or len(own) != 1 or not own[0].lower().endswith(TEXT_ENDINGS)
    }
