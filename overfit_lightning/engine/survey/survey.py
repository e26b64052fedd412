"""Asks each question about the model and the data once, when the policy first needs the answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.extra_pass import Scores
from overfit_lightning.engine.measure.step_values import are_classes
from overfit_lightning.engine.measure.validation_sample import ValidationSample
from overfit_lightning.engine.regularizers.batch_edit import items_of, with_items
from overfit_lightning.engine.regularizers.grid import Grid
from overfit_lightning.engine.regularizers.toolkit import Places, Toolkit
from overfit_lightning.engine.survey import neighbours
from overfit_lightning.engine.survey.anatomy import anatomy_of
from overfit_lightning.engine.survey.batches import Rows, rows_of, target_of, training_batches
from overfit_lightning.engine.survey.layout import grid_of

EDITS = ("noise", "shifts", "flips")
# The model ignores a move that costs less than this share of its loss, and of what it has learnt.
_IGNORED = 0.1
_CHANGES_TARGETS = "validation showed that they can change the target"
_UNPROVEN = "validation could not show that they keep the target"


@dataclass
class Findings:
    """The same on every rank.

    Attributes:
        places: ``None`` until the model and the batches have been looked at.
        head: The layer that gives the logits of a classifier.
        is_augmented: The user's own code augments. ``None`` until an edit is first wanted.
        moves_help: Moved copies made the neighbours better predictors.
        safe: The edits that may be used.
        dropped: The reason for each edit that was considered and may not.
    """

    places: Places | None = None
    head: str | None = None
    is_augmented: bool | None = None
    moves_help: bool = False
    safe: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Findings":
        return replace(cls(**state), places=state["places"] and Places(**state["places"]))

    def drop(self, names: tuple[str, ...], reason: str) -> None:
        self.dropped |= {name: reason for name in names if name in self.safe}
        self.safe = [name for name in self.safe if name not in names]

    def allowed(self, strengths: Strengths) -> Strengths:
        return replace(strengths, **{name: 0.0 for name in EDITS if name not in self.safe})


class Survey:
    """Call it on every rank, while the model holds the weights that were validated.

    Args:
        loss_of: The watched loss among the scores of a pass, if it is there.
    """

    def __init__(
        self,
        host: Host,
        sample: ValidationSample,
        tools: Toolkit,
        findings: Findings,
        loss_of: Callable[[Scores], float | None],
    ) -> None:
        self._host, self._sample, self._tools = host, sample, tools
        self._found, self._loss_of = findings, loss_of

    def find_places(self, *, may_add_dropout: bool) -> Places:
        found, host = self._found, self._host
        try:
            anatomy, rows = anatomy_of(host, self._sample), self._rows
        except NotIsolatedError:
            found.places = Places()
            return found.places
        grid = grid_of(rows.inputs) if rows else None
        hidden = anatomy.hidden if may_add_dropout else ()
        places = Places(hidden, anatomy.first, rows.key if rows else 0, grid and tuple(grid))
        found.places, found.head = ranks.of_first_rank(host, (places, anatomy.head))
        return found.places

    def vet(self, name: str, has_other_edits: bool) -> bool:
        """Whether an edit may be used."""
        found = self._found
        if name in found.safe or name in found.dropped or not self._tools.can_act(name):
            return name in found.safe
        try:
            if found.is_augmented is None:
                found.is_augmented = has_other_edits
                if problem := self._problem_with_batches():
                    raise NotIsolatedError(problem)
            problem = self._problem_with_noise() if name == "noise" else self._problem_with(name)
        except NotIsolatedError as error:
            undecided = (x for x in EDITS if self._tools.can_act(x) and x not in found.safe)
            found.dropped = dict.fromkeys(undecided, str(error)) | found.dropped
            return False
        if problem:
            found.dropped[name] = problem
        else:
            found.safe.append(name)
        return not problem

    def rise_under(self, name: str, strength: float) -> float | None:
        """What an edit adds to the validation loss."""
        try:
            edit = partial(getattr(self._tools, name).edited, p=strength)
            plain, edited = self._plain, self._loss_of(self._sample.scores(edit))
        except NotIsolatedError:
            return None
        rise = math.nan if plain is None or edited is None else edited - plain
        return rise if math.isfinite(rise) else None

    @cached_property
    def _rows(self) -> Rows | None:
        rows = rows_of(self._sample)
        return rows if all(ranks.gather(self._host, rows is not None)) else None

    @cached_property
    def _plain(self) -> float | None:
        return self._loss_of(self._sample.scores())

    @cached_property
    def _knowledge(self) -> float:
        """What wrong targets add to the validation loss, or NaN."""
        rows = self._rows
        assert rows is not None

        def with_wrong_targets(batch: Any) -> Any:
            items = items_of(batch)
            # From all over the sample, since a sorted batch may have a single label.
            places = torch.randint(len(rows.inputs), [len(items[rows.key])], device="cpu")
            return with_items(batch, {k: x[places].to(items[k]) for k, x in rows.others.items()})

        plain, wrong = self._plain, self._loss_of(self._sample.scores(with_wrong_targets))
        return math.nan if plain is None or wrong is None else wrong - plain

    @property
    def _grid(self) -> Grid | None:
        places = self._found.places
        return Grid(*places.grid) if places and places.grid else None

    def _problem_with_batches(self) -> str | None:
        host, sample = self._host, self._sample
        if not host.steps.has_pure_training_step:
            return "training_step does more than compute a loss"
        if (rows := self._rows) is None:
            return "the batches are not plain inputs and targets of one shape"
        form, is_random = training_batches(host, sample.extra)
        self._found.is_augmented = self._found.is_augmented or any(ranks.gather(host, is_random))
        if not all(ranks.gather(host, form == rows.form)):
            return "training batches differ in form from validation's"
        return "the inputs are their own targets" if self._knowledge == 0 else None

    def _problem_with_noise(self) -> str | None:
        rows, noise = self._rows, self._tools.noise
        assert noise is not None
        has_room = rows is not None and rows.inputs.is_floating_point() and noise.judge(rows.inputs)
        has_room, noise.spared = ranks.of_first_rank(self._host, (has_room, noise.spared))
        return None if has_room else "the inputs look like codes"

    def _problem_with(self, move: str) -> str | None:
        rows, grid = self._rows, self._grid
        if (
            rows is None
            or grid is None
            or not all(ranks.gather(self._host, grid.holds(rows.inputs)))
        ):
            return _UNPROVEN
        if (target := ranks.of_first_rank(self._host, target_of(rows, grid))) is None:
            return "the batch may hold positions, masks or lengths"
        targets = rows.others[target]
        found = neighbours.outcome(rows.inputs, targets, grid, mirrors=move == "flips")
        found, has_classes = ranks.of_first_rank(self._host, (found, are_classes(targets)))
        if found.hurts and not found.is_harmless:
            return _CHANGES_TARGETS
        self._found.moves_help |= found.helps
        # An image keeps its class under a small shift. Otherwise that has to be shown to help.
        is_natural = move == "shifts" and grid.is_image and has_classes
        if found.helps or (is_natural and found.is_harmless):
            return None
        is_table = rows.inputs.ndim == 2 and not grid.is_image
        return None if has_classes and not is_table and self._ignores(move) else _UNPROVEN

    def _ignores(self, move: str) -> bool:
        loss = abs(self._plain or 0)
        if not self._knowledge > _IGNORED * loss:  # it would ignore anything
            return False
        rise = self.rise_under(move, 1.0)
        return rise is not None and abs(rise) < _IGNORED * min(self._knowledge, loss)
