import errno
from pathlib import Path

import pytest

from shardloader import SourceError
from tests.conversion.trees import by_key, class_names, tree, without_spawning  # noqa: F401
from tests.sources.layout_checks import assert_made_of, suggested_fields

ANAT = "sub-1/anat/sub-1_"
BOLD = "sub-1/func/sub-1_task-{}_bold"
BOLD_MASK = "derivatives/prep/sub-1/func/sub-1_task-{}_desc-brain_mask"


def test_anatomy_is_stacked_and_labelled_but_derivatives_are_not_read(run, root):
    tree(root, [f"sub-0{i}/anat/sub-0{i}_{kind}" for i in (1, 2) for kind in ("T2w", "T1w")])
    (root / "participants.tsv").write_text("participant_id\tgroup\nsub-02\tAD\nsub-01\tCN\n")
    (root / "sourcedata").mkdir()
    (root / "sourcedata/broken.nii").touch()
    summary = run("derivatives/prep/sub-01/anat/sub-01_desc-preproc_T1w")
    assert class_names(summary) == {"sub-01": "CN", "sub-02": "AD"}
    assert_made_of(by_key(summary)["sub-01"], "sub-01/anat/sub-01_T1w", "sub-01/anat/sub-01_T2w")


@pytest.mark.parametrize(
    "kinds",
    [
        "part-mag_T1w part-phase_T1w",
        "echo-2_MEGRE echo-10_MEGRE",
        "FLAIR T1w ce-gad_T1w",
        "inv-1_part-mag_MP2RAGE inv-2_part-mag_MP2RAGE inv-2_part-phase_MP2RAGE",
        "flip-1_mt-off_MTS flip-1_mt-on_MTS flip-2_mt-off_MTS",
    ],
)
def test_variants_of_a_scan_are_channels(run, kinds):
    names = [ANAT + kind for kind in kinds.split()]
    summary = run(names)
    assert summary.source["channels"] == kinds.split()
    assert_made_of(by_key(summary)["sub-1"], *names)


def test_runs_are_samples_and_an_entity_that_all_share_stays_in_the_key(run):
    summary = run([f"{ANAT}ce-gad_run-{n}_{kind}" for n in (1, 2) for kind in ("T1w", "T2w")])
    assert list(by_key(summary)) == ["sub-1_ce-gad_run-1", "sub-1_ce-gad_run-2"]


@pytest.mark.parametrize(
    ("commonest", "odd"),
    [
        ("sub-{0}/anat/sub-{0}_T1w", BOLD.format("a")),
        ("sub-{0}/anat/sub-{0}_T1w", ANAT + "ce-gad_T1w"),
        ("sub-{0}/ses-a/anat/sub-{0}_ses-a_T1w", "sub-1/ses-a/anat/sub-1_ses-a_part-phase_T1w"),
        ("sub-{0}/anat/sub-{0}_ce-gad_run-1_T1w", ANAT + "run-1_T1w"),
        ("raw/sub-{0}/micr/sub-{0}_sample-a_SEM.png", "raw/sub-1/micr/sub-1_sample-a_TEM.png"),
    ],
)
def test_a_mixture_warns_with_a_pattern_that_keeps_one_kind(run, root, commonest, odd, caplog):
    assert run([commonest.format(1), commonest.format(2), odd]).samples == 3
    fields = suggested_fields(caplog.text)
    summary = run(fields=fields)
    assert summary.samples == 2
    assert [path for path, _ in summary.ignored] == list(root.glob(f"{odd}*"))


@pytest.mark.parametrize(
    "other",
    [
        ANAT + "defacemask",
        ANAT + "mod-T1w_defacemask",
        ANAT + "label-GM_probseg",
        "sub-1/fmap/sub-1_phasediff",
        "sub-1/meg/sub-1_acq-NAS_photo.png",
        "sub-1/perf/sub-1_labeling_asl.png",
        "sub-1/perf/sub-1_asllabeling.png",
        "sub-1/nirs/sub-1_task-a_nirs.npy",
    ],
)
def test_what_is_no_scan_is_left_out(run, other, caplog):
    (sample,) = by_key(run([ANAT + "T1w", other])).values()
    assert_made_of(sample, ANAT + "T1w")
    assert other.rpartition("/")[2] in caplog.text


def test_a_tree_of_field_maps_alone_says_how_to_read_them(run):
    with pytest.raises(SourceError, match=r"a field map.*--field"):
        run("sub-1/fmap/sub-1_phasediff")


def test_bidsignore_leaves_out_scans_but_not_masks(run, root):
    tree(root, [ANAT + "T1w", ANAT + "acq-bad_T1w", ANAT + "roi"])
    (root / ".bidsignore").write_text("# Not valid BIDS\n*_acq-bad_*\n**/*_roi.nii.gz\n")
    (sample,) = by_key(run()).values()
    assert_made_of(sample, ANAT + "T1w", mask=ANAT + "roi")


def test_a_bidsignore_that_may_not_be_read_is_named(run, root, monkeypatch):
    def read_text(path, *args, real=Path.read_text, **kwargs):  # No file mode stops root.
        if path.name == ".bidsignore":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **kwargs)

    (tree(root, [ANAT + "T1w"]) / ".bidsignore").touch()
    monkeypatch.setattr(Path, "read_text", read_text)
    with pytest.raises(SourceError, match=r"\.bidsignore cannot be opened"):
        run()


def test_a_derivative_is_known_by_its_description(run, root, caplog):
    processed, mask = f"prep/{ANAT}desc-preproc_T1w", f"prep/{ANAT}desc-brain_mask"
    tree(root, [processed, mask])
    (root / "prep/dataset_description.json").write_text('{"DatasetType": "derivative"}')
    assert_made_of(by_key(run())[processed], processed, mask=mask)
    assert "is a BIDS derivative" in caplog.text
    (sample,) = by_key(run(f"raw/{ANAT}T1w")).values()
    assert_made_of(sample, f"raw/{ANAT}T1w", mask=mask)


def test_masks_pair_on_session_and_space(run, caplog):
    scan = "sub-1/ses-{0}/anat/sub-1_ses-{0}_T1w"
    mask = "derivatives/manual/sub-1/ses-{0}/anat/sub-1_ses-{0}_{1}_mask"
    kinds = ("space-orig_label-L", "space-MNI_label-L")
    summary = run([*(mask.format(s, k) for s in "ab" for k in kinds), *map(scan.format, "ab")])
    sample = by_key(summary)[scan.format("b")]
    assert_made_of(sample, scan.format("b"), mask=mask.format("b", kinds[0]))
    assert "mask" not in run([mask.format(s, "desc-brain") for s in "ab"]).fields
    sample = by_key(run(fields=suggested_fields(caplog.text)))["sub-1_ses-b"]
    assert_made_of(sample, scan.format("b"), mask=mask.format("b", "desc-brain"))


def test_a_mask_belongs_to_its_own_task_only(run, caplog):
    assert "mask" not in run([*map(BOLD.format, "ab"), BOLD_MASK.format("a")]).fields
    assert "No masks were attached" in caplog.text
    samples = by_key(run([BOLD_MASK.format("b")]))
    for task in "ab":
        assert_made_of(samples[BOLD.format(task)], BOLD.format(task), mask=BOLD_MASK.format(task))


def test_a_mask_may_name_its_scans_suffix(run):
    scans = [ANAT + "T1w", "sub-2/anat/sub-2_T2w"]
    masks = [f"derivatives/labels/{name}_seg" for name in (*scans, ANAT + "T2w")]
    assert_made_of(by_key(run([*scans, *masks]))[scans[0]], scans[0], mask=masks[0])
