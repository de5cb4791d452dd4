"""What only HDF5 files can get wrong."""

import h5py
import numpy as np
import pytest

from shardloader import convert
from shardloader.shards.hdf5 import read_layout
from shardloader.shards.manifest import Manifest


@pytest.mark.parametrize("layout", ["compact", "chunked"])
def test_a_dataset_that_cannot_be_read_by_offset_fails_the_check(tmp_path, layout):
    convert([{"image": np.ones((1, 4, 4), "f4")}], tmp_path / "out", to="hdf5")
    manifest = Manifest.load(tmp_path / "out")
    path = tmp_path / "out" / manifest.shards[0].file
    read_layout(path, manifest.fields, validate=True)
    with h5py.File(path, "r+") as file:
        values = file.pop("image")[()]
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if layout == "compact":
            properties.set_layout(h5py.h5d.COMPACT)
        else:
            properties.set_chunk(values.shape)
        file.create_dataset("image", data=values, dcpl=properties)
    with pytest.raises(ValueError, match="/image is not contiguous"):
        read_layout(path, manifest.fields, validate=True)
