"""All the regularisers of one fit, of which no two may hold one setting."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Protocol

from torch.optim import Optimizer

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.regularizers.added_dropout import AddedDropout
from overfit_lightning.engine.regularizers.batch_edit import BatchEdit
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.dropout import Dropout
from overfit_lightning.engine.regularizers.dropout_sites import (
    DropoutSite,
    find_dropout_sites,
    mean_in_use,
)
from overfit_lightning.engine.regularizers.regularizer import Regularizer
from overfit_lightning.engine.weights import shards


class Owner(Protocol):
    label: str
    regularizers: Sequence[Regularizer]

    def warn(self, message: str) -> None: ...


class RegularizersInForce:
    def __init__(self, host: Host, owners: Sequence[Owner]) -> None:
        self._host = host
        self._owned = [(owner, x) for owner in owners for x in owner.regularizers]
        self._all = [regularizer for _, regularizer in self._owned]
        self.edits = [x for x in self._all if isinstance(x, BatchEdit)]
        self.make_zeros = any(x.makes_zeros for x in self._all)
        self._own: dict[str, float] = {}
        self._sites: list[DropoutSite] = []

    def attach(self) -> None:
        self._sites = find_dropout_sites(self._host.model)
        self._own = {name: x for each in self._all for name, x in each.own.items()}
        for regularizer in self._all:
            regularizer.attach(self._host, self._own)
        self._require_separate_claims()

    def refresh(self) -> None:
        for regularizer in self._all:
            if regularizer.is_stale(self._host):
                with uninterrupted():
                    regularizer.detach()
                    regularizer.attach(self._host, self._own)
                    regularizer.set_strength(regularizer.strength)
                self._require_separate_claims()

    def start_epoch(self) -> None:
        self.refresh()
        for regularizer in self._all:
            regularizer.start_epoch(self._host)

    def start_batch(self) -> None:
        self.refresh()
        for regularizer in self._all:
            regularizer.start_batch()

    def edited(self, batch: Any) -> Any:
        for edit in self.edits:
            if edit.strength:
                batch = edit.edited(batch, edit.strength)
        return batch

    def before_step(self, optimizer: Optimizer) -> None:
        for regularizer in self._all:
            regularizer.before_step(self._host, optimizer)

    def after_batch(self) -> None:
        for regularizer in self._all:
            regularizer.after_batch(self._host)

    def after_first_batch(self) -> None:
        for owner, regularizer in self._owned:
            for warning in regularizer.after_first_batch():
                owner.warn(warning)

    def levels(self) -> dict[str, float]:
        """How regularised the model is now, by whatever means. All ranks must call this."""
        host = self._host
        levels = {} if host.weights_hidden_by else {"weight_norm": shards.weight_norm(host.model)}
        records = {name for x in self._all if isinstance(x, Dropout) for name in x.records}
        if rates := [site.rate for site in self._sites if site.name not in records]:
            levels["dropout"] = mean_in_use(rates)
        elif added := [
            x.strength or 0.0 for x in self._all if isinstance(x, AddedDropout) and x.before
        ]:
            levels["dropout"] = mean_in_use(added)
        groups = (group for optimizer in host.optimizers for group in optimizer.param_groups)
        decays = [float(group["weight_decay"] or 0) for group in groups if "weight_decay" in group]
        added = [x.added for x in self._all if type(x) is Decay]
        if decays or added:
            levels["weight_decay"] = mean_in_use(decays) + mean_in_use(added)
        return levels

    def _require_separate_claims(self) -> None:
        for (first, one), (second, other) in combinations(self._owned, 2):
            if shared := sorted(one.claims() & other.claims()):
                raise ValueError(
                    f"{first.label} and {second.label} would both set {listed(shared)}. Remove "
                    "one, or give each its own part of the model."
                )
