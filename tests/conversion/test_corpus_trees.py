"""Real datasets, converted with no option. tests/sources checks each file's reader in detail."""

import json
import re

import numpy as np
import pytest

from shardloader import SourceError, convert
from tests.conversion.trees import (
    REPOSITORY,
    by_key,
    class_names,
    without_spawning,  # noqa: F401
)

CORPUS = REPOSITORY.parent / "shared" / "corpus"
if not CORPUS.is_dir():
    pytest.skip("the corpus of real files is absent", allow_module_level=True)
EXTRAS = {"nrrd": "nrrd", "dicom": "pydicom", "dicomdir": "pydicom"}
CASES = json.loads((CORPUS / "expected.json").read_text())["cases"]


@pytest.mark.parametrize("name", CASES)
def test_each_case_converts_or_is_refused_by_name_as_expected(name, tmp_path, caplog):
    if extra := EXTRAS.get(name.partition("_")[0]):
        pytest.importorskip(extra)
    case, root = CASES[name], CORPUS / name
    doubtful = [v["path"] for v in case["volumes"] if not v["outcome"].startswith("convert")]
    if bad := doubtful + [file["path"] for file in case["bad_files"]]:
        with pytest.raises(SourceError) as error:
            convert(root, tmp_path / "out")
        mixed = {v["path"] for v in case["volumes"] if v["outcome"] == "split_or_refuse"}
        left_out = {path for path in mixed if f"{root / path}: left out" in caplog.text}
        assert all(str(root / path) in str(error.value) for path in set(bad) - left_out)
    wanted = [volume for volume in case["volumes"] if volume["outcome"] == "convert"]
    if bad and not wanted:
        return
    summary = convert(root, tmp_path / "out", on_error="skip" if bad else "fail")
    samples = by_key(summary).values()
    fields = [sample[f] for sample in samples for f in ("image", "mask", "raw") if f in sample]
    fields += [sample["label"] for sample in samples if np.ndim(sample.get("label"))]
    assert len(wanted) <= len(fields) <= len(case["volumes"])
    assert sum("mask" in sample for sample in samples) == len(case.get("pairs", []))
    sums = [(array.size, array[np.isfinite(array)].sum(dtype=np.float64)) for array in fields]
    for volume in wanted:
        stats = volume.get("rgb_stats", volume["stats"])
        tolerance = 0.01 if volume["path"].endswith(".jpg") else 1e-5
        assert (stats["count"], pytest.approx(stats["sum"], rel=tolerance)) in sums, volume["path"]
    labels = {re.sub(r"\..*", "", v["path"]): v["label"] for v in wanted if "label" in v}
    assert not labels or class_names(summary) == labels
