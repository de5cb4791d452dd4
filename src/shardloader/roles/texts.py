"""Which of the --field patterns name text files, such as captions, and which name arrays."""

from collections.abc import Mapping, Sequence

from shardloader.roles.names import IMAGE, MASK

TEXT_ENDINGS = (".txt", ".text", ".caption")


def without_texts(fields: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """The patterns alone decide, since an update may find no file left to look at."""
    return {
        name: own
        for name, own in fields.items()
        if name in (IMAGE, MASK) or len(own) != 1 or not own[0].lower().endswith(TEXT_ENDINGS)
    }
