import pytest
import torch

from shardloader import ShardLoader
from tests.builders import checked_labels

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.trained, self.validated = {}, []

    def training_step(self, batch, _):
        self.trained.setdefault(self.current_epoch, []).extend(checked_labels([batch]))
        return self.layer(batch["image"][:, :1]).mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.validated += checked_labels([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=folder, accelerator="cpu", **quiet, **options)


def test_fit_and_validate_see_every_sample_in_a_new_order(source, tmp_path):
    model, validation = Recorder(), ShardLoader(source, 6, num_workers=1)
    trainer(tmp_path, max_epochs=2).fit(
        model, ShardLoader(source, 4, True, num_workers=1), validation
    )
    trainer(tmp_path).validate(model, validation, verbose=False)
    assert sorted(model.trained[0]) == sorted(model.trained[1]) == [*range(40)]
    assert model.trained[0] != model.trained[1]
    assert model.validated == [*range(40)] * 3


@pytest.mark.parametrize(
    ("name", "done"),
    [("step=3", 12), ("step=10", 40), ("step=14", 56), ("epoch=0", 40)],
    ids=["mid-epoch", "after the last batch", "in the second epoch", "end of epoch"],
)
def test_a_checkpoint_resumes_with_the_very_next_sample(source, tmp_path, name, done):
    def fit(checkpoint=None, callbacks=()):
        model, loader = Recorder(), ShardLoader(source, 4, True, num_workers=1, seed=0)
        trainer(tmp_path, max_epochs=3, callbacks=[*callbacks]).fit(
            model, loader, ckpt_path=checkpoint
        )
        return [(epoch, label) for epoch, labels in model.trained.items() for label in labels]

    saving = lightning.pytorch.callbacks.ModelCheckpoint
    whole = fit(
        callbacks=[
            saving(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
            if name.startswith("step")
            else saving(tmp_path, "{epoch}", save_top_k=-1)
        ]
    )
    assert fit(tmp_path / f"{name}.ckpt") == whole[done:]
