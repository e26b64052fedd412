import re

import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

import overfit_lightning as ol
from tests.support.tiny import Net, fit


def events(folder):
    return EventAccumulator(str(folder), {"tensors": 0, "images": 0, "scalars": 0}).Reload()


def test_everything_reaches_tensorboard():
    monitor, logger, module = ol.GapMonitor(), TensorBoardLogger("."), Net()
    schedulers = ol.DropoutScheduler({0: 0.0, 2: 0.1}), ol.WeightDecayScheduler({1: 0.03})
    fit(module, monitor, *schedulers, logger=logger, max_epochs=30)
    log = events(logger.log_dir)

    def values(tag):
        assert [e.step for e in log.Scalars(tag)] == [e.step for e in log.Scalars("val_loss")]
        return pytest.approx([event.value for event in log.Scalars(tag)], abs=1e-6)

    assert monitor.history.train == values("curves/loss/train_clean")
    assert monitor.history.val == values("curves/loss/val")
    assert monitor.history.gap == values("gap/loss")
    assert monitor.histories["val_acc"].relative_gap == values("relative_gap/acc")
    assert values("regularization/dropout") == [0, 0] + [0.1] * 28
    assert values("regularization/weight_decay") == [0.01] + [0.03] * 29
    norm = sum(parameter.square().sum() for parameter in module.parameters()).sqrt().item()
    assert log.Scalars("regularization/weight_norm")[-1].value == pytest.approx(norm)

    texts = [e.tensor_proto.string_val[0] for e in log.Tensors("diagnosis/verdict/text_summary")]
    verdicts = [re.search(rb"Verdict: (\w+)", text)[1].decode() for text in texts]
    assert (verdicts[0], verdicts[-1]) == ("too_short", monitor.diagnosis.verdict)
    assert len(verdicts) < 15
    assert len(log.Images("diagnosis/curves")) == 1

    [layout] = log.Tensors("custom_scalars__config__")
    charts = Layout.FromString(layout.tensor_proto.string_val[0]).category[0].chart
    [pattern] = next(chart.multiline.tag for chart in charts if chart.title == "loss")
    on_chart = {tag for tag in log.Tags()["scalars"] if re.match(pattern, tag)}
    assert on_chart == {"curves/loss/train_clean", "curves/loss/val"}


def test_the_pass_writes_nothing_to_the_modules_loggers():
    class Logging(Net):
        def validation_step(self, batch, batch_idx):
            self.logger.experiment.add_scalar("direct", len(batch[0]))
            self.trainer.logger.log_metrics({"indirect": len(batch[0])})
            self.writer.add_scalar("own", len(batch[0]))
            super().validation_step(batch, batch_idx)

    module, monitor, logger = Logging(), ol.GapMonitor(), TensorBoardLogger(".")
    with SummaryWriter("own") as module.writer:
        fit(module, monitor, logger=logger, num_sanity_val_steps=0)
    assert monitor.history.train_source == "clean"
    for folder, tag in [(logger.log_dir, "direct"), (logger.log_dir, "indirect"), ("own", "own")]:
        assert [event.value for event in events(folder).Scalars(tag)] == [12] * 8


def test_figure_marks_the_best_epoch_and_keeps_names_as_text():
    history = ol.History([3, 2, 1], [3, 2.5, 4], epochs=[1, 3, 5], name=r"$\broken{$")
    figure = ol.plot_history(history)
    figure.savefig("curves.png")
    [marker] = [line for line in figure.axes[0].lines if line.get_label().startswith("best")]
    assert marker.get_xydata().tolist() == [[3, 2.5]]
