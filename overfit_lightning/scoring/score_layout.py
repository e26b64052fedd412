"""Reads a classifier's scores and their labels, in the shapes that users have them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.scoring.arrays import (
    Floats,
    Integers,
    are_probabilities,
    as_array,
    as_numbers,
    log_of,
    look_like_probabilities,
)

Task = Literal["binary", "multilabel", "multiclass"]
Kind = Literal["probabilities", "logits"]


class CannotTuneError(ValueError):
    """The arguments make sense, but these rows leave nothing to tune."""


@dataclass(frozen=True)
class ScoreLayout:
    """What the scores given for tuning meant, so that new ones are read in the same way.

    Attributes:
        classes: The label of each column of scores.
        positive: In a binary task, the index of the positive class.
        columns: How many scores a row had.
    """

    task: Task
    kind: Kind
    classes: list[Any]
    positive: int
    columns: int

    @property
    def default_threshold(self) -> float:
        return 0.5 if self.kind == "probabilities" else 0.0

    @property
    def tuned_classes(self) -> list[Any]:
        return [self.classes[self.positive]] if self.task == "binary" else self.classes

    def read(self, y_score: Any) -> Floats:
        """Rows by ``tuned_classes``. Multiclass probabilities become their logarithms."""
        names = list(getattr(y_score, "columns", ()))
        scores = _as_matrix(y_score[self.classes] if set(names) == set(self.classes) else y_score)
        if scores.shape[1] != self.columns:
            raise ValueError(
                f"`y_score` must have {self.columns} column(s), as it had for tuning, and has "
                f"shape {as_array(y_score).shape}."
            )
        are_logits = self.kind == "logits"
        if not are_logits and scores.size and not are_probabilities(scores):
            raise ValueError("`y_score` must hold probabilities, and has values outside 0 to 1.")
        if self.task == "multiclass":
            return scores if are_logits else log_of(scores)
        if self.task == "binary" and self.columns == 2:
            chosen = scores[:, [self.positive]]
            return chosen - scores[:, [1 - self.positive]] if are_logits else chosen
        return scores


def read_labelled(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    classes: Any = None,
    task: Task | None = None,
    kind: Kind | None = None,
) -> tuple[ScoreLayout, Integers, Floats]:
    """The layout, the targets and the scores.

    Targets are a column of class indices in a multiclass task. Otherwise they are 0 or 1, and
    shaped like the scores.
    """
    require_choice("task", task, "binary", "multilabel", "multiclass", None)
    require_choice("kind", kind, "probabilities", "logits", None)
    labels, scores = as_array(y_true), _as_matrix(y_score)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape not in (scores.shape, scores.shape[:1]) or not scores.size:
        raise ValueError(
            "`y_true` must have a label for each row of `y_score`, or a 0 or 1 for each score. "
            f"Their shapes are {labels.shape} and {as_array(y_score).shape}."
        )
    if missing := np.count_nonzero(pd.isna(labels)):
        raise ValueError(f"`y_true` has {missing} missing labels. Leave those rows out.")
    if (labels == labels[0]).all():
        raise CannotTuneError(f"All {len(labels)} rows of `y_true` have the same label.")
    columns = scores.shape[1]
    names = None if classes is None else as_array(classes).tolist()
    if labels.ndim == 2:
        names = _column_names(y_true, labels, names)
        is_one_hot = task != "multilabel" and (labels.sum(1) == 1).all()
        codes = labels.argmax(1) if is_one_hot else labels.astype(np.intp)
    else:
        names, codes = _encoded(labels, names, columns)
    found: Task = "multilabel" if codes.ndim == 2 else "multiclass" if columns > 2 else "binary"
    if task not in (None, found):
        raise ValueError(f"`task` is {task!r}, but the labels and scores are those of {found!r}.")
    if pos_label is not None and (found != "binary" or pos_label not in names):
        raise ValueError(f"`pos_label` must be one of two classes, got {pos_label!r} for {names}.")
    positive = 1 if pos_label is None else names.index(pos_label)
    sum_to_one = found != "multilabel" and columns > 1
    looks_so = look_like_probabilities(scores, sum_to_one)
    kind = kind or ("probabilities" if looks_so else "logits")
    layout = ScoreLayout(found, kind, names, positive, columns)
    scores = layout.read(y_score)
    targets = (codes == positive).astype(np.intp) if found == "binary" else codes
    targets = targets.reshape(len(scores), -1)
    if columns == 1 and pos_label is None and isinstance(names[1], str):
        _require_right_way_round(targets[:, 0], scores[:, 0], names)
    return layout, targets, scores


def _as_matrix(y_score: Any) -> Floats:
    scores = as_numbers("y_score", y_score)
    if scores.ndim > 2:
        raise ValueError(f"`y_score` must be rows, or rows by classes, got shape {scores.shape}.")
    return scores if scores.ndim == 2 else scores.reshape(-1, 1)


def _column_names(y_true: Any, labels: NDArray[Any], names: list[Any] | None) -> list[Any]:
    if not np.isin(labels, (0, 1)).all():
        raise ValueError("A `y_true` with several columns must hold only 0 and 1.")
    names = names or list(getattr(y_true, "columns", range(labels.shape[1])))
    _require_one_name_each(names, labels.shape[1])
    return names


def _encoded(
    labels: NDArray[Any], names: list[Any] | None, columns: int
) -> tuple[list[Any], Integers]:
    codes, uniques = pd.factorize(labels, sort=True)
    seen, count = uniques.tolist(), max(columns, 2)
    if names is None:
        if len(seen) != count and not set(seen) <= set(range(count)):
            raise ValueError(
                f"`y_score` is for {count} classes, and `y_true` has {len(seen)}: {seen[:8]}. "
                "Give a column of scores for each class, and name them with classes=."
            )
        names = seen if len(seen) == count else list(range(count))
    _require_one_name_each(names, count)
    index = {name: at for at, name in enumerate(names)}
    if strays := [label for label in seen if label not in index]:
        raise ValueError(f"`y_true` has labels that are not in `classes`: {strays[:8]}.")
    return names, np.array([index[label] for label in seen], dtype=np.intp)[codes]


def _require_one_name_each(names: list[Any], count: int) -> None:
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"`classes` must be {count} distinct labels, got {names[:8]}.")


def _require_right_way_round(targets: Integers, scores: Floats, names: list[Any]) -> None:
    """The alphabet makes "legit" the positive class, though the scores are surely for "fraud"."""
    standard_errors = 4
    if (
        np.ptp(scores)
        and np.corrcoef(targets, scores)[0, 1] < -standard_errors / len(scores) ** 0.5
    ):
        raise ValueError(
            f"The positive class would be {names[1]!r}, but the scores are higher for "
            f"{names[0]!r}. Say which class they are for with pos_label=."
        )
