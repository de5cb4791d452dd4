"""Whole trainings of the real nnU-Net, with its loaders and with ours."""

import contextlib
import copy
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import nnunet_data
from benchmarks.harness import isolated
from benchmarks.nnunet import HIPPOCAMPUS, preprocessed, variables

PROGRAMS = {
    "nnU-Net": ["-m", "nnunetv2.run.run_training"],
    "shardloader": ["-m", "shardloader.cli.main", "nnunet"],
}
TRAINER = """
import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Short(nnUNetTrainer):
    def initialize(self):
        torch.set_num_threads(1)
        torch.manual_seed(self.fold)
        self.num_epochs, self.num_iterations_per_epoch = {epochs}, {steps}
        self.num_val_iterations_per_epoch = 2
        super().initialize()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.network.parameters())
        return optimizer, PolyLRScheduler(optimizer, 0.01, self.num_epochs)
"""


def quality(bench):
    """Does nnU-Net train as well?

    The plan is nnU-Net's 3d_fullres, cut down to suit two cores: a quarter of the width, patches of
    32x48x32 and batches of two. Adam trains it, since it learns in far fewer steps. Each repeat is
    a fold. Its two runs go side by side, with one thread and one worker each, from equal weights.
    """
    root = preprocessed(bench, bench.real_scans(required=True))
    add_narrow_plan(root / "preprocessed" / HIPPOCAMPUS / "nnUNetPlans.json")
    (root / "trainers").mkdir()
    length = {"epochs": bench.count(10, least=1), "steps": bench.count(80, least=1)}
    (root / "trainers" / "short.py").write_text(TRAINER.format(**length))
    isolated(partial(write_folds, root))  # Before two runs race to.
    for fold in range(bench.repeats):
        with ThreadPoolExecutor(len(PROGRAMS)) as threads:
            runs = {way: threads.submit(train, root, way, fold) for way in PROGRAMS}
        yield {"Dice of fold": fold} | {way: f"{run.result():.3f}" for way, run in runs.items()}


def add_narrow_plan(path):
    plans = json.loads(path.read_text())
    network = copy.deepcopy(plans["configurations"]["3d_fullres"]["architecture"])
    widths = network["arch_kwargs"]["features_per_stage"]
    widths[:] = [width // 4 for width in widths]
    narrow = {"inherits_from": "3d_fullres", "batch_size": 2, "architecture": network}
    plans["configurations"]["narrow"] = {**narrow, "patch_size": [32, 48, 32]}
    path.write_text(json.dumps(plans))


def write_folds(root):
    with contextlib.redirect_stdout(io.StringIO()):
        nnunet_data.trainer_for(root, "narrow", dataset=HIPPOCAMPUS).do_split()


def train(root, way, fold):
    """The mean Dice of the held-out cases, by nnU-Net's own final validation."""
    results = root / "results" / way
    environment = variables(
        root,
        nnUNet_results=str(results),
        nnUNet_extTrainer=str(root / "trainers"),
        nnUNet_n_proc_DA="1",
        nnUNet_def_n_proc="1",
    )
    arguments = ["4", "narrow", str(fold), "-tr", "Short", "-device", "cpu"]
    command = [sys.executable, *PROGRAMS[way], *arguments]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    run = results / HIPPOCAMPUS / "Short__nnUNetPlans__narrow" / f"fold_{fold}"
    return json.loads((run / "validation" / "summary.json").read_text())["foreground_mean"]["Dice"]
