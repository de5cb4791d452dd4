"""Bytes as text, in the encodings that spreadsheets and editors save."""

from __future__ import annotations

NOT_UTF_8 = "is not UTF-8, so it is read as Windows-1252."

# Among all that chardet knows, a few accents in a short text fit many others just as well.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_PADDING = "\0\x1a"  # Old programs end a file with these.


def decode(data: bytes, errors: str = "strict") -> tuple[str, bool]:
    """The text, and whether it deserves the warning NOT_UTF_8. Raises UnicodeError if strict."""
    import chardet  # It takes a tenth of a second, which most conversions can save.

    unpadded = data.rstrip(_PADDING.encode())
    # An accent in the last byte would pass for UTF-8 cut short. In UTF-16, NULs are no padding.
    examined = data if b"\0" in unpadded else unpadded + b"\n"
    found = chardet.detect(
        examined, max_bytes=len(unpadded) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "cp1252"  # A few control characters make it seem binary.
    text = data.decode(encoding, errors).rstrip(_PADDING).lstrip("\ufeff")
    if "\0" in text and errors == "strict":
        raise UnicodeError("it holds NUL characters")
    return text, encoding == "cp1252" and not text.isascii()
