"""The remedies that one policy, or one set of fixed settings, has to work with."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.patterns import Selection
from overfit_lightning.engine.regularizers.added_dropout import AddedDropout
from overfit_lightning.engine.regularizers.batch_edit import Key
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.dropout import Dropout
from overfit_lightning.engine.regularizers.grid import Grid
from overfit_lightning.engine.regularizers.input_edits import Moves, ScaledNoise
from overfit_lightning.engine.regularizers.layer_decay import EmbeddingDecay, Sparsity
from overfit_lightning.engine.regularizers.parameter_groups import GroupChoice
from overfit_lightning.engine.regularizers.regularizer import Regularizer

_MAX_SHARE_PER_STEP = 0.03


@dataclass(frozen=True)
class Places:
    """Where the remedies act. The attributes are as the arguments of ``FixedRegularizer``."""

    dropout_before: tuple[str, ...] = ()
    first_layer: str | None = None
    key: Key = 0
    grid: tuple[int, ...] | None = None


@dataclass
class Toolkit:
    """A remedy that is ``None`` has been switched off."""

    dropout: Dropout | None = None
    decay: Decay | None = None
    added_dropout: AddedDropout | None = None
    sparsity: Sparsity | None = None
    embedding_decay: EmbeddingDecay | None = None
    noise: ScaledNoise | None = None
    shifts: Moves | None = None
    flips: Moves | None = None

    @classmethod
    def of(cls, names: Container[str], selection: Selection) -> "Toolkit":
        """With the remedies of these names. ``selection`` is of the model's dropout layers."""
        every: dict[str, Any] = {
            "dropout": Dropout(selection, "least", is_optional=selection.is_default),
            "decay": (decay := Decay(GroupChoice())),
            "added_dropout": AddedDropout(),
            "sparsity": Sparsity(decay),
            "embedding_decay": EmbeddingDecay(decay),
            "noise": ScaledNoise(),
            "shifts": Moves("shifts", mirrors=False),
            "flips": Moves("flips", mirrors=True),
        }
        return cls(**{name: remedy for name, remedy in every.items() if name in names})

    @property
    def regularizers(self) -> list[Regularizer]:
        return [x for x in vars(self).values() if x is not None]

    @property
    def own_rates(self) -> dict[str, float]:
        """Those that the model was built with, which a resumed fit may find changed."""
        return dict(self.dropout.own if self.dropout else {})

    @own_rates.setter
    def own_rates(self, rates: dict[str, float]) -> None:
        if self.dropout:
            self.dropout.own = dict(rates)

    @property
    def has_own_dropout(self) -> bool:
        return bool(self.dropout and self.dropout.claims())

    @property
    def dropout_rate(self) -> float | None:
        """``None`` if there is no dropout to set."""
        if self.dropout and self.has_own_dropout:
            return self.dropout.typical_rate
        added = self.added_dropout
        return added.strength or 0.0 if added and added.before else None

    def can_act(self, name: str) -> bool:
        remedy = getattr(self, name)
        if isinstance(remedy, Moves):
            return remedy.grid is not None and (remedy.grid.is_image or remedy is not self.flips)
        return remedy.has_weights if isinstance(remedy, Decay) else remedy is not None

    def place(self, host: Host, places: Places) -> None:
        if self.added_dropout:
            self.added_dropout.place(host, places.dropout_before)
        if self.sparsity:
            self.sparsity.place(host, places.first_layer)
        for edit in filter(None, (self.noise, self.shifts, self.flips)):
            edit.key = places.key
        for moves in filter(None, (self.shifts, self.flips)):
            moves.grid = Grid(*places.grid) if places.grid else None

    def apply(self, host: Host, strengths: Strengths) -> Strengths:
        """Gives the strengths as they act: within their ceilings, and 0 with nothing to act on."""
        if self.dropout:
            self.dropout.own_share = strengths.own_dropout
            self.dropout.set_strength(strengths.dropout)
        if self.added_dropout:
            self.added_dropout.set_strength(strengths.dropout)
        steps, acting = host.run_length().steps_per_pass, dict[str, float]()
        for name in ("decay", "sparsity", "embedding_decay", "noise", "shifts", "flips"):
            strength, remedy = getattr(strengths, name), getattr(self, name)
            if isinstance(remedy, Decay):
                remedy.set_strength(min(strength / steps, _MAX_SHARE_PER_STEP))
                strength = min(strength, steps * min(remedy.greatest_share, _MAX_SHARE_PER_STEP))
            elif remedy:
                remedy.set_strength(strength)
            acting[name] = strength if self.can_act(name) else 0.0
        if self.dropout_rate is None:
            acting["dropout"] = 0.0
        if not any(self.own_rates.values()):
            acting["own_dropout"] = 1.0
        return replace(strengths, **acting)

    @contextmanager
    def dropout_at(self, rate: float) -> Iterator[float]:
        """For a pass that begins with ``switch_dropout_on``. Gives the rate that came of it."""
        if (own := self.dropout) and self.has_own_dropout:
            strength = own.strength
            try:
                own.set_strength(rate if rate > own.typical_rate else strength)
                yield own.typical_rate or rate
            finally:
                own.set_strength(strength)
        else:
            assert self.added_dropout is not None
            with self.added_dropout.switched_on(rate):
                yield rate

    def switch_dropout_on(self, model: nn.Module) -> None:
        if self.dropout and self.has_own_dropout:
            self.dropout.switch_on(model)

    def state_dict(self) -> dict[str, Any]:
        decays = {name: x for name, x in vars(self).items() if isinstance(x, Decay)}
        states = {name: x.state_dict() for name, x in decays.items()}
        return states | {"spared": self.noise and self.noise.spared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, remedy in vars(self).items():
            if isinstance(remedy, Decay) and state.get(name):
                remedy.load_state_dict(state[name])
        if self.noise:
            self.noise.spared = state.get("spared")
