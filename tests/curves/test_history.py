import math

import numpy as np
import pytest
import torch

import overfit_lightning as ol
from overfit_lightning.curves import names


def test_takes_arrays_tensors_and_missing_values():
    history = ol.History([1, None, 0.5], torch.tensor([1.0, 0.5, 0.5]), epochs=np.array([2, 4, 6]))
    assert (history.best_index, history.best_epoch, history.best_value) == (1, 4, 0.5)
    assert history.gap == pytest.approx([0, math.nan, 0], nan_ok=True)
    assert ol.History.from_dict(history.to_dict()) == history


def test_relative_gap_is_bounded_and_signed():
    assert ol.History([0, 1, 2, -4], [0, 2, 1, -2]).relative_gap == [0, 0.5, -0.5, 0.5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train": [1], "val": [1, 2]}, "`train` has 1 values and `val` has 2"),
        ({"val": [[1, 2]]}, "`val` must be a flat sequence"),
        ({"val": [1], "mode": "up"}, "`mode`"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(ValueError, match=message):
        ol.History(**fields)


@pytest.mark.parametrize(
    ("mode", "keys"),
    [
        ("min", "val_loss val/dice_loss top1_error valRMSE val_cross_entropy gap/acc val_wer"),
        (
            "max",
            "val_acc val/acc5 val_F1 val_MulticlassAUROC mIoU val_mAP val_acc/dataloader_idx_1",
        ),
        (None, "val_score val_elbo neg_mse val_accumulated hp_metric"),
    ],
)
def test_direction_from_names(mode, keys):
    assert {key: names.infer_mode(key) for key in keys.split()} == dict.fromkeys(keys.split(), mode)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("val_acc val_kl_loss val_loss train_loss", "val_loss"),
        ("val_mse val_total_loss val_kl_loss", "val_total_loss"),
        ("val_loss/dataloader_idx_1 val_loss/dataloader_idx_0", "val_loss/dataloader_idx_0"),
        ("loss val_loss", "val_loss"),
        ("val_mse val_mae", "val_mse val_mae"),
        ("val_acc train_loss", ""),
    ],
)
def test_loss_from_names(keys, expected):
    assert names.validation_losses(keys.split()) == expected.split()
