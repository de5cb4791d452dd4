"""Images that are not read must not go missing in silence."""

import pytest

from shardloader import convert
from tests.conversion.trees import tree


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("b.PAR b.REC", "PAR/REC is not read: {root}/b.PAR, {root}/b.REC."),
        ("b+orig.HEAD b+orig.BRIK.gz", "AFNI is not read"),
        ("b.mrc", "MRC is not read"),
        ("b.v", "ECAT is not read"),
        ("b.mnc", "MINC is not read"),
        ("b.zarr/.zgroup b.zarr/0/.zarray b.zarr/0/0.0", "Zarr is not read: {root}/b.zarr."),
        ("b/zarr.json b/c/0", "Zarr is not read: {root}/b."),
        ("dataset_fingerprint.json gt_segmentations/notes", "use `shardloader nnunet`"),
        ("notes.txt ._b.mrc dataset_fingerprint.json", None),
    ],
)
def test_a_known_format_that_is_not_read_is_named_once(tmp_path, caplog, files, words):
    root = tree(tmp_path / "in", "a")
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("{}")
    assert convert(root, tmp_path / "out", jobs=1).samples == 1
    found = [
        words.format(root=root.as_posix()) in text.replace("\\", "/") for text in caplog.messages
    ]
    assert found == ([True] if words else [])
