"""Preprocess one sample in memory, as a conversion does."""

import numpy as np

from shardloader.conversion.preprocess.judge import Judge
from shardloader.conversion.preprocess.side_effects import Notes
from shardloader.roles.guess import Hints


def fields_of(sample, kind):
    return Judge(Hints()).conformed(sample, kind)[1]


def applied(steps, sample, kind):
    return steps.apply(sample, fields_of(sample, kind), kind, Notes([], []))


def predicted(steps, sample, kind):
    """The shape and type of each array, from no more than a header tells."""
    arrays = {name: (a.shape, a.dtype) for name, a in sample.items() if isinstance(a, np.ndarray)}
    return arrays | steps.predict(fields_of(sample, kind), sample.get("affine"), kind)
