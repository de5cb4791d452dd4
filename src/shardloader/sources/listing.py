"""Lists in messages."""

from collections.abc import Iterable


def some(names: Iterable[object], most: int = 20) -> str:
    """List names in a sentence, without flooding the terminal."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
