"""Fitted models that predict as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import lightning.pytorch
import numpy as np
import pytorch_lightning
import torch
from lightning.fabric.utilities import move_data_to_device
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.engine.measure.train_sample import copied
from overfit_lightning.hosts.internals import attached
from overfit_lightning.hosts.namespaces import is_lightnings, overrides
from overfit_lightning.runners import outputs, row_scores
from overfit_lightning.runners.data.columns import in_order
from overfit_lightning.runners.data.conversion import (
    as_array,
    split_item,
)
from overfit_lightning.runners.losses import task_by_loss
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict, estimator_outputs, forward_on_inputs
from overfit_lightning.runners.trial import FAILURES, undone
from overfit_lightning.studies.ensembles import ensemble_file
from overfit_lightning.studies.ensembles.inputs import as_batch, batches_of, made_up_like

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule as _Module
else:
    _Module = nn.Module

Combine = Literal["mean", "vote", "sum"]


class Ensemble(_Module):
    """A LightningModule that gives its members' combined probabilities or values.

    ``Trainer.test`` logs ``test_loss``, ``test_acc`` and ``test_disagreement``, and
    ``Trainer.predict`` gives what calling the ensemble does.

    Args:
        models: Fitted torch modules or scikit-learn estimators. They are put in eval mode.
        combine: The ``"mean"`` of probabilities or values, a ``"vote"``, which gives each class's
            share of the votes, or a ``"sum"`` of values.
        task: ``"multiclass"``, ``"binary"`` (one or several labels) or ``"regression"``. By
            default it follows from the loss that the members' steps compute.
        weights: One for each member.
        offset: Added to a sum.
        classes: The label of each class, for :meth:`predict`.
        columns: The names of the inputs, by which a frame's columns are taken. By default, those
            that the members were fitted with.
        predict: Gives a member's outputs for ``(model, batch)``. By default, ``model(batch[0])``.
    """

    def __new__(cls, models: Any = (), *_: Any, **__: Any) -> "Ensemble":
        if cls is not Ensemble:
            return super().__new__(cls)
        # A Trainer takes only modules of its own namespace, and the members show which that is.
        first = models[0] if isinstance(models, Sequence) and models else None
        is_other = isinstance(first, pytorch_lightning.LightningModule)
        return super().__new__(_OtherNamespaceEnsemble if is_other else _LightningEnsemble)

    def __init__(
        self,
        models: Iterable[Any],
        combine: Combine = "mean",
        *,
        task: TaskKind | None = None,
        weights: Sequence[float] | None = None,
        offset: Any = 0.0,
        classes: Sequence[Any] | None = None,
        columns: Sequence[str] | None = None,
        predict: Predict | None = None,
    ) -> None:
        super().__init__()
        require_choice("combine", combine, "mean", "vote", "sum")
        require_choice("task", task, *outputs.TASKS, None)
        self.models, self.combine, self.member_outputs = _checked(models), combine, predict
        self.networks = nn.ModuleList(x for x in self.models if isinstance(x, nn.Module))
        self.task, self._is_task_given = task or _task_of(self.models, combine), task is not None
        if combine == ("vote" if self.task == "regression" else "sum"):
            raise ValueError(f"combine={combine!r} does not suit a {self.task} task.")
        self.weights = [1.0] * len(self.models) if weights is None else list(map(float, weights))
        if len(self.weights) != len(self.models) or min(self.weights) < 0 or not any(self.weights):
            raise ValueError(f"`weights` must be {len(self.models)} numbers from 0 up, not all 0.")
        self.offset = np.asarray(offset, float).tolist()
        self.classes = _labels_of(self.models, classes)
        if columns is None:
            named = (getattr(x, "feature_names_in_", None) for x in self.networks)
            columns = next(filter(None, named), None)
        self.columns = None if columns is None else list(map(str, columns))
        self.origins = [ensemble_file.Origin() for _ in self.models]
        self.nests_inputs = predict is None
        # A made-up batch, on which saving and loading check the networks.
        self.example: Any = None
        self.eval()

    def __len__(self) -> int:
        return len(self.models)

    @property
    def feature_names_in_(self) -> list[str] | None:
        return self.columns

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        given = named or (inputs[0] if len(inputs) == 1 else inputs)
        batch = given if isinstance(given, Mapping) else as_batch(given, self.nests_inputs)
        return self._combined(self._of_members(batch))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities, or shares of the vote, for an array, frame, tensor or dataset."""
        if self.task == "regression":
            raise ValueError("An ensemble for regression has values only. Call predict.")
        return self.outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """Labels or values, for an array, frame, tensor or dataset."""
        if self.task == "regression":
            return self.outputs(X)
        labels = row_scores.hard_labels(torch.from_numpy(self.outputs(X)), self.task).numpy()
        return np.array(self.classes)[labels] if self.classes else labels

    def outputs(self, X: Any) -> np.ndarray:
        """What calling the ensemble gives. Several inputs go in a tuple or a dict."""
        return self._over_rows(X, self._combined)

    def disagreement(self, X: Any) -> np.ndarray:
        """For each row, the share of members with another label, or the spread of their values."""
        return self._over_rows(X, self._disagreement)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self._combined(self._of_members([batch] if isinstance(batch, Tensor) else batch))

    def save(self, path: str | PathLike[str]) -> None:
        """Write weights and plain values, and no code. Estimators need skops."""
        ensemble_file.save(self, Path(path).expanduser())

    @staticmethod
    def load(
        path: str | PathLike[str], make_model: Any = None, *, predict: Predict | None = None
    ) -> "Ensemble":
        """Read a saved ensemble.

        Args:
            path: The file.
            make_model: The class or function that builds the networks, or a list with one for
                each member. It is given those of a member's saved settings that it takes.
            predict: Needed if the saved ensemble had one.
        """
        return ensemble_file.load(Path(path).expanduser(), make_model, predict, Ensemble)

    def note_example(self, batch: Any) -> None:
        self.example = made_up_like(batch)

    def on_example(self, network: Any) -> list[Tensor] | None:
        """A network's outputs for the made-up batch; ``None`` if it cannot be run on that."""
        found = None
        with suppress(*FAILURES), undone(network), evaluating(network), torch.no_grad():
            home = next(network.parameters(), torch.empty(0)).device
            batch = move_data_to_device(copied(self.example), home)
            found = [self._run(network, batch).float().cpu()]
        return found

    def _score(self, batch: Any, split: str) -> None:
        members, targets = self._of_members(batch), split_item(batch)[1]
        if targets is None:
            raise ValueError("To be scored, a batch must be (inputs, targets) or have 'labels'.")
        combined = self._combined(members)
        if self.classes and not isinstance(self.classes[0], str):
            targets = row_scores.class_indices(as_array(targets), np.array(self.classes))
        scores = {"loss": row_scores.row_losses(combined, targets, self.task)}
        if self.task != "regression":
            scores["acc"] = 1 - row_scores.row_errors(combined, targets, self.task)
        if self.combine != "sum":
            scores["disagreement"] = self._disagreement(members)
        for name, values in scores.items():
            self.log(f"{split}_{name}", values.mean(), batch_size=len(values), sync_dist=True)

    @torch.no_grad()
    def _over_rows(self, X: Any, reduce: Callable[[Tensor], Tensor]) -> np.ndarray:
        parts: list[np.ndarray] = []
        networks = self.networks if len(self.networks) else None
        device = next(self.parameters(), torch.empty(0)).device
        for batch, rows in batches_of(X, self.columns, networks, self.nests_inputs):
            members = self._of_members(move_data_to_device(batch, device), rows)
            if len(missing := members.isnan().nonzero()):
                member, row = missing[0, :2].tolist()
                raise ValueError(
                    f"Member {member} gives NaN for row {sum(map(len, parts)) + row}. The row has "
                    "a missing value, or the member has diverged."
                )
            parts.append(as_array(reduce(members)))
        return np.concatenate(parts)

    def _of_members(self, batch: Any, rows: Any = None) -> Tensor:
        """Members by rows by outputs: probabilities or values."""
        if self.example is None and len(self.networks) and not torch.jit.is_tracing():
            self.note_example(batch)
        each = [
            self._of_network(number, batch)
            if isinstance(model, nn.Module)
            else self._of_estimator(number, split_item(batch)[0] if rows is None else rows)
            for number, model in enumerate(self.models)
        ]
        if len(shapes := {tuple(x.shape[1:]) for x in each}) > 1:
            raise ValueError(f"The members' outputs for a row differ in shape: {sorted(shapes)}.")
        like = next(
            (x for x, m in zip(each, self.models, strict=True) if isinstance(m, nn.Module)), None
        )
        if like is None:  # MPS has no float64
            dtype = torch.float32 if self.device.type == "mps" else torch.float64
            like = torch.empty(0, dtype=dtype, device=self.device)
        return torch.stack([x.to(like.dtype).to(like.device) for x in each])

    def _of_network(self, number: int, batch: Any) -> Tensor:
        model, kind = self.models[number], self.origins[number].kind
        run = partial(self._run, model, batch)
        output, is_linear = (run(), False) if kind else outputs.watch_last_layer(run)
        output = outputs.without_lone_column(torch.atleast_1d(output))
        output = output if output.dtype == torch.float64 else output.float()
        outputs.require_clear_class_axis(output.shape, self.task, self._is_task_given)
        # Outputs that have once been unlike probabilities are logits for good.
        if kind in (None, "probabilities"):
            known = output[~output.reshape(len(output), -1).isnan().any(1)]
            if not len(known):
                return output
            kind = self.origins[number].kind = outputs.output_kind(known, self.task, is_linear)
        assert kind is not None
        return outputs.without_logits(output, self.task, kind)

    def _run(self, model: Any, batch: Any) -> Tensor:
        """A member may scale its inputs in its own transfer hooks."""
        for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
            if is_lightnings(model, "LightningModule") and overrides(model, hook):
                with attached(model, self._trainer):
                    batch = getattr(model, hook)(tree_map_only(Tensor, Tensor.clone, batch), 0)
        return (self.member_outputs or forward_on_inputs)(model, batch)

    def _of_estimator(self, number: int, rows: Any) -> Tensor:
        estimator, columns = self.models[number], self.origins[number].columns
        if isinstance(rows, Tensor) or getattr(rows, "ndim", 2) > 2:
            rows = as_array(rows).reshape(len(rows), -1)
        if columns is not None:
            rows = _safe_indexing(rows, columns, axis=1)
        elif (names := getattr(estimator, "feature_names_in_", None)) is not None:
            rows = in_order(rows, list(names))
        if self.member_outputs is not None:
            return torch.as_tensor(self.member_outputs(estimator, rows))
        classes = np.array(self.classes) if is_classifier(estimator) else None
        output = torch.tensor(estimator_outputs(estimator, rows, classes), dtype=torch.float64)
        is_two_columns = self.task == "binary" and len(self.classes) == 2 == output.shape[-1]
        return output[:, 1] if is_two_columns else outputs.without_lone_column(output)

    def _combined(self, members: Tensor) -> Tensor:
        if self.combine == "vote":
            members = torch.stack([row_scores.as_votes(member, self.task) for member in members])
        if self.combine == "sum":
            total = sum(self.weights) * self._weighted_mean(members)
            return total + members.new_tensor(self.offset)
        return self._weighted_mean(members)

    def _disagreement(self, members: Tensor) -> Tensor:
        if self.combine == "sum":
            raise ValueError("The members of a sum predict different things, so none disagree.")
        combined = self._combined(members)
        if self.task == "regression":
            return row_scores.mean_of_each_row(
                self._weighted_mean((members - combined) ** 2)
            ).sqrt()
        labels = torch.stack([row_scores.hard_labels(member, self.task) for member in members])
        differs = labels != row_scores.hard_labels(combined, self.task)
        return row_scores.mean_of_each_row(self._weighted_mean(differs.to(members.dtype)))

    def _weighted_mean(self, members: Tensor) -> Tensor:
        shares = members.new_tensor(self.weights) / sum(self.weights)
        return (members.movedim(0, -1) * shares).sum(-1)


