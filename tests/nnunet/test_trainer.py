"""The shards' upkeep, the refusals, several ranks, and the command."""

import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from nnunetv2.run import run_training
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDA5 import (
    nnUNetTrainerDA5,
)

from benchmarks import nnunet_data
from benchmarks.nnunet_data import NAME, configuration, trainer_for, write
from shardloader import ShardLoaderError, SourceError, for_nnunet
from shardloader.frameworks.nnunet import checks, launch
from shardloader.frameworks.nnunet.shards import Storage
from tests.nnunet.test_same_batches import EXTENTS, predict_previous_stage
from tests.scenarios.running import assert_all_end, environment, linux_only, workers_of

PLANS = {
    "main": configuration((8, 8, 8), batch_size=3),
    "cascade": configuration((8, 8, 8), previous_stage="main"),
}


@pytest.fixture
def base(tmp_path):
    return write(tmp_path, PLANS, EXTENTS)


def log_of(trainer):
    return Path(trainer.log_file).read_text()


def files_in(folder):
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.iterdir()}


def test_shards_are_made_once_and_again_when_a_case_changes(tmp_path, base):
    before, trainer = files_in(base / "cases"), trainer_for(tmp_path, "main")
    for _ in range(2):
        for_nnunet(trainer)
    assert log_of(trainer).count("of disk") == 1 and "feeds this training" in log_of(trainer)
    assert files_in(base / "cases") == before

    (base / "cases" / "case0.b2nd").unlink()
    nnUNetDatasetBlosc2.save_seg(torch.full((1, *EXTENTS[0]), 7.0).numpy(), f"{base}/cases/case0")
    assert next(for_nnunet(trainer_for(tmp_path, "main"))[1])["data"].max() == 7
    assert len(list(base.glob("shardloader/*.shards"))) == 2  # The first trainer still has its own.
    del trainer
    gc.collect()
    for_nnunet(trainer_for(tmp_path, "main"))
    assert len(list(base.glob("shardloader/*.shards"))) == 1


def test_shards_move_with_their_dataset_and_are_made_again_after_a_purge(tmp_path):
    write(tmp_path / "a", PLANS, EXTENTS)
    for_nnunet(trainer_for(tmp_path / "a", "main"))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    trainer = trainer_for(moved, "main")
    trainer.log_file = str(tmp_path / "log")
    for_nnunet(trainer)
    assert "of disk" not in log_of(trainer)
    next(moved.glob("preprocessed/*/shardloader/*.shards/shard*")).unlink()
    next(for_nnunet(trainer)[0])
    assert "of disk" in log_of(trainer)


def test_an_edited_copy_of_nnunet_is_refused(monkeypatch):
    monkeypatch.setattr(nnUNetTrainer, "get_training_transforms", lambda *_: None)
    with pytest.raises(ShardLoaderError, match="get_training_transforms has been edited"):
        for_nnunet(None)


@linux_only
def test_five_folds_that_start_together_convert_once(tmp_path, base):
    def fold(number):
        trainer = trainer_for(tmp_path, "main")
        trainer.log_file = str(tmp_path / f"{number}.log")
        together.wait()
        next(for_nnunet(trainer)[0])

    together = multiprocessing.Barrier(5)
    folds = [multiprocessing.Process(target=fold, args=(number,)) for number in range(5)]
    for process in folds:
        process.start()
    for process in folds:
        process.join()
    assert [process.exitcode for process in folds] == [0] * 5
    assert sum("of disk" in log.read_text() for log in tmp_path.glob("*.log")) == 1


def test_compressed_shards_lie_elsewhere_and_give_the_same_batches(tmp_path, base, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 0)
    trainer = trainer_for(tmp_path, "main")
    ways = [{}, {"compress": True}, {"codec": "lz4"}]
    plain, *others = (next(for_nnunet(trainer, shards=tmp_path / "s", **way)[0]) for way in ways)
    for batch in others:
        assert batch["data"].equal(plain["data"]) and batch["target"][1].equal(plain["target"][1])
    assert list(tmp_path.glob("s/*.shards")) and not (base / "shardloader").exists()


def test_a_cascade_needs_its_predictions_and_notices_new_ones(tmp_path, base):
    trainer = trainer_for(tmp_path, "cascade")
    with pytest.raises(SourceError, match="previous stage's prediction for 3 cases"):
        for_nnunet(trainer)
    predict_previous_stage(trainer)
    assert next(for_nnunet(trainer)[1])["data"][:, 1:].any()
    file = Path(trainer.folder_with_segs_from_previous_stage, "case0.b2nd")
    file.unlink()
    nnUNetDatasetBlosc2.save_seg(torch.zeros(EXTENTS[0]).byte().numpy(), str(file.with_suffix("")))
    assert not next(for_nnunet(trainer)[1])["data"][:, 1:].any()


def test_a_split_that_names_an_unknown_case(tmp_path, base):
    (base / "splits_final.json").write_text(json.dumps([{"train": ["case1"], "val": ["typo"]}]))
    with pytest.raises(SourceError, match="such as typo"):
        for_nnunet(trainer_for(tmp_path, "main"))


