"""The examples in the README and the loading pages run as written, page by page."""

import re
import runpy
import shlex
import shutil
import sys

import nibabel
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import shardloader
from shardloader.cli import convert, main
from tests.builders import Numbered
from tests.scenarios.running import ROOT, linux_only

PAGES = [
    "how-to/augment",
    "how-to/check-quality",
    "how-to/compress",
    "how-to/from-dataloader",
    "how-to/from-monai",
    "how-to/trainers",
    "reference/augmentation",
    "reference/cohorts",
    "reference/devices",
    "reference/distributed",
    "reference/format",
    "reference/loader",
    "reference/patches",
]
COMMANDS = {"convert-dataset": convert.main, "shardloader": main.main}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["make_demo_data.py", str(root / "mri")])
        runpy.run_path(str(ROOT / "examples" / "make_demo_data.py"), run_name="__main__")
    for case in range(5):
        image = np.random.default_rng(case).random((20, 18 + case, 17), np.float32)
        for folder, array in (("imagesTr", image), ("labelsTr", (image > 0.9).astype(np.uint8))):
            (root / "task" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(array, np.eye(4)).to_filename(
                root / "task" / folder / f"c{case}.nii"
            )
    (root / "adni").mkdir()
    visits = ["id,label,site,age"]
    for case in range(12):
        name, label, site = f"sub-{case:02}", ("AD", "CN")[case % 2], ("002", "011")[case // 6]
        nibabel.Nifti1Image(image + case, np.eye(4)).to_filename(root / "adni" / f"{name}.nii")
        visits.append(f"{name},{label},{site},{70 + case}")
    (root / "adni" / "visits.csv").write_text("\n".join(visits))
    shardloader.convert(root / "mri", root / "mri.shards")
    for name, to in (("task.shards", "arrow"), ("task-hdf5.shards", "hdf5")):
        shardloader.convert(root / "task", root / name, to, split="train=0.8,val=0.2")
    return root


@linux_only  # The examples have no __main__ guard.
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_examples_of_a_page_run(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "here"))
    if page == "README.md":
        shutil.rmtree("mri.shards")
    pooled = [torch.nn.AdaptiveAvgPool3d(1), torch.nn.Flatten(), torch.nn.Linear(1, 2)]
    names = {
        "model": torch.nn.Sequential(*pooled).to("cuda" if torch.cuda.is_available() else "cpu"),
        "criterion": torch.nn.CrossEntropyLoss(),
        "my_dataset": Numbered(),
    }
    blocks = re.findall(r"```(python|console)\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    for language, text in blocks:
        if language == "python":
            exec(compile(text, page, "exec"), names)
            continue
        for _, name, *arguments in map(shlex.split, text.splitlines()):
            result = CliRunner().invoke(COMMANDS[name], arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
