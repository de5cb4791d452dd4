"""Read test files the way conversion does, checking each header against its data."""

import pytest

from shardloader import SourceError, convert
from shardloader.sources.formats import find_items, read, read_header

LIMIT = 2**30


def found_in(folder, root=None):
    return find_items(root or folder, sorted(path for path in folder.iterdir() if path.is_file()))


def only_item(folder):
    found = found_in(folder)
    assert not found.problems
    (item,) = found.items
    return item


def load_all(folder):
    item = only_item(folder)
    header, arrays = read_header(item, LIMIT), read(item)
    assert {name: (array.shape, array.dtype) for name, array in arrays.items()} == {
        name: (info.shape, info.dtype) for name, info in header.arrays.items()
    }
    assert all(array.dtype.isnative and array.flags.writeable for array in arrays.values())
    return arrays, header


def load(folder):
    arrays, header = load_all(folder)
    assert list(arrays) == ["image"]
    return arrays["image"], header


def refusal(folder):
    """The message with which the folder's one item is turned down, at whichever stage."""
    found = found_in(folder)
    if found.problems:
        return " ".join(f"{path} {reason}" for path, reason in found.problems)
    with pytest.raises(SourceError) as caught:
        load_all(folder)
    return str(caught.value)


def header_refusal(folder, limit=LIMIT):
    with pytest.raises(SourceError) as caught:
        read_header(only_item(folder), limit)
    return str(caught.value)


def dry_run(folder):
    return convert(folder, folder / "out", jobs=1, dry_run=True)


def dry_run_refusal(folder):
    ((_, reason),) = dry_run(folder).skipped
    return reason
