"""Whatever a MetaImage header says, it is read as described or refused in our own words.

Set FUZZ_EXAMPLES to a large number for a long random run.
"""

import os
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import SourceError
from shardloader.sources.formats import read, read_header
from shardloader.sources.formats.item import Refusal
from tests.sources.formats.reading import LIMIT, found_in

SOUND = {
    "NDims": "3",
    "DimSize": "2 2 2",
    "ElementType": "MET_UCHAR",
    "ElementSpacing": "1 2 3",
    "Offset": "4 5 6",
    "TransformMatrix": "1 0 0 0 1 0 0 0 1",
    "ElementNumberOfChannels": "1",
    "HeaderSize": "0",
    "BinaryDataByteOrderMSB": "False",
    "CompressedData": "False",
    "CompressedDataSize": "0",
    "ElementDataFile": "LOCAL",
}
VOXELS = bytes(range(8))
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))

WORDS = "0 1 2 3 4 -1 -2 8 40000 1e400 1e200 nan .5 99999999999999999999 x ² True MET_SHORT"
NAMES = (
    "LOCAL LIST 2D a.mha all.raw s0.raw s%d.raw s%%d.raw s%d%d.raw s%s%d %99d . \0 0 1 2 1000000"
)


def phrases(words):
    return st.lists(st.sampled_from(words.split(" ")), max_size=5).map(" ".join)


def write(folder, changes, body=VOXELS):
    fields = {**SOUND, **changes}
    text = "".join(f"{key} = {value}\n" for key, value in fields.items() if value is not None)
    (folder / "a.mha").write_bytes(text.encode() + body)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metaimage")
    for name, data in {"all.raw": VOXELS, "s0.raw": VOXELS[:4], "s1.raw": VOXELS[4:]}.items():
        (folder / name).write_bytes(data)
    return folder


@settings(max_examples=EXAMPLES or 150, derandomize=not EXAMPLES, deadline=None, database=None)
@given(
    changes=st.dictionaries(
        st.sampled_from(list(SOUND)), st.none() | phrases(WORDS) | st.text(max_size=6), max_size=3
    ),
    data_file=st.just("LOCAL") | phrases(NAMES) | phrases(NAMES).map(lambda name: name + " 0 1 1"),
    body=st.sampled_from([VOXELS, zlib.compress(VOXELS), b"s0.raw\ns1.raw", b""]) | st.binary(),
)
def test_any_header_is_read_as_described_or_refused_by_us(folder, changes, data_file, body):
    write(folder, {"ElementDataFile": data_file, **changes}, body)
    (item,) = [item for item in found_in(folder).items if item.path.name == "a.mha"]
    try:
        header, image = read_header(item, LIMIT), read(item)["image"]
    except SourceError as error:
        assert isinstance(error.__cause__, Refusal | zlib.error)
    else:
        info = header.arrays["image"]
        assert (image.shape, image.dtype) == (info.shape, info.dtype)
        assert np.isfinite(header.affine).all()


@pytest.mark.parametrize(
    ("changes", "body", "cause"),
    [
        ({"ElementDataFile": "s%%d.raw 0 1 1"}, b"", "which is missing"),
        ({"ElementDataFile": "x" * 5000}, b"", "which is missing"),
        ({"ElementDataFile": "s%d.raw 0 1 0"}, b"", "list of data files is empty"),
        ({"ElementDataFile": "LIST"}, b" " * 8, "list of data files is empty"),
        ({"ElementDataFile": "LIST"}, b"s0.raw\ns0.raw", "uses 's0.raw' twice"),
        ({"ElementDataFile": "a.mha", "HeaderSize": -1}, b"", "uses 'a.mha' twice"),
        ({"NDims": 30_000, "DimSize": "1 " * 30_000}, b"\0", "should be 1 to 10"),
        ({"ElementNumberOfChannels": -1}, VOXELS, "should be 1 or more"),
        ({"Offset": "4 5"}, VOXELS, "Offset is '4 5', but should be 3 numbers"),
        ({"DimSize": None}, VOXELS, "DimSize is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused_with_its_fault(folder, changes, body, cause):
    write(folder, changes, body)
    with pytest.raises(SourceError, match=cause):
        read_header(*found_in(folder).items, LIMIT)


def test_headers_that_name_each_other_do_not_vanish(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / f"{name}.mhd").write_text(f"NDims = 1\nElementDataFile = {other}.mhd\n")
    assert [item.name for item in found_in(tmp_path).items] == ["a", "b"]
