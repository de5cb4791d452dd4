"""A small made-up cohort, the faults to plant in it, and the way to its report."""

import csv

import numpy as np
from click.testing import CliRunner

from shardloader.cli.main import main


def sound_case(number):
    """A noisy scan of a bright ball, off centre, and the ball's mask."""
    rng = np.random.default_rng(number)
    centre = np.array([7, 9, 8]) + rng.integers(-1, 2, 3)
    offsets = np.moveaxis(np.indices((22, 20, 18)), 0, -1) - centre
    mask = (np.linalg.norm(offsets, axis=-1) < 5).astype(np.uint8)[np.newaxis]
    image = (rng.normal(100, 10, mask.shape) + 80 * mask) * rng.uniform(0.8, 1.25)
    affine = np.diag([*rng.uniform(0.95, 1.05, 3), 1])
    return {"key": f"case{number}", "image": image.astype("f4"), "affine": affine, "mask": mask}


def with_value(array, value):
    array[0, 1, 1, 1] = value
    return array


# For each finding, what to change in a case, given the case and one from another split.
FAULTS = {
    "constant image": lambda case, other: {"image": np.full_like(case["image"], 5)},
    "NaN or infinity": lambda case, other: {"image": with_value(case["image"], np.nan)},
    "empty mask": lambda case, other: {"mask": np.zeros_like(case["mask"])},
    "stray mask values": lambda case, other: {"mask": with_value(case["mask"], 7)},
    "spacing outlier": lambda case, other: {"affine": np.diag([1, 1, 3.0, 1])},
    "intensity outlier": lambda case, other: {"image": case["image"] * 50},
    "displaced mask": lambda case, other: {"mask": np.roll(case["mask"], 6, axis=1)},
    "duplicate across splits": lambda case, other: {"image": other["image"], "mask": other["mask"]},
}


def planted(train, test):
    """Puts one fault into each of the first cases. Returns the kinds to be found, by key."""
    for case, fault in zip(train, FAULTS.values(), strict=False):
        case.update(fault(case, test[0]))
    expected = {case["key"]: [kind] for case, kind in zip(train, FAULTS, strict=False)}
    return expected | {test[0]["key"]: ["duplicate across splits"]}


def report(folder):
    """The rows of the CSV. The page is `report.html` beside the folder."""
    page = folder.parent / "report.html"
    arguments = ["report", str(folder), "-o", str(page)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    with page.with_suffix(".csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def kinds_by_key(rows):
    return {
        row["key"]: [problem.partition(":")[0] for problem in row["problems"].split("; ")]
        for row in rows
        if row["problems"]
    }
