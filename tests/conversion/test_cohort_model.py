"""Whatever is done to a source and its shards, they hold what a simple model says.

And a cohort that arrives in pieces ends as one that arrived at once.
"""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shardloader import convert, remove
from shardloader.shards.folder import ShardFolder
from tests.conversion.cohorts import in_one_process  # noqa: F401
from tests.conversion.trees import SHAPE, column, contents, save, stored, voxels
from tests.sources.formats.scanner import write_slice

# The files of one scan. One called .dcm is a folder with a series.
LAYOUTS = {
    "decathlon": ["imagesTr/{id}_0000.nii", "imagesTr/{id}_0001.nii", "labelsTr/{id}.nii"],
    "bids": [
        "sub-{person}/ses-{visit}/anat/sub-{person}_ses-{visit}_T1w.nii",
        "sub-{person}/ses-{visit}/anat/sub-{person}_ses-{visit}_T2w.nii",
    ],
    "subjects": ["{id}/{id}_t1.nii", "{id}/{id}_t2.nii", "{id}/{id}_seg.nii"],
    "pairs": ["{id}_image.nii.gz", "{id}_label.nii.gz"],
    "picture pairs": ["images/{id}.png", "masks/{id}.png"],
    "classes": ["{dx}/{id}.nii"],
    "picture classes": ["{dx}/{id}.png"],
    "subject folders": ["patient{person}/scan{visit}.nii"],
    "dicom": ["{dx}/case{person}{visit}.dcm"],
    "table": ["{id}.npy"],
}
PEOPLE = range(1, 7)
SCANS = [(person, visit) for person in PEOPLE for visit in (1, 2)]
some_scans = st.sets(st.sampled_from(SCANS), min_size=1, max_size=4)


def diagnosis(person):
    return ("control", "tumour", "stroke")[person % 3]


@dataclass(frozen=True)
class Scan:
    person: int
    visit: int
    edits: int = 0
    moves: int = 0

    def paths(self, root, layout):
        words = {"person": f"{self.person:02}", "visit": self.visit + 2 * self.moves}
        words |= {"id": "sub-{person}_v{visit}".format(**words), "dx": diagnosis(self.person)}
        return [root / pattern.format(**words) for pattern in LAYOUTS[layout]]

    def voxels(self, place, path):
        shape = SHAPE[1:] if path.suffix == ".png" else SHAPE
        if any(word in f"{path.parent.name}/{path.name}" for word in ("label", "seg", "mask")):
            mask = np.zeros(shape, np.int16)
            mask[1 : 3 + self.person % 2, 1:4] = 1
            return mask
        return voxels(f"{self.person} {self.visit} {self.edits} {place}", shape)

    def write(self, root, layout):
        for place, path in enumerate(self.paths(root, layout)):
            files = [path]
            if path.suffix == ".dcm":
                path.mkdir(parents=True, exist_ok=True)
                files = [path / f"{z}.dcm" for z in range(SHAPE[0])]
                series = f"1.2.{self.person}.{self.visit}"
                tags = {"PatientID": f"P{self.person}", "SeriesInstanceUID": series}
                for z, plane in enumerate(self.voxels(place, path)):
                    write_slice(files[z], plane, z, SOPInstanceUID=f"{series}.{z}", **tags)
            else:
                save(path, self.voxels(place, path))
            for file in files:  # Edits come faster here than the file system's clock ticks.
                os.utime(file, (1e9 + self.edits,) * 2)

    def mark(self, layout):
        return mark_of(self.voxels(0, self.paths(Path(), layout)[0]))


def mark_of(values):
    return np.sort(values, axis=None).astype(np.int16).tobytes()


def samples_in(folder):
    """By the voxels of their first channel. A label is its class's name."""
    classes, subjects = ShardFolder(folder).manifest.classes, column(folder, "subject")
    samples = {}
    for sample in stored(folder):
        image = sample["image"]
        sample = {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in sample.items()}
        if "label" in sample:
            sample["label"] = classes[sample["label"]]
        mark = mark_of(image if image.shape == SHAPE else image[0])
        assert mark not in samples, f"{sample['key']} is stored twice"
        samples[mark] = sample | {"subject": subjects[sample["key"]]}
    return samples


