"""Image and array files: find them, describe them from their headers, decode them.

Each format has a module with `read_header(item)` and `read(item, colours)`, imported on first use.
One that holds named structures has `read_structures`.
"""

from shardloader.sources.formats.discovery import find_items
from shardloader.sources.formats.item import STRUCTURE_SETS, ArrayInfo, Found, Header, Item, Piece
from shardloader.sources.formats.reading import read, read_header, read_structures, read_tags

__all__ = [
    "STRUCTURE_SETS",
    "ArrayInfo",
    "Found",
    "Header",
    "Item",
    "Piece",
    "find_items",
    "read",
    "read_header",
    "read_structures",
    "read_tags",
]
