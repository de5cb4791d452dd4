"""CPU time for a training batch inside the real nnU-Net's trainer: its loaders against ours.

python -m benchmarks.nnunet [--hippocampus FOLDER] [--patches 500]

FOLDER has the imagesTr and labelsTr of the Medical Segmentation Decathlon's hippocampus task.
"""

import argparse
import contextlib
import io
import os
import time
from pathlib import Path

import psutil
import torch

from benchmarks import nnunet_data, nnunet_training
from benchmarks.harness import isolated, machine, rounded, table
from benchmarks.workloads import DATA, warm
from shardloader import for_nnunet

ROOT = DATA / "nnunet"
_WARM_UP_BATCHES, _LEAST_SECONDS = 10, 8


def cpu_seconds():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def measure(dataset, name, options, patches):
    """CPU ms a batch, over the trainer's process and its workers. `options` None means stock."""
    os.environ["nnUNet_n_proc_DA"] = "2"  # noqa: SIM112
    torch.set_num_threads(1)  # As nnUNetv2_train does on a GPU.
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = nnunet_data.trainer_for(ROOT, name, dataset=dataset)
        loaders = trainer.get_dataloaders() if options is None else for_nnunet(trainer, **options)
    warm(ROOT / "preprocessed" / dataset)
    for _ in range(_WARM_UP_BATCHES):
        next(loaders[0])
    batches, cpu, start = 0, cpu_seconds(), time.perf_counter()
    while batches * trainer.batch_size < patches or time.perf_counter() - start < _LEAST_SECONDS:
        next(loaders[0])
        batches += 1
    milliseconds = (cpu_seconds() - cpu) / batches * 1000
    for loader in loaders:
        loader._finish() if options is None else loader.close()
    size = "x".join(map(str, trainer.configuration_manager.patch_size))
    return milliseconds, f"{trainer.batch_size} of {size}"


def run(hippocampus, patches):
    if not (ROOT / "preprocessed" / nnunet_data.NAME).exists():
        plans = {"3d": nnunet_data.configuration((128,) * 3, stages=6)}
        nnunet_data.write(ROOT, plans, [(155, 240, 240)] * 9)
    jobs = {"generated, 3D": (nnunet_data.NAME, "3d")}
    if hippocampus:
        nnunet_training.prepare(ROOT, hippocampus)
        jobs |= {f"hippocampus, {n}": (nnunet_training.NAME, n) for n in ("3d_fullres", "2d")}
    rows = []
    for title, job in jobs.items():
        stock, batch = isolated(measure, *job, None, patches)
        ours = [isolated(measure, *job, way, patches)[0] for way in ({}, {"codec": "lz4"})]
        rows.append(
            [title, batch, rounded(stock), *(f"{rounded(n)} ({stock / n:.1f}x)" for n in ours)]
        )
    return table(["CPU ms a batch", "patches", "nnU-Net", "shardloader", "`--codec lz4`"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hippocampus", type=Path)
    parser.add_argument("--patches", type=int, default=500, help="at least so many are timed")
    arguments = parser.parse_args()
    print(f"On {machine()}\n\n{run(arguments.hippocampus, arguments.patches)}")
