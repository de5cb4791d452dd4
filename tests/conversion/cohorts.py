"""A small study with a spreadsheet, which tests change as a researcher would."""

import multiprocessing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from shardloader import convert
from shardloader.shards.audit import shard_faults, verify_folder
from shardloader.shards.folder import ShardFolder
from tests.conversion.trees import save, stored, voxels


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    """These tests convert so often that forking would take most of their time.

    A daemonic process may have no children, so `convert` does all the work there itself.
    """
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)


@dataclass
class Study:
    home: Path
    options: dict = field(default_factory=dict)
    rows: dict = field(default_factory=dict)

    @property
    def root(self):
        return self.home / "study"

    @property
    def out(self):
        return self.home / "study.shards"

    def path(self, key):
        return self.root / f"{key}.npy"

    def add(self, numbers, visit=1):
        for number in numbers:
            subject = f"sub-{number:03}"
            save(self.path(f"{subject}_v{visit}"), voxels(f"{subject}_v{visit}"))
            cells = {"dx": ("CN", "MCI")[number % 2], "site": "abc"[number % 3], "age": 50 + number}
            self.rows.setdefault(subject, cells)
        return self

    def convert(self, **options):
        columns = list(next(iter(self.rows.values())))
        lines = [["id", *columns], *([name, *row.values()] for name, row in self.rows.items())]
        table = self.home / "visits.csv"
        table.write_text("\n".join(",".join(map(str, line)) for line in lines))
        options = {"labels": table, "label_column": "dx", "jobs": 1, **self.options, **options}
        return convert(self.root, options.pop("output", self.out), **options)


def state(folder):
    """All that a reader can learn from a folder, which must pass `verify`."""
    opened = ShardFolder(Path(folder))
    assert not list(shard_faults(opened, lambda done: None))
    verify_folder(opened)
    samples = [
        {n: (v.dtype.name, v.tolist()) if isinstance(v, np.ndarray) else v for n, v in one.items()}
        for one in stored(folder)
    ]
    return repr((opened.reader().table().to_pylist(), samples, opened.manifest.classes))
