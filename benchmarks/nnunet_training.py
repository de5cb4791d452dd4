"""Train the real nnU-Net with its loaders and with ours, and compare its own final Dice.

python -m benchmarks.nnunet_training FOLDER [--folds 3] [--steps 800] [--device cpu]

FOLDER has the imagesTr and labelsTr of the Medical Segmentation Decathlon's hippocampus task. The
plan is nnU-Net's 3d_fullres with a narrower network, smaller patches and batches of two, and it is
trained by Adam, which learns in far fewer steps. The two runs of a fold go side by side, with one
thread and one worker each, from the same first weights.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import nnunet_data
from benchmarks.harness import machine, table
from benchmarks.workloads import DATA

NAME = "Dataset004_Hippocampus"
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
        self.num_epochs, self.num_iterations_per_epoch = 10, {steps} // 10
        self.num_val_iterations_per_epoch = 2
        super().initialize()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.network.parameters())
        return optimizer, PolyLRScheduler(optimizer, 0.01, self.num_epochs)
"""


def prepare(root, source):
    """Have nnU-Net plan and preprocess, and add the configuration "narrow"."""
    plans_file, raw = root / "preprocessed" / NAME / "nnUNetPlans.json", root / "raw" / NAME
    if plans_file.exists():
        return
    shutil.copytree(source / "labelsTr", raw / "labelsTr", dirs_exist_ok=True)
    (raw / "imagesTr").mkdir(exist_ok=True)
    scans = sorted((source / "imagesTr").glob("[!.]*.nii.gz"))
    for scan in scans:
        shutil.copy(scan, raw / "imagesTr" / scan.name.replace(".nii", "_0000.nii"))
    about = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "anterior": 1, "posterior": 2},
        "numTraining": len(scans),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(about))
    module = "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints"
    command = [sys.executable, "-m", module, "-d", "4", "-npfp", "2", "-np", "2"]
    subprocess.run(command, env=_variables(root), check=True, stdout=subprocess.DEVNULL)
    plans = json.loads(plans_file.read_text())
    network = json.loads(json.dumps(plans["configurations"]["3d_fullres"]["architecture"]))
    widths = network["arch_kwargs"]["features_per_stage"]
    widths[:] = [width // 4 for width in widths]
    narrow = {"inherits_from": "3d_fullres", "batch_size": 2, "architecture": network}
    plans["configurations"]["narrow"] = {**narrow, "patch_size": [32, 48, 32]}
    plans_file.write_text(json.dumps(plans))


def _variables(root, **more):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(nnunet_data.STAND_INS)]))
    return {**os.environ, **nnunet_data.environment(root), "PYTHONPATH": path, **more}


def train(root, way, fold, device):
    """The mean Dice of the held-out cases, and the whole command's seconds and CPU seconds."""
    results, start = root / "results" / way, time.perf_counter()
    variables = _variables(
        root,
        nnUNet_results=str(results),
        nnUNet_extTrainer=str(root / "trainers"),
        nnUNet_n_proc_DA="1",
        nnUNet_def_n_proc="1",
    )
    arguments = ["4", "narrow", str(fold), "-tr", "Short", "-device", device]
    command = [sys.executable, *PROGRAMS[way], *arguments]
    process = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    times = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    summary = results / NAME / f"Short__nnUNetPlans__narrow/fold_{fold}/validation/summary.json"
    return json.loads(summary.read_text())["foreground_mean"]["Dice"], *times


def run(root, source, folds, steps, device):
    prepare(root, source)
    (root / "trainers").mkdir(exist_ok=True)
    (root / "trainers" / "short.py").write_text(TRAINER.format(steps=steps))
    nnunet_data.trainer_for(root, "narrow", dataset=NAME).do_split()  # Before two runs race to.
    rows = []
    for fold in range(folds):
        with ThreadPoolExecutor(len(PROGRAMS)) as threads:
            runs = [threads.submit(train, root, way, fold, device) for way in PROGRAMS]
        dice, seconds, cpu = zip(*(one.result() for one in runs), strict=True)
        rows.append([fold, *(f"{n:.3f}" for n in dice), *(f"{n:.0f}" for n in seconds + cpu)])
        print(*rows[-1], file=sys.stderr, flush=True)
    titles = [f"{figure}, {way}" for figure in ("Dice", "seconds", "CPU s") for way in PROGRAMS]
    return table(["fold", *titles], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(f"On {machine()}\n\n{run(DATA / 'nnunet', **vars(arguments))}")
