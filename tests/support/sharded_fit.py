"""Fits with sharded weights, which must go as the same fit under DDP does. Runs on each rank."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.tiny import Resumable, dataset, make_trainer


class Plain(Resumable):
    def __init__(self):
        super().__init__()
        self.net[1] = torch.nn.LayerNorm(16)  # DDP shares BatchNorm's buffers, and FSDP does not


class Sharded(Plain):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            # The root's own weights stay gathered after a forward, and the others do not.
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def loaders():
    return DataLoader(dataset(32), 4), DataLoader(dataset(24, seed=1), 4)


def outcome(module, strategy, *others, ckpt_path=None):
    monitor, regularizer, _, stopper = callbacks = ol.guard()
    penalties = ol.WeightPenalty(1e-3, 1e-3, 1e-3), ol.WeightPenalty(0, 0, 1e-3, exact_zeros=True)
    trainer = make_trainer(
        *callbacks, *penalties, *others, strategy=strategy, devices=2, max_epochs=6
    )
    trainer.fit(module, *loaders(), ckpt_path=ckpt_path)
    assert stopper.best_epoch < 5, "the last weights are the best, so restoring would not show"
    state = module.state_dict().items()
    return trainer, {
        "weights": {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in state},
        "curves": [monitor.history.train, monitor.history.val],
        "moves": regularizer.moves,
        "best": [stopper.best_epoch, stopper.best_score],
    }


def compare_with_ddp():
    reference, expected = outcome(Plain(), "ddp")
    for in_shards in (True, False):

        def strategy(in_shards=in_shards):
            return ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_shards)

        saver = ModelCheckpoint(f"saved-{in_shards}", "{epoch}", every_n_epochs=5)
        trainer, whole = outcome(Sharded(), strategy(), saver)
        norms = [x.callback_metrics["regularization/weight_norm"] for x in (trainer, reference)]
        assert_close(*norms, rtol=1e-3, atol=0)
        assert_close(whole, expected, rtol=1e-3, atol=1e-4)
        [tested] = trainer.test(dataloaders=loaders()[1], verbose=False)
        assert_close(
            trainer.strategy.reduce(torch.tensor(tested["test_loss"])).item(),
            whole["best"][1],
            rtol=1e-5,
            atol=0,
        )
        _, resumed = outcome(Sharded(), strategy(), ckpt_path=f"{saver.dirpath}/epoch=4.ckpt")
        assert_close(resumed, whole)
