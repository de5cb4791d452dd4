"""nnUNetv2_train itself, with the trainer that it makes given our loaders.

The trainer keeps its class. Its name is in the checkpoints and folders, which stay nnU-Net's own.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from shardloader.frameworks.nnunet import checks
from shardloader.frameworks.nnunet.loaders import loaders_for
from shardloader.frameworks.nnunet.shards import Storage


def train(arguments: Sequence[str], storage: Storage) -> None:
    checks.require_checked_version()
    from nnunetv2.run import run_training

    _feed_trainers(storage)
    run_training.run_ddp = partial(_run_rank, storage)  # It is sent to each spawned rank.
    sys.argv = ["shardloader nnunet", *arguments]
    run_training.run_training_entry()


def _run_rank(storage: Storage, *arguments: Any) -> None:
    from nnunetv2.run import run_training

    _feed_trainers(storage)
    run_training.run_ddp(*arguments)


def _feed_trainers(storage: Storage) -> None:
    from nnunetv2.run import run_training

    make = run_training.get_trainer_from_args

    def make_and_feed(*arguments: Any, **keywords: Any) -> Any:
        trainer = make(*arguments, **keywords)
        checks.require_nnunets_own(trainer, ["get_dataloaders"])
        trainer.get_dataloaders = partial(loaders_for, trainer, storage)
        return trainer

    run_training.get_trainer_from_args = make_and_feed
