"""Image and array files: find them, describe them from their headers, decode them.

Each format has a module with `read_header(item)` and `read(item, colours)`, imported on first use.
"""

from shardloader.sources.formats.discovery import find_items
from shardloader.sources.formats.item import ArrayInfo, Found, Header, Item
from shardloader.sources.formats.reading import read, read_header, read_tags

__all__ = ["ArrayInfo", "Found", "Header", "Item", "find_items", "read", "read_header", "read_tags"]
