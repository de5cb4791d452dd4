"""Each benchmark runs at a tiny scale, and prints the page's table. No speed is asserted."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import augmentation, chart, failures, page, patches, scans
from benchmarks.__main__ import BENCHMARKS, USUAL
from benchmarks.harness import Bench, Figure
from benchmarks.loading import check_epoch
from tests.scenarios.running import ROOT, linux_only

pytestmark = [linux_only, pytest.mark.timeout(900)]  # One fixture runs many benchmarks.
PAGE = page.PATH.read_text("utf-8")
QUICK = [name for name in USUAL if name != "failures"]  # It starts a program for each cell.
TINY = ["--scale", "0.001", "--seconds", "0.01", "--repeats", "1", "--device", "cpu"]
ROWS = np.arange(8).reshape(4, 2)


def run_tiny(folder, *arguments):
    arguments = [*arguments, *TINY, "--folder", folder]
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")


def three_classes(extent, seed):
    image, mask = scans.tumour(extent, seed, channels=1)
    return image, mask.clip(max=2)


def assert_is_part_of_the_page(output, name):
    """Columns and rows of peers may be missing."""
    assert f"## {page.question(BENCHMARKS[name])}\n" in output
    shown, printed = page.rows_of(PAGE, name), page.rows_of(output, name)
    titles = list(printed[0])
    assert titles == [title for title in shown[0] if title in titles]
    assert {row[titles[0]] for row in printed} <= {row[titles[0]] for row in shown}
    assert all(any(row[title] for title in titles[1:]) for row in printed)


@pytest.fixture(scope="module")
def first_rows(tmp_path_factory):
    return run_tiny(tmp_path_factory.mktemp("benchmarks"), *QUICK, "--rows", 1, "--no-peers")


@pytest.mark.parametrize("name", QUICK)
def test_a_benchmark_prints_its_first_row(name, first_rows):
    if name == "nnunet":
        pytest.importorskip("nnunetv2")
    assert f"ARGS={name}`" in first_rows.stdout, first_rows.stderr
    assert_is_part_of_the_page(first_rows.stdout, name)


def test_a_provoked_failure_gives_the_cell_of_the_page(monkeypatch):
    monkeypatch.chdir(ROOT)
    row = page.rows_of(PAGE, "failures")[0]
    outcome = failures.provoke(*failures.SCENARIOS[row["scenario"]], "ShardLoader")
    assert outcome == row["ShardLoader"] == "right"


def test_a_caption_names_the_peers_that_were_left_out(first_rows):
    assert "Run without grain, litdata, spdl." in page.find_result(first_rows.stdout, "loading")[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_prints_its_whole_table_with_the_installed_peers(name, tmp_path, request):
    if "slow" not in request.config.getoption("markexpr"):
        pytest.skip("runs only with -m slow")
    scans.write(tmp_path / "task", three_classes, 5, (32, 48, 32))
    done = run_tiny(tmp_path, name, "--hippocampus", tmp_path / "task")
    assert done.returncode == 0, done.stderr
    assert_is_part_of_the_page(done.stdout, name)


def test_the_page_has_one_table_for_each_question_and_no_other():
    assert PAGE.count("\n|---") == len(BENCHMARKS)
    for name, benchmark in BENCHMARKS.items():
        section = PAGE.split(f"## {page.question(benchmark)}\n")[1].split("\n#")[0]
        assert page.rows_of(section, name)


def test_a_new_result_replaces_only_its_own_table():
    result = page.table([{"a": "b"}]) + "\n`make bench ARGS=nnunet` on a toaster.\n"
    changed = page.with_result(PAGE, "nnunet", result)
    assert page.rows_of(changed, "nnunet") == [{"a": "b"}]
    assert page.with_result(changed, "nnunet", page.find_result(PAGE, "nnunet")[0]) == PAGE


def test_the_chart_is_drawn_from_the_page(tmp_path):
    chart.draw(PAGE, tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").size == Image.open(chart.PATH).size


@pytest.mark.parametrize(
    ("repeats", "shown"),
    [
        ([1150, 1240, 1480], "1,200"),
        ([1150, 1240, 1500], "1,200†"),
        ([9.97], "10"),
        ([1.001], "1.0"),
        ([0.0804], "0.080"),
        ([0, 0], "0"),
    ],
)
def test_a_figure_is_a_rounded_median_that_says_when_repeats_disagree(repeats, shown):
    assert page.cell(Figure.of(repeats)) == shown


def test_a_ratio_of_an_unsteady_figure_is_marked_and_the_caption_explains_it(tmp_path):
    rows = [{"gain": Figure.of([10, 10]) / Figure.of([1, 2, 3])}]
    assert page.table(rows) == "| gain |\n|---|\n| 5.0† |\n"
    assert page.caption("cold", Bench(tmp_path, 1, 1), rows).endswith(" †Repeats disagreed.\n")


@pytest.mark.parametrize(
    ("labels", "rows"),
    [([2, 0, 3, 1], [2, 0, 3, 3]), ([2, 0, 3, 3], [2, 0, 3, 3]), ([0, 1, 2, 3], [0, 1, 2, 3])],
    ids=["wrong data", "repeated sample", "not shuffled"],
)
def test_a_loader_that_delivers_wrongly_is_caught(labels, rows):
    check_epoch([{"label": [2, 0, 3, 1], "image": ROWS[[2, 0, 3, 1]]}], ROWS)
    with pytest.raises(AssertionError):
        check_epoch([{"label": labels, "image": ROWS[rows]}], ROWS)


@pytest.mark.parametrize("check", [augmentation.check, patches.check])
def test_a_patch_with_a_wrong_mask_is_caught(check):
    ones = torch.ones(1, 1, 2, 2, 2)
    check({"image": ones, "mask": ones}, 2)
    with pytest.raises(AssertionError):
        check({"image": ones, "mask": ones / 2}, 2)
