"""Proposes the settings of a search: a grid, random draws, or an Optuna sampler's."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from sklearn.model_selection import ParameterGrid, ParameterSampler

from overfit_lightning.curves.arguments import require_count

Space = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Params = dict[str, Any]

# A sampler learns between rounds. Fixed, so that what it proposes does not depend on n_jobs.
_ROUND = 4
_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler"}


class Proposer(Protocol):
    count: int

    def next_round(self) -> list[Params]:
        """Settings to try together; none when the search is over."""

    def tell(self, losses: list[float], finished: list[bool]) -> None:
        """The mean loss of each setting of the round, and whether it ran every fold."""


def proposer_for(space: Space, trials: int | None, sampler: Any, seed: int) -> Proposer:
    grids = [_checked(grid) for grid in (space if isinstance(space, list | tuple) else [space])]
    if trials is not None:
        require_count("trials", trials)
    values = [values for grid in grids for values in grid.values()]
    if sampler is None and any(map(_is_optunas, values)):
        sampler = "tpe"
    if trials is None and (sampler is not None or not all(isinstance(x, list) for x in values)):
        raise ValueError("A sampler or a distribution needs `trials=`, the settings to try.")
    if sampler is None:
        return _AllAtOnce(grids, trials, seed)
    if len(grids) != 1:
        raise ValueError("A sampler takes one dict of settings, not a list of them.")
    return _Sampled(grids[0], trials or 0, sampler, seed)


class _AllAtOnce:
    def __init__(self, grids: list[Params], trials: int | None, seed: int) -> None:
        self._order = list(dict.fromkeys(name for grid in grids for name in grid))
        self._settings: Any
        sizes = [
            math.prod(len(x) if isinstance(x, list) else math.inf for x in grid.values())
            for grid in grids
        ]
        if trials is None or trials >= sum(sizes):
            self._settings, self.count = ParameterGrid(grids), int(sum(sizes))
        else:
            self._settings, self.count = ParameterSampler(grids, trials, random_state=seed), trials

    def next_round(self) -> list[Params]:
        settings, self._settings = self._settings, []
        return [{x: _python(own[x]) for x in self._order if x in own} for own in settings]

    def tell(self, losses: list[float], finished: list[bool]) -> None: ...


class _Sampled:
    def __init__(self, grid: Params, trials: int, sampler: Any, seed: int) -> None:
        try:
            import optuna
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("A sampler needs Optuna: pip install optuna.") from error
        if isinstance(sampler, str) and sampler in _SAMPLERS:
            sampler = getattr(optuna.samplers, _SAMPLERS[sampler])
        sampler = sampler(seed=seed) if isinstance(sampler, type) else copy.deepcopy(sampler)
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise ValueError(f"`sampler` must be 'tpe' or an Optuna sampler, got {sampler!r}.")
        self._optuna, self._grid, self.count = optuna, grid, trials
        self._distributions = {name: self._distribution(values) for name, values in grid.items()}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=sampler, study_name="search")
        optuna.logging.set_verbosity(verbosity)
        self._left, self._asked = trials, list[Any]()

    def next_round(self) -> list[Params]:
        self._asked = [self._study.ask(self._distributions) for _ in range(min(self._left, _ROUND))]
        self._left -= len(self._asked)
        return [{x: self._value(x, trial.params[x]) for x in self._grid} for trial in self._asked]

    def tell(self, losses: list[float], finished: list[bool]) -> None:
        for trial, loss, is_finished in zip(self._asked, losses, finished, strict=True):
            if is_finished or math.isinf(loss):
                self._study.tell(trial, loss)
            else:
                self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)

    def _distribution(self, values: Any) -> Any:
        distributions = self._optuna.distributions
        if isinstance(values, list):
            # By position, since Optuna's choices must be plain values.
            return distributions.CategoricalDistribution(range(len(values)))
        # One of SciPy's is sampled through its quantiles.
        return values if _is_optunas(values) else distributions.FloatDistribution(1e-9, 1 - 1e-9)

    def _value(self, name: str, drawn: Any) -> Any:
        values = self._grid[name]
        if isinstance(values, list):
            return values[drawn]
        if _is_optunas(values):
            return drawn
        return (int if hasattr(values, "pmf") else float)(values.ppf(drawn))


def _checked(grid: Any) -> Params:
    if not isinstance(grid, Mapping) or not grid:
        raise TypeError(f"The settings must be a dict such as {{'lr': [0.01, 0.1]}}, got {grid!r}.")
    checked = {}
    for name, values in grid.items():
        if hasattr(values, "rvs") or _is_optunas(values):
            checked[name] = values
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            checked[name] = list(map(_python, values))
        else:
            raise TypeError(
                f"The values to try for {name!r} must be a list that is not empty, or a "
                f"distribution, got {values!r}."
            )
    return checked


def _python(value: Any) -> Any:
    """Layers refuse NumPy's integers, and checkpoints its floats."""
    return value.item() if isinstance(value, np.generic) else value


def _is_optunas(values: Any) -> bool:
    return type(values).__module__.startswith("optuna.")
