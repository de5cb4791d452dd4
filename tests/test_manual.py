"""The examples of every page run as written, and its links and quoted messages are real."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import shardloader
from tests.conversion.trees import save, tree, without_spawning  # noqa: F401
from tests.manual import ROOT, examples, follow, run_here, text_of
from tests.scenarios.running import linux_only
from tests.structures import drawing

PAGES = sorted(
    page.relative_to(ROOT).as_posix() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
TESTED_APART = [
    "README.md",
    "docs/tutorial.md",
    "docs/how-to/changing-cohort.md",
    "docs/reference/structures.md",
]
FROM_FILES = [
    f"docs/reference/{name}.md"
    for name in ("converters", "converting", "layouts", "preprocessing", "roles", "tables")
]


def names_a_server(page):
    """Such a page must reach no real one, so tests/storage runs it against its own."""
    return any("://" in text for _, text in examples(page))


FROM_SHARDS = [
    page
    for page in PAGES
    if examples(page) and page not in TESTED_APART + FROM_FILES and not names_a_server(page)
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    cases = [f"{('control', 'lesion')[case % 2]}/sub-{case:02}" for case in range(16)]
    tree(root / "mri", cases, (32, 32, 24))
    for case in range(5):
        image = rng.random((20, 18 + case, 17), np.float32)
        save(root / f"task/imagesTr/c{case}.nii", image, np.eye(4))
        save(root / f"task/labelsTr/c{case}.nii", (image > 0.9).astype(np.uint8), np.eye(4))
    visits = ["id,label,site,age"]
    for case in range(12):
        name, label, site = f"sub-{case:02}", ("AD", "CN")[case % 2], ("002", "011")[case // 6]
        save(root / "adni" / f"{name}.nii", image + case, np.eye(4))
        visits.append(f"{name},{label},{site},{70 + case}")
    (root / "adni" / "visits.csv").write_text("\n".join(visits))
    shardloader.convert(root / "mri", root / "mri.shards")
    for name, to in (("task.shards", "arrow"), ("task-hdf5.shards", "hdf5")):
        shardloader.convert(root / "task", root / name, to, split="train=0.8,val=0.2")
    return root


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@linux_only  # These examples are parts of a program, without the __main__ guard.
@pytest.mark.parametrize("page", FROM_SHARDS)
def test_a_page_that_starts_from_shards_runs(page, data):
    shutil.copytree(data, ".", dirs_exist_ok=True)
    pooled = [torch.nn.AdaptiveAvgPool3d(1), torch.nn.Flatten(), torch.nn.Linear(1, 2)]
    names = {
        "model": torch.nn.Sequential(*pooled).to("cuda" if torch.cuda.is_available() else "cpu"),
        "criterion": torch.nn.CrossEntropyLoss(),
    }
    follow(page, names)


@pytest.mark.parametrize("page", FROM_FILES)
def test_a_page_that_starts_from_files_runs(page, tmp_path):
    tree(tmp_path / "mri", "ad/a ad/b cn/c cn/d")
    tree(tmp_path / "study", [f"{case}/{role}" for case in "ab" for role in ("t1", "t2", "seg")])
    for name in ("brains", "livers"):
        tree(tmp_path / name, [case + end for case in "abcd" for end in ("", "_seg")])
    tree(tmp_path / "new-scans", "x")
    tree(tmp_path / "plans", [f"{n}/{name}" for n in "ab" for name in ("ct", "dose")], (12, 12, 12))
    for case in "ab":
        save(tmp_path / f"plans/{case}/gtv.nii", np.ones((12, 12, 12), np.uint8))
    Path("visits.csv").write_text("id,dx,age\n" + "".join(f"{case},AD,70\n" for case in "abcd"))
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in [("id", "diagnosis", "age"), *((case, "AD", 70) for case in "abcd")]:
        workbook.active.append(row)
    workbook.save("visits.xlsx")
    follow(page)
    assert list(tmp_path.glob("*.shards/manifest.json"))


def test_the_page_on_structures_prints_what_it_shows(tmp_path):
    lungs = {"Lung-Left": drawing.LIVER, "Lung-Right": drawing.LIVER[::-1]}
    for case in 1, 2:
        drawing.scan(tmp_path / f"lung-ct/p{case}/ct", f"1.2.{case}.1", patient=f"p{case}")
        tumours = {f"GTV-{n + 1}": drawing.TUMOUR for n in range(case)}
        contours = dict(reversed((lungs | tumours).items()))
        drawing.rtstruct(tmp_path / f"lung-ct/p{case}/rs.dcm", f"1.2.{case}.1", contours)
        drawing.nifti(tmp_path / f"pet-ct/p{case}/ct.nii")
        drawing.nifti(tmp_path / f"pet-ct/p{case}/pet.nii", affine=drawing.TILTED)
        drawing.nifti(tmp_path / f"pet-ct/p{case}/lesion.nii", drawing.TUMOUR)
    follow("docs/reference/structures.md")
    assert shardloader.ShardDataset("pet-ct.shards")[0]["image"].shape == (2, 16, 16, 16)


def test_the_changing_cohort_prints_what_its_page_shows(tmp_path):
    tree(tmp_path / "adni", [f"sub-{n:03}_v1" for n in range(20)])
    tree(tmp_path / "arrivals", "sub-003_v2 sub-020_v1")
    rows = [f"sub-{n:03},{('CN', 'AD')[n % 2]},00{n % 3}\n" for n in range(20)]
    Path("visits.csv").write_text("".join(["id,diagnosis,site\n", *rows]))
    follow("docs/how-to/changing-cohort.md")
    assert len(shardloader.ShardDataset("adni.shards", split="all")) == 21


def test_the_readme_trains_where_workers_are_spawned(capfd):
    def python(script, *arguments):
        if script != "train.py":
            return run_here(script, *arguments)
        spawning = "import multiprocessing as m, runpy; m.set_start_method('spawn'); "
        code = spawning + "runpy.run_path('train.py', run_name='__main__')"
        subprocess.run([sys.executable, "-c", code], check=True)

    follow("README.md", python=python)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capfd.readouterr().out)]
    assert len(losses) == 3 and np.isfinite(losses).all()


@linux_only  # Spawning workers for six loaders would take a minute.
def test_the_tutorial_predicts_every_scan(capsys):
    def python(script):
        briefly = re.sub(r"EPOCHS = \d+", "EPOCHS = 1", Path(script).read_text())
        Path(script).write_text(briefly)
        run_here(script)

    follow("docs/tutorial.md", python=python)
    keys = [f"sub-{number:02}" for number in range(12)]
    assert sorted(re.findall(r"(sub-\d+): Dice", capsys.readouterr().out)) == keys
    for key in keys:
        scan, prediction = map(
            nibabel.load, (f"scans/{key}/t1.nii.gz", f"predictions/{key}.nii.gz")
        )
        assert prediction.shape == scan.shape
    assert "empty mask" in Path("report.csv").read_text()


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", text_of(page), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_troubleshooting_quotes_real_messages():
    texts = {
        node.value
        for file in ROOT.glob("src/**/*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    cells = re.findall(r"^\| (`.*?`) \|", text_of("docs/troubleshooting.md"), re.M)
    quotes = [part.strip() for cell in cells for part in re.split(r"`, `|`|\.\.\.", cell) if part]
    assert len(quotes) > 30
    assert not [quote for quote in quotes if not any(quote in text for text in texts)]
