"""Five trainings that know nothing of shardloader. Each rank writes its losses to a file.

python -m tests.dataloader.unedited OUT METHOD...

Libraries are imported late, so that a spawned worker loads only the one that it serves.
"""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

WIDTH, EPOCHS = 10_000, 2


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = torch.randn(WIDTH) * np.random.rand() + random.random()
        return {"image": image, "label": torch.tensor([index / 12])}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(WIDTH, 1))
        self.losses, self.workers = [], set()
        self.older = set(multiprocessing.active_children())

    def forward(self, image, label):
        loss = (self.layers(image) - label).square().mean()
        self.losses.append(loss.item().hex())
        self.workers |= {one.name for one in set(multiprocessing.active_children()) - self.older}
        return {"loss": loss}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-5)


def order(data):
    return {"sampler": DistributedSampler(data)} if dist.is_initialized() else {"shuffle": True}


def plain(model, options, out):
    loader, optimizer = DataLoader(Noisy(), 2, **order(Noisy()), **options), sgd(model)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(EPOCHS):
        for batch in loader:
            model(**batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad()


def under_lightning(model, options, out):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return sgd(self)

    lightning.seed_everything(0, workers=True)
    devices = dist.get_world_size() if dist.is_initialized() else 1
    quiet = {"barebones": True, "default_root_dir": out, "accelerator": "cpu"}
    trainer = lightning.Trainer(devices=devices, max_epochs=EPOCHS, limit_train_batches=2, **quiet)
    trainer.fit(Module(), DataLoader(Noisy(), 2, True, **options))


def under_accelerate(model, options, out):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    loader = DataLoader(Noisy(), 2, True, **options)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    for _ in range(EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step(), optimizer.zero_grad()


def under_trainer(model, options, out):
    import transformers

    arguments = transformers.TrainingArguments(
        str(out),
        use_cpu=True,
        per_device_train_batch_size=2,
        num_train_epochs=EPOCHS,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_num_workers=options["num_workers"],
        dataloader_persistent_workers=options["persistent_workers"],
    )
    collate = torch.utils.data.default_collate
    transformers.Trainer(model, arguments, collate, train_dataset=Noisy()).train()


def under_monai(model, options, out):
    import monai

    monai.utils.set_determinism(0)
    noise = monai.transforms.RandGaussianNoised("image", prob=0.7)
    data = monai.data.Dataset(Noisy(), noise)
    monai.engines.SupervisedTrainer(
        torch.device("cpu"),
        EPOCHS,
        monai.data.DataLoader(data, batch_size=2, **order(data), **options),
        model,
        sgd(model),
        lambda result, _: result["loss"],
        prepare_batch=lambda batch, *_, **__: (batch["image"], None, (batch["label"],), {}),
        decollate=False,
    ).run()


TRAININGS = [plain, under_lightning, under_accelerate, under_trainer, under_monai]


def main(out, *methods):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    results = {}
    for method in methods:
        torch.multiprocessing.set_start_method(method, force=True)
        forks = method == "fork"  # A spawned worker takes seconds to start, so there is one.
        options = {"num_workers": 1 + forks, "persistent_workers": not forks}
        # Importing a framework in a spawned worker is slow, so only a lone rank does that.
        for train in [plain] if dist.is_initialized() and not forks else TRAININGS:
            torch.manual_seed(0)
            train(model := Model(), options, out)
            found = {"losses": model.losses, "afterwards": torch.rand(()).item()}
            results[f"{train.__name__}, {method}"] = {**found, "workers": sorted(model.workers)}
    Path(out, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
