"""Libraries that treat a ShardLoader unlike a DataLoader: it is right, or says so."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler

from shardloader import ShardLoader, for_accelerate
from tests.fixtures.generate import Counting


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_distributed_checkpoint_resumes_a_stateful_sampler(tmp_path, taken):
    first, second, third = (ShardLoader(range(6), 2, sampler=Counting(6)) for _ in range(3))
    batches = iter(first)
    for _ in range(taken):
        next(batches)
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    third.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for loader in (second, third):
        assert torch.cat(list(loader)).tolist() == [*range(2 * taken % 6, 6)]


@pytest.mark.parametrize("users_offset", [None, 10])
def test_monais_engine_reshuffles_unless_the_user_does(users_offset):
    ignite, monai = pytest.importorskip("ignite.engine"), pytest.importorskip("monai")
    data = [{"image": torch.ones(1), "label": torch.ones(1)}] * 4
    sampler, network, epochs = DistributedSampler(data, 1, 0), torch.nn.Linear(1, 1), []
    network.register_forward_pre_hook(lambda *_: epochs.append(sampler.epoch))
    engine = monai.engines.SupervisedTrainer(
        torch.device("cpu"),
        3,
        ShardLoader(data, 4, sampler=sampler),
        network,
        torch.optim.SGD(network.parameters(), 0),
        torch.nn.MSELoss(),
    )
    if users_offset:
        engine.add_event_handler(
            ignite.Events.EPOCH_STARTED,
            lambda: sampler.set_epoch(engine.state.epoch + users_offset),
        )
    engine.run()
    assert epochs == ([11, 12, 13] if users_offset else [0, 2, 3])


@pytest.fixture
def lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("lightning.pytorch")


def test_lightnings_prediction_writer_is_told_of_run(lightning):
    class Echo(lightning.LightningModule):
        def predict_step(self, batch):
            return batch

    class Writer(lightning.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, *_):
            pass

    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[Writer()])
    with pytest.warns(UserWarning, match="batch indices.*shardloader run"):
        trainer.predict(Echo(), ShardLoader(range(4), 2))


def test_lightnings_overfit_batches_is_told_of_run(lightning):
    from lightning.pytorch.demos.boring_classes import BoringModel

    trainer = lightning.Trainer(accelerator="cpu", logger=False, overfit_batches=1, max_epochs=1)
    with pytest.warns(UserWarning, match="shardloader run"), pytest.raises(ValueError):
        trainer.fit(BoringModel(), ShardLoader(torch.ones(4, 32), 2, True))


def test_a_stock_loader_that_accelerate_builds_from_ours_is_right_and_warned_of():
    accelerate = pytest.importorskip("accelerate")
    loader = ShardLoader(range(9), 2, True)
    with pytest.warns(UserWarning, match="Accelerate is building a stock DataLoader"):
        rest = accelerate.skip_first_batches(loader, 2)
    assert [batch.tolist() for batch in rest] == [batch.tolist() for batch in loader][2:]


@pytest.mark.parametrize(("given", "filled"), [("auto", 3), (8, 8)])
def test_deepspeeds_automatic_batch_size_is_filled_in(monkeypatch, given, filled):
    accelerate, key = pytest.importorskip("accelerate"), "train_micro_batch_size_per_gpu"
    config = {key: given, "zero_optimization": {"stage": 1}}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    monkeypatch.setattr(accelerate.Accelerator, "deepspeed_plugin", plugin)
    for_accelerate(accelerate.Accelerator(cpu=True), ShardLoader(range(9), 3))
    assert plugin.deepspeed_config[key] == filled
