"""Lightning starts a second rank by itself, and both fit with each loader.

python -m tests.frameworks.under_lightning SHARDS OUT
"""

import json
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
)

from shardloader import ShardDataset, ShardLoader


class Recorder(lightning.LightningModule):
    def __init__(self, aside=()):
        super().__init__()
        self.layer, self.aside = torch.nn.Linear(1, 1), aside
        self.found = {"trained": [[], []], "validated": [], "rates": [], "aside": []}

    def configure_model(self):
        """ModelParallelStrategy insists on it."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, _):
        self.found["trained"][self.current_epoch] += batch["label"].tolist()
        self.found["rates"] += self.lr_schedulers().get_last_lr()
        return self.layer(batch["label"][:, None].float()).mean()

    def validation_step(self, batch, _):
        self.found["validated"] += batch["label"].tolist()

    def on_train_end(self):
        self.found["aside"] = [label for batch in self.aside for label in batch["label"].tolist()]


def fit(train, validation=None, aside=(), strategy="ddp", **options):
    model = Recorder(aside)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=2,
        num_sanity_val_steps=0,
        **quiet,
        **options,
    ).fit(model, train, validation)
    return model.found


def main(shards, out):
    data = ShardDataset(shards)
    first = ShardLoader(data, 4, True)
    results = {"length before fit": len(first), "shards": fit(first, ShardLoader(data, 4))}

    def drawn():
        return SubsetRandomSampler(range(11), torch.Generator().manual_seed(0))

    def batched(kind):
        if kind is DataLoader:  # Lightning loses the batch size when it rebuilds a BatchSampler.
            return kind(data, 2, sampler=drawn(), drop_last=True)
        return kind(data, batch_sampler=BatchSampler(drawn(), 2, True))

    cases = {
        "a sampler": lambda kind: fit(kind(data, 2, sampler=drawn()), kind(data, sampler=range(6))),
        "a batch sampler": lambda kind: fit(batched(kind)),
        "a DistributedSampler": lambda kind: fit(kind(data, 4, sampler=DistributedSampler(data))),
        "switched off": lambda kind: fit(
            kind(data, 4, sampler=drawn()), use_distributed_sampler=False
        ),
        "used in a hook": lambda kind: fit(both := kind(data, 2, sampler=range(6)), aside=both),
    }
    results.update({name: [case(DataLoader), case(ShardLoader)] for name, case in cases.items()})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(ShardLoader(data, batch_sampler=[[0, 1], [2]]))
    results["warned"] = any("cannot be split" in str(warning.message) for warning in caught)

    def in_halves(loader):
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        torch.manual_seed(torch.distributed.get_rank())
        return fit(loader(), strategy=strategy)["trained"]

    results["tensor parallel"] = [
        in_halves(lambda: ShardLoader(data, 4, True)),
        in_halves(lambda: ShardLoader(data, 4, sampler=RandomSampler(data))),
    ]
    (out / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