class _LightningEnsemble(Ensemble, lightning.pytorch.LightningModule):
    pass


class _OtherNamespaceEnsemble(Ensemble, pytorch_lightning.LightningModule):  # type: ignore[misc]
    pass


def _checked(models: Iterable[Any]) -> list[Any]:
    # A fold that failed has no model.
    models = [model for model in models if model is not None]
    others = [x for x in models if not (isinstance(x, nn.Module) or hasattr(x, "predict"))]
    if others or not models:
        found = type(others[0]).__name__ if others else "none"
        raise TypeError(f"An ensemble needs fitted modules or estimators, got {found}.")
    return models


def _task_of(models: list[Any], combine: Combine) -> TaskKind:
    networks = [model for model in models if isinstance(model, nn.Module)]
    if not networks:
        if not is_classifier(models[0]):
            return "regression"
        return "binary" if isinstance(models[0].classes_, list) else "multiclass"
    found = {x.task if isinstance(x, Ensemble) else task_by_loss(x) for x in networks}
    tasks = [task for task in found if task is not None]
    if len(tasks) == 1:
        return tasks[0]
    if combine == "sum":
        return "regression"
    raise ValueError(
        "The members' steps do not show what their outputs mean. Pass task='multiclass', "
        "'binary' or 'regression'."
    )


def _labels_of(models: list[Any], classes: Sequence[Any] | None) -> list[Any]:
    if classes is not None and len(classes):
        return np.asarray(classes).tolist()
    seen = [
        model.classes_ for model in models if isinstance(getattr(model, "classes_", 0), np.ndarray)
    ]
    return np.unique(np.concatenate(seen)).tolist() if seen else []
