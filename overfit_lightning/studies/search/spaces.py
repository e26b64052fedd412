"""Proposes the settings of a search: a grid, random draws, or an Optuna sampler's."""

import copy
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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


def proposer_for(
    space: Space, trials: int | None, sampler: Any, seed: int, by_quantiles: bool = False
) -> Proposer:
    """``by_quantiles`` repeats what a sampler proposed for a folder of format 1."""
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
    return _Sampled(grids[0], trials or 0, sampler, seed, by_quantiles)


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
    def __init__(
        self, grid: Params, trials: int, sampler: Any, seed: int, by_quantiles: bool
    ) -> None:
        try:
            import optuna
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("A sampler needs Optuna: pip install optuna.") from error
        if isinstance(sampler, str) and sampler in _SAMPLERS:
            sampler = getattr(optuna.samplers, _SAMPLERS[sampler])
        sampler = sampler(seed=seed) if isinstance(sampler, type) else _copied(sampler)
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise ValueError(f"`sampler` must be 'tpe' or an Optuna sampler, got {sampler!r}.")
        self._optuna, self.count = optuna, trials
        self._axes = {name: self._axis(name, values, by_quantiles) for name, values in grid.items()}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=sampler, study_name="search")
        optuna.logging.set_verbosity(verbosity)
        # A grid's sampler calls this at its end, which Optuna allows only in its own loop.
        vars(self._study)["stop"] = lambda: setattr(self, "_left", 0)
        self._left, self._asked = trials, list[Any]()

    def next_round(self) -> list[Params]:
        distributions = {axis.name: axis.distribution for axis in self._axes.values()}
        self._asked = [self._study.ask(distributions) for _ in range(min(self._left, _ROUND))]
        self._left -= len(self._asked)
        return [
            {name: axis.value_of(trial.params[axis.name]) for name, axis in self._axes.items()}
            for trial in self._asked
        ]

    def tell(self, losses: list[float], finished: list[bool]) -> None:
        for trial, loss, is_finished in zip(self._asked, losses, finished, strict=True):
            if is_finished or math.isinf(loss):
                self._study.tell(trial, loss)
            else:
                self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)

    def _axis(self, name: str, values: Any, by_quantiles: bool) -> "_Axis":
        kinds = self._optuna.distributions
        if _is_optunas(values):
            return _Axis(name, values, _python)
        if isinstance(values, list):
            # Optuna's choices must be plain and distinct, so other values go by their places.
            is_plain = all(isinstance(x, bool | int | float | str | None) for x in values)
            if is_plain and len(set(values)) == len(values):
                return _Axis(name, kinds.CategoricalDistribution(values), _python)
            places = kinds.CategoricalDistribution(tuple(range(len(values))))
            return _Axis(name, places, values.__getitem__)
        family = None if by_quantiles else getattr(getattr(values, "dist", None), "name", None)
        if family == "randint":
            return _Axis(name, kinds.IntDistribution(*map(int, values.support())), _python)
        if family in ("uniform", "loguniform", "reciprocal"):
            ends = map(float, values.support())
            return _Axis(name, kinds.FloatDistribution(*ends, log=family != "uniform"), _python)
        kind = int if hasattr(values, "pmf") else float
        quantiles = kinds.FloatDistribution(1e-9, 1 - 1e-9)
        return _Axis(f"{name} quantile", quantiles, lambda drawn: kind(values.ppf(drawn)))


class _Axis(NamedTuple):
    """One setting, as the sampler sees it."""

    name: str
    distribution: Any
    value_of: Callable[[Any], Any]


def _copied(sampler: Any) -> Any:
    """The user's own stays unused, so that it proposes the same again. Some hold a lock."""
    held = getattr(sampler, "__dict__", {}).values()
    locks = {id(x): threading.Lock() for x in held if isinstance(x, type(threading.Lock()))}
    return copy.deepcopy(sampler, locks)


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
