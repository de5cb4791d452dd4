"""What the tests of layouts ask of a converted tree."""

import re
import shlex

import numpy as np
from numpy.testing import assert_array_equal

from tests.conversion.trees import voxels


def assert_made_of(sample, *images, mask=None):
    """None stands for a channel of zeros."""
    channels = [voxels(name) if name else 0 * voxels("") for name in images]
    assert_array_equal(sample["image"], np.stack(channels))
    if mask:
        assert_array_equal(sample["mask"], voxels(mask)[None])
    else:
        assert "mask" not in sample


def suggested_fields(message):
    """The last --field flags in a message, read as a shell would."""
    flags = re.findall(r"(?:--field \w+='[^']+' ?)+", str(message))[-1]
    return dict(word.split("=", 1) for word in shlex.split(flags)[1::2])
