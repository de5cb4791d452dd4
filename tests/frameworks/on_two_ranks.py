"""Accelerate and the Hugging Face Trainer on two gloo ranks, each case with both loaders.

python -m tests.frameworks.on_two_ranks SHARDS OUT. The ranks are forks, to import only once.
"""

import json
import os
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
)

from shardloader import ShardDataset, ShardLoader, for_accelerate
from tests.scenarios.running import ROOT


def fresh_accelerator(**options):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    torch.manual_seed(0)
    return Accelerator(cpu=True, **options)


def prepare(accelerator, loader, **options):
    if isinstance(loader, DataLoader):
        return accelerator.prepare(loader)
    return for_accelerate(accelerator, loader, **options)


def labels(batches):
    return [batch["label"].tolist() for batch in batches]


def train(kind, data, sizing):
    """Two epochs with accumulation. 21 samples make 3 steps, so an epoch ends in mid-group."""
    accelerator = fresh_accelerator(gradient_accumulation_steps=2)
    unsplit = {"distributed": False} if kind is ShardLoader and sizing == "unsplit" else {}
    loader = kind(data, 4, **unsplit)
    steps = len(loader) if sizing != "after" else None
    loader = prepare(accelerator, loader)
    steps = steps or len(loader) * accelerator.num_processes
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (2 * steps))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    log = []
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["image"][:, :3].sin()).square().mean())
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            log.append([*labels([batch]), accelerator.sync_gradients, *scheduler.get_last_lr()])
    return log, model.module.weight.tolist()


class Stream(IterableDataset):
    def __len__(self):
        return 13

    def __iter__(self):
        return ({"label": number} for number in range(13))


class TakesLists:
    def __len__(self):
        return 14

    def __getitem__(self, indices):
        return {"label": torch.tensor(indices)}


def gather(kind, data, batch_size=4, config=None, **options):
    accelerator = fresh_accelerator(dataloader_config=DataLoaderConfiguration(**config or {}))
    loader = kind(data, batch_size, **options)
    torch.manual_seed(dist.get_rank())  # A sampler must still draw one order on both.
    loader = prepare(accelerator, loader)
    epochs = [[accelerator.gather_for_metrics(b["label"]).tolist() for b in loader] for _ in "12"]
    return len(loader), epochs


def resume(data, out):
    def start():
        accelerator = fresh_accelerator()
        return accelerator, for_accelerate(accelerator, ShardLoader(data, 2, True))

    accelerator, loader = start()
    labels(loader)
    whole = []
    for batch in loader:
        whole += labels([batch])
        if len(whole) == 2:
            accelerator.save_state(out / "accelerate")
    accelerator.wait_for_everyone()
    rests = []
    for skip in (False, True):
        accelerator, loader = start()
        accelerator.load_state(out / "accelerate")
        rests.append(labels(accelerator.skip_first_batches(loader, 2) if skip else loader))
    return whole, rests


def resume_a_random_sampler(data):
    loader = ShardLoader(data, 2, sampler=SubsetRandomSampler(range(13)))
    loader = for_accelerate(fresh_accelerator(), loader)
    next(iter(loader))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader.load_state_dict(loader.state_dict())
    return [str(warning.message) for warning in caught]