class Cohort(RuleBasedStateMachine):
    """`on_disk` and `in_shards` hold the scans by person and visit."""

    def __init__(self, layout, home):
        super().__init__()
        self.layout, self.home = layout, Path(tempfile.mkdtemp(dir=home))
        self.root, self.out = self.home / "source", self.home / "shards"
        self.on_disk, self.in_shards, self.withdrawn, self.splits = {}, {}, set(), {}
        self.options = {"split": "train=0.5,test=0.5"}
        if layout == "table":
            rows = [f"sub-{person:02},{diagnosis(person)}" for person in PEOPLE]
            (self.home / "labels.csv").write_text("\n".join(["id,dx", *rows]))
            self.options["labels"] = self.home / "labels.csv"

    @initialize(scans=some_scans)
    def convert_the_first_piece(self, scans):
        # A layout cannot be told from a single case.
        self.write(scans | {(1, 1), (2, 1)})
        convert(self.root, self.out, **self.options)
        self.expect(self.on_disk)

    @rule(scans=some_scans, deletes_originals=st.booleans())
    def add(self, scans, deletes_originals):
        if deletes_originals:
            self.update()
            self.delete(set(self.on_disk))
        self.write(scans)
        self.update()

    @rule(scans=some_scans)
    def edit(self, scans):
        for name in scans & self.on_disk.keys():
            old = self.on_disk[name]
            self.on_disk[name] = Scan(*name, old.edits + 1, old.moves)
            self.on_disk[name].write(self.root, self.layout)
        self.update()

    @rule(scans=some_scans)
    def move(self, scans):
        for name in scans & self.on_disk.keys():
            old = self.on_disk[name]
            new = self.on_disk[name] = Scan(*name, old.edits, old.moves + 1)
            for paths in zip(
                *(one.paths(self.root, self.layout) for one in (old, new)), strict=True
            ):
                paths[1].parent.mkdir(parents=True, exist_ok=True)
                os.rename(*paths)
        self.update()

    @rule(scans=some_scans)
    def delete(self, scans):
        for name in scans & self.on_disk.keys():
            for path in self.on_disk.pop(name).paths(self.root, self.layout):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    @rule(person=st.sampled_from(PEOPLE))
    def withdraw(self, person):
        theirs = [scan for scan in self.in_shards.values() if scan.person == person]
        if theirs and len({name[0] for name in self.in_shards}) > 2:
            subject = samples_in(self.out)[theirs[0].mark(self.layout)]["subject"]
            remove(self.out, subjects=f"P{person}" if self.layout == "dicom" else subject)
            self.withdrawn.add(person)
            self.expect(self.in_shards)

    @precondition(lambda self: len({name[0] for name in self.on_disk} - self.withdrawn) > 1)
    @rule(mode=st.sampled_from(["prune", "overwrite"]))
    def start_from_the_files(self, mode):
        options = self.options if mode == "overwrite" else {"update": True}
        convert(self.root, self.out, **options, **{mode: True})
        self.expect(self.on_disk)

    def write(self, scans):
        for name in scans - self.on_disk.keys():
            self.on_disk[name] = self.in_shards.get(name, Scan(*name))
            self.on_disk[name].write(self.root, self.layout)

    def update(self):
        convert(self.root, self.out, update=True)
        self.expect(self.in_shards | self.on_disk)
        before = contents(self.out)
        assert convert(self.root, self.out, update=True).status == "unchanged"
        assert contents(self.out) == before

    def expect(self, scans):
        self.in_shards = {n: scan for n, scan in scans.items() if scan.person not in self.withdrawn}
        samples, splits = samples_in(self.out), column(self.out, "split")
        people = {scan.mark(self.layout): scan.person for scan in self.in_shards.values()}
        assert sorted(people.get(mark, 0) for mark in samples) == sorted(people.values())
        for mark, sample in samples.items():
            person, split = people[mark], splits[sample["key"]]
            assert self.splits.setdefault(person, split) == split, f"{sample['key']} has moved"
            assert sample.get("label", diagnosis(person)) == diagnosis(person)

    def teardown(self):
        if not self.out.exists():
            return
        self.add(set(SCANS) - self.in_shards.keys() - self.on_disk.keys(), deletes_originals=True)
        for scan in self.in_shards.values():
            scan.write(self.home / "at once", self.layout)
        at_once = convert(self.home / "at once", self.home / "at once.shards", **self.options)
        assert samples_in(self.out) == samples_in(at_once.path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_shards_hold_what_the_model_says(layout, tmp_path):
    run_state_machine_as_test(
        lambda: Cohort(layout, tmp_path),
        settings=settings(max_examples=5, stateful_step_count=8, phases=[Phase.generate]),
    )
