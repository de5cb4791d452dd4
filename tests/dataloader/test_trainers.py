"""Unedited scripts give the same losses under `shardloader run`, bit for bit."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product

import pytest

from tests.dataloader.test_command import RUN, SCRIPT
from tests.dataloader.unedited import TRAININGS
from tests.distributed.launching import free_port, keep_to_loopback
from tests.scenarios.running import environment, linux_only

pytestmark = [
    linux_only,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(find_spec, ["lightning", "transformers", "monai", "ignite"])),
        reason="needs the trainers",
    ),
]


def launch(command, folder):
    options = {"env": environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"), "cwd": folder}
    with ThreadPoolExecutor(1, initializer=keep_to_loopback) as thread:
        job = thread.submit(subprocess.run, command, capture_output=True, text=True, **options)
    assert job.result().returncode == 0, job.result().stderr
    assert "shardloader leaves" not in job.result().stderr
    return job.result().stdout


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def runs(request, tmp_path_factory):
    """For each rank, what the stock run found and what ours did."""
    ranks, found = request.param, []
    for prefix in ([], RUN):
        out, python = tmp_path_factory.mktemp("unedited"), [sys.executable]
        if ranks > 1:
            python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            python += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launch([*prefix, *python, "-m", "tests.dataloader.unedited", out, "fork", "spawn"], out)
        found.append([json.loads((out / f"{rank}.json").read_text()) for rank in range(ranks)])
    return list(zip(*found, strict=True))


@pytest.mark.parametrize("training", [train.__name__ for train in TRAININGS])
def test_losses_match_bit_for_bit(runs, training):
    methods = ["fork", "spawn"] if len(runs) == 1 or training == "plain" else ["fork"]
    for results, method in product(runs, methods):
        stock, ours = (dict(result[f"{training}, {method}"]) for result in results)
        assert {name.partition("-")[0] for name in stock.pop("workers")} == {"Process"}
        assert {name.partition("-")[0] for name in ours.pop("workers")} == {"shardloader"}
        assert ours == stock, method
        assert len(set(ours["losses"])) >= 4


LIGHTNING = """
import lightning, torch

class Module(lightning.LightningModule):
    def test_step(self, batch):
        print(f"rank {self.global_rank}:", "stock" if batch.is_shared() else "ring", flush=True)

if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.test(Module(), torch.utils.data.DataLoader(torch.ones(2), num_workers=1))
"""


def test_lightnings_own_subprocess_is_reached(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    assert launch([*RUN, sys.executable, "train.py"], tmp_path).count("ring") == 2


def test_accelerate_launch_is_reached(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--cpu"]
    assert "script ring" in launch([*RUN, *accelerate, "train.py"], tmp_path)
