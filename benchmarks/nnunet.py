"""The loaders of the real nnU-Net's trainer, against ours in their place."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import torch

from benchmarks import nnunet_data
from benchmarks.augmentation import NNUNET_PATCHES
from benchmarks.harness import isolated
from benchmarks.measuring import WORKERS, read_through
from shardloader import for_nnunet
from shardloader.bench import meter

HIPPOCAMPUS = "Dataset004_Hippocampus"
WARM_UP_BATCHES = 10


def cpu_time(bench):
    """What does a batch cost inside nnU-Net?

    The trainer is made but takes no step. Its process and its workers count, those of the
    validation too. nnU-Net plans the hippocampus itself.
    """
    least, seconds = bench.count(NNUNET_PATCHES, least=1), 2 * bench.seconds
    for title, *case in cases(bench):
        ways = {"shardloader": True} | ({"nnU-Net": False} if bench.has("nnunetv2") else {})
        trials = {name: partial(trial, *case, way, least, seconds) for name, way in ways.items()}
        row = {"CPU ms a batch": title} | {n: one["ms"] for n, one in bench.compare(trials).items()}
        if "nnU-Net" in row:
            row["our gain"] = row["nnU-Net"] / row["shardloader"]
        yield row


def cases(bench):
    """The title, nnU-Net's folder, the dataset and the configuration."""

    def write(root):
        size = 32 * max(bench.side(128) // 32, 1)  # Six stages halve it five times.
        plans = {"3d": nnunet_data.configuration((size,) * 3, stages=6)}
        extents = [tuple(map(bench.side, (155, 240, 240)))] * bench.count(9, least=2)
        isolated(partial(nnunet_data.write, root, plans, extents))

    yield "generated, 128³", bench.generated("nnunet", write), nnunet_data.NAME, "3d"
    if source := bench.real_scans():
        yield "hippocampus, 40x56x40", preprocessed(bench, source), HIPPOCAMPUS, "3d_fullres"


def preprocessed(bench, source):
    return bench.generated("nnunet-hippocampus", partial(_plan_and_preprocess, source))


def _plan_and_preprocess(source, root):
    raw = root / "raw" / HIPPOCAMPUS
    scans = sorted((source / "imagesTr").glob("[!.]*.nii.gz"))
    for folder, ending in (("imagesTr", "_0000.nii"), ("labelsTr", ".nii")):
        (raw / folder).mkdir(parents=True)
        for scan in scans:
            target = raw / folder / scan.name.replace(".nii", ending)
            shutil.copyfile(source / folder / scan.name, target)
    about = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "anterior": 1, "posterior": 2},
        "numTraining": len(scans),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(about))
    module = "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints"
    arguments = ["-d", "4", "-c", "3d_fullres", "-npfp", "2", "-np", "2"]
    command = [sys.executable, "-m", module, *arguments]
    subprocess.run(command, env=variables(root), check=True, stdout=subprocess.DEVNULL)


def variables(root, **more):
    """The environment of one of nnU-Net's commands."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(nnunet_data.STAND_INS)]))
    return {**os.environ, **nnunet_data.environment(root), "PYTHONPATH": path, **more}


def trial(root, dataset, configuration, is_ours, least, seconds):
    os.environ["nnUNet_n_proc_DA"] = str(WORKERS)  # noqa: SIM112
    torch.set_num_threads(1)  # As nnUNetv2_train does on a GPU.
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = nnunet_data.trainer_for(root, configuration, dataset=dataset)
        read_through(root / "preprocessed" / dataset)
        training, validation = for_nnunet(trainer) if is_ours else trainer.get_dataloaders()
    for _ in range(WARM_UP_BATCHES):
        next(training)
    batches, cpu, start = 0, meter.cpu_seconds_used(), time.perf_counter()
    while batches * trainer.batch_size < least or time.perf_counter() - start < seconds:
        next(training)
        batches += 1
    milliseconds = 1000 * (meter.cpu_seconds_used() - cpu) / batches
    for loader in (training, validation):
        if is_ours:
            loader.close()
        else:
            loader._finish()
    return {"ms": milliseconds}
