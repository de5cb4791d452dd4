"""Byte counts as people write them."""

import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Bytes in `size`: an integer, or text such as "2GB" (decimal) or "512MiB" (binary)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        if nbytes := int(float(number) * (1024 if binary else 1000) ** _POWERS[prefix or ""]):
            return nbytes
    raise ValueError(
        f"{size!r} is not a positive size. Give bytes, or text like '2GB' or '512MiB'."
    )


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