def without_the_helper(data, out):
    accelerator = fresh_accelerator()
    loader = ShardLoader(data, 4, True)
    assert accelerator.prepare(loader) is loader
    accelerator.register_for_checkpointing(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = iter(loader)
        seen = labels([next(batches)])
        accelerator.save_state(out / "bare")
        accelerator.wait_for_everyone()
        next(batches)
        accelerator.load_state(out / "bare")
        seen += labels(loader)
        labels(for_accelerate(accelerator, loader))
    return seen, [str(warning.message) for warning in caught if "for_accelerate" in str(warning)]


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(3, 1), []

    def forward(self, image, label):
        if self.training:
            self.seen.append(label.tolist())
        guess = self.layer(image[:, :3].sin())[:, 0]
        return {"loss": (guess - label / 20).square().mean(), "logits": guess}


def documented_trainer():
    page = (ROOT / "docs" / "how-to" / "trainers.md").read_text()
    (recipe,) = [
        text for text in re.findall(r"```python\n(.*?)```", page, re.S) if "(Trainer)" in text
    ]
    exec(recipe, names := {})
    return names["ShardTrainer"]


def hugging_face(data, out):
    ours = documented_trainer()

    class Stock(transformers.Trainer):
        """Stock loaders throughout, in the order that ShardLoader's seed gives."""

        def _get_train_sampler(self, *_):
            return Order(self.args.seed)

    class Order:
        def __init__(self, seed):
            self.loader = ShardLoader(data, shuffle=True, seed=seed, rank=0, world_size=1)
            self.set_epoch = self.loader.set_epoch

        def __len__(self):
            return len(data)

        def __iter__(self):
            return (int(batch["label"]) for batch in self.loader)

    def metrics(prediction):
        error = abs(prediction.predictions - prediction.label_ids).mean()
        return {"error": float(error), "labels": float(prediction.label_ids.sum())}

    def run(kind, name, checkpoint=None):
        fresh_accelerator()
        arguments = transformers.TrainingArguments(
            str(out / name),
            per_device_train_batch_size=2,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.05,
            logging_steps=1,
            save_steps=4,
            label_names=["label"],
            use_cpu=True,
            ddp_backend="gloo",
            report_to="none",
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        model = Tiny()
        trainer = kind(
            model, arguments, torch.utils.data.default_collate, data, data, compute_metrics=metrics
        )
        trainer.train(checkpoint and str(out / checkpoint))
        scores = trainer.evaluate()
        return {
            "seen": model.seen,
            "rates": [row["learning_rate"] for row in trainer.state.log_history if "loss" in row],
            "scores": [scores[f"eval_{name}"] for name in ("loss", "error", "labels")],
            "predicted": trainer.predict(data).label_ids.tolist(),
        }

    whole = run(Stock, "stock"), run(ours, "ours")
    can_resume = hasattr(transformers.Trainer, "get_resumed_dataloader")
    return *whole, run(ours, "again", "ours/checkpoint-4") if can_resume else None


def warnings_after_prepare(listed):
    def is_warned(dataset, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(Accelerator(cpu=True).prepare(ShardLoader(dataset, **options)))
        return any("every process reads the same" in str(one.message) for one in caught)

    return [
        is_warned(listed, sampler=SubsetRandomSampler(range(13))),
        is_warned(Stream()),
        is_warned(listed, sampler=DistributedSampler(listed)),
        is_warned(Stream(), distributed=False),
    ]


def with_deepspeeds_tensor_parallelism(data):
    """Accelerate's real plugin, without DeepSpeed itself."""
    config = {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 1}}
    with mock.patch.object(Accelerator, "deepspeed_plugin", DeepSpeedPlugin(hf_ds_config=config)):
        torch.manual_seed(dist.get_rank())
        loader = for_accelerate(Accelerator(cpu=True), ShardLoader(data, 3, True))
    return [label for batch in loader for label in batch["label"].tolist()]


def main(rank, shards, out):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", (out / "store").as_uri(), rank=rank, world_size=2)
    data = ShardDataset(shards, fields=["image", "label"])
    listed = [{"label": number} for number in range(13)]
    cases = {
        **{
            f"training, sized {sizing}": lambda kind, sizing=sizing: train(kind, data, sizing)
            for sizing in ("before", "after", "unsplit")
        },
        "gathering shards": lambda kind: gather(kind, data, num_workers=1),
        "gathering a list": lambda kind: gather(kind, listed),
        "gathering fewer than a batch": lambda kind: gather(kind, listed[:3]),
        "drop_last": lambda kind: gather(kind, data, drop_last=True),
        "split_batches": lambda kind: gather(kind, data, config={"split_batches": True}),
        "a sampler": lambda kind: gather(kind, listed, sampler=SubsetRandomSampler(range(13))),
        "a sampler of whole batches": lambda kind: gather(
            kind, TakesLists(), None, sampler=BatchSampler(range(14), 4, False)
        ),
        "an IterableDataset": lambda kind: gather(kind, Stream()),
    }
    results = {name: [case(DataLoader), case(ShardLoader)] for name, case in cases.items()}
    results["resume"] = resume(data, out)
    results["resume a random sampler"] = resume_a_random_sampler(data)
    results["without the helper"] = without_the_helper(data, out)
    results["warned after prepare"] = warnings_after_prepare(listed)
    results["autotp"] = with_deepspeeds_tensor_parallelism(data)
    results["hugging face"] = hugging_face(data, out)
    (out / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    transformers.Trainer  # noqa: B018  Imported lazily, and wanted before the fork.
    paths = tuple(map(Path, sys.argv[1:]))
    torch.multiprocessing.start_processes(main, paths, nprocs=2, start_method="fork")