class OwnCases(nnUNetTrainer):
    def get_tr_and_val_datasets(self):
        class Noisy(nnUNetDatasetBlosc2):
            def load_case(self, identifier):
                return super().load_case(identifier)

        return [Noisy(self.preprocessed_dataset_folder)] * 2


class OneWay(nnUNetTrainer):
    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self):
        return (0, 1), *super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()[1:]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(nnUNetTrainerDA5, "get_training_transforms"), (OwnCases, "load_case"), (OneWay, "turns by")],
)
def test_a_trainer_that_would_lose_something_is_refused_by_name(tmp_path, base, kind, reason):
    with pytest.raises(ShardLoaderError, match=f"{kind.__name__} .*{reason}.*nnUNetv2_train"):
        for_nnunet(trainer_for(tmp_path, "main", kind))


def test_a_version_that_has_not_been_checked_is_refused(monkeypatch):
    monkeypatch.setattr(checks.metadata, "version", lambda _: "2.9.0")
    with pytest.raises(ShardLoaderError, match=r"2\.9\.0.*nnunetv2==2\.8\.1"):
        for_nnunet(None)


@linux_only
def test_workers_end_with_the_training(tmp_path, base, monkeypatch):
    os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112
    trainer = trainer_for(tmp_path, "main")
    trainer.on_train_end = lambda: None
    workers = [one for loader in for_nnunet(trainer) for one in workers_of(loader.loader)]
    trainer.on_train_end()
    assert len(workers) == 2
    assert_all_end(workers)


def rank(number, root):
    """As nnU-Net's run_ddp, which needs CUDA, begins."""
    dist.init_process_group("gloo", (root / "store").as_uri(), rank=number, world_size=2)
    trainer = run_training.get_trainer_from_args(NAME, "main", 0)
    trainer._set_batch_size_and_oversample()
    loader = trainer.get_dataloaders()[1]
    found = type(loader).__name__, [next(loader) for _ in range(30)]
    (root / f"{number}.pickle").write_bytes(pickle.dumps(found))
    dist.barrier()


@linux_only
def test_each_rank_has_its_own_size_foreground_and_patches(tmp_path, base, monkeypatch):
    os.environ.update(nnunet_data.environment(tmp_path), GLOO_SOCKET_IFNAME="lo")
    monkeypatch.setattr(run_training, "run_ddp", rank)
    job = (Storage(), tmp_path)
    torch.multiprocessing.start_processes(
        lambda number, storage, root: launch._run_rank(storage, number, root),
        job,
        nprocs=2,
        start_method="fork",
    )
    (kind, first), (_, second) = (
        pickle.loads((tmp_path / f"{n}.pickle").read_bytes()) for n in "01"
    )
    assert kind == "EndlessLoader"
    assert (len(first[0]["data"]), len(second[0]["data"])) == (2, 1)
    # Only a foreground patch overhangs this case's far edges, and only the second rank has any.
    assert [any(not batch["data"][..., -1].any() for batch in one) for one in (first, second)] == [
        False,
        True,
    ]


TRAINER = """
import os
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Brief(nnUNetTrainer):
    def initialize(self):
        self.num_epochs = int(os.environ["EPOCHS"])
        self.num_iterations_per_epoch = self.num_val_iterations_per_epoch = 2
        super().initialize()

    def perform_actual_validation(self, save_probabilities):
        print("validated with", save_probabilities)

class OwnLoaders(Brief):
    def get_dataloaders(self):
        return super().get_dataloaders()
"""
OURS = ["-m", "shardloader.cli.main", "nnunet", "--codec", "lz4"]
STOCK = ["-m", "nnunetv2.run.run_training"]


def train(root, program, *arguments, epochs=1, kind="Brief"):
    (root / "trainers").mkdir(exist_ok=True)
    (root / "trainers" / "brief.py").write_text(TRAINER)
    variables = environment(
        **nnunet_data.environment(root),
        nnUNet_extTrainer=str(root / "trainers"),
        nnUNet_n_proc_DA="1",
        EPOCHS=str(epochs),
    )
    variables["PYTHONPATH"] += os.pathsep + str(nnunet_data.STAND_INS)
    command = [sys.executable, *program, "900", "main", "0", "-tr", kind, "-device", "cpu"]
    return subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True)


@linux_only
def test_a_run_goes_on_either_way_and_its_checkpoints_are_nnunets_own(tmp_path, base):
    ways = [(OURS, ["--npz"]), (STOCK, ["--c"]), (OURS, ["--c"])]
    for epoch, (program, arguments) in enumerate(ways):
        done = train(tmp_path, program, *arguments, epochs=epoch + 1)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(": Epoch ") - done.stdout.count("Epoch time") == 1
        assert f"Epoch {epoch}" in done.stdout and f"validated with {not epoch}" in done.stdout
        assert ("feeds this training" in done.stdout) == (program is OURS)
        final = tmp_path / f"results/{NAME}/Brief__nnUNetPlans__main/fold_0/checkpoint_final.pth"
        assert b"shardloader" not in final.read_bytes().replace(os.fsencode(tmp_path), b"")


@linux_only
def test_the_command_refuses_a_trainer_with_loaders_of_its_own(tmp_path, base):
    done = train(tmp_path, OURS, kind="OwnLoaders")
    assert done.returncode == 1 and "error: OwnLoaders has its own get_dataloaders" in done.stderr
