import numpy as np
import pytest

from shardloader import SourceError
from tests.conversion.trees import by_key, save, voxels, without_spawning  # noqa: F401
from tests.sources.layout_checks import assert_made_of


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("b{0}/b{0}_t1", "b{0}/b{0}_t2", {}),
        ("b{0}_t1.npy", "b{0}_t2.npy", {}),
        ("imagesTr/b{0}_0000", "imagesTr/b{0}_0001", {}),
        ("sub-{0}/anat/sub-{0}_T1w", "sub-{0}/anat/sub-{0}_T2w", {}),
        ("b{0}/x", "b{0}/y", {"fields": {"image": ["{id}/x", "{id}/y"]}}),
    ],
)
def test_a_missing_modality_is_zeros_in_its_own_channel(run, first, second, options):
    names = [first.format(1), second.format(1), second.format(2), first.format(3)]
    samples = list(by_key(run(names, missing_modality="zeros", **options)).values())
    assert [s["modality_present"].tolist() for s in samples] == [[1, 1], [0, 1], [1, 0]]
    assert_made_of(samples[0], *names[:2])
    assert_made_of(samples[1], None, names[2])
    assert_made_of(samples[2], names[3], None)


def test_the_refusal_names_the_flag_and_whole_datasets_gain_no_field(run):
    assert "modality_present" not in run("b1/t1 b1/t2 b1/seg").fields
    with pytest.raises(SourceError, match="--missing-modality zeros"):
        run("b2/t1 b2/seg")


def test_a_rare_modality_is_kept_and_its_gaps_stay_zeros_when_normalised(run):
    names = "b1/t1 b1/flair b1/seg b2/t1 b2/seg b3/t1 b3/seg"
    summary = run(names, missing_modality="zeros", normalize="window:-200,200")
    assert summary.source["channels"] == ["flair", "t1"]
    flair, t1 = by_key(summary)["b2"]["image"]
    assert not flair.any()
    np.testing.assert_allclose(t1, (voxels("b2/t1") + 200) / 400, rtol=1e-6)


def test_a_missing_colour_picture_takes_three_channels(run, root):
    save(root / "a/x.png", voxels("x", (4, 5, 3)))
    fields = {"image": ["{id}/x.png", "{id}/y.png"]}
    sample = by_key(run("a/y.png b/y.png", fields=fields, missing_modality="zeros"))["b"]
    assert sample["modality_present"].tolist() == [False, False, False, True]
    np.testing.assert_array_equal(sample["image"][3], voxels("b/y.png", (4, 5)))
