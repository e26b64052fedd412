"""Puts the options that every study takes into each one's signature and help."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from overfit_lightning.runners.job_runner import JobRunner

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SHARED = [x for x in inspect.signature(JobRunner).parameters.values() if x.kind is x.KEYWORD_ONLY]
# What scikit-learn and Lightning call them.
_SYNONYMS = {
    **dict.fromkeys(("scoring", "metric"), "monitor="),
    "random_state": "seed=",
    "verbose": "progress=",
    "n_estimators": "members=",
    "n_iter": "trials=",
    "max_epochs": "trainer={'max_epochs': ...}",
    "callbacks": "trainer={'callbacks': ...}",
}


def with_study_options(study: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that hands its ``**options`` to ``JobRunner``."""
    signature = inspect.signature(study)
    own = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    signature = signature.replace(parameters=[*own, *_SHARED])

    @functools.wraps(study)
    def checked(*arguments: Any, **options: Any) -> Result:
        for name in options.keys() - signature.parameters.keys():
            close = difflib.get_close_matches(name, signature.parameters, 1)
            meant = _SYNONYMS.get(name, f"{close[0]}=" if close else "")
            is_known = meant.partition("=")[0] in signature.parameters
            advice = f" Did you mean {meant}?" if is_known else ""
            raise TypeError(f"{study.__name__}() has no option {name!r}.{advice}")
        return study(*arguments, **options)

    vars(checked)["__signature__"] = signature
    shared = inspect.cleandoc(JobRunner.__doc__ or "").partition("\n    trainer:")[2]
    checked.__doc__ = f"{inspect.cleandoc(study.__doc__ or '')}\n    trainer:{shared}"
    return checked
