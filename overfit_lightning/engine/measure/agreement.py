"""Lets the ranks fail together, where one alone would leave the others waiting."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed

from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.patches import Patches

T = TypeVar("T")

_COLLECTIVES = (
    *("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast"),
    *("broadcast_object_list", "gather", "gather_object", "reduce"),
)


class _FailedElsewhere(BaseException):
    pass


def on_all_ranks(host: Host, failure: str, work: Callable[[], T]) -> T:
    """Do the work here, and raise ``NotIsolatedError`` on every rank if it failed on any."""
    problem = None
    try:
        with Patches() as patches:
            for name in _COLLECTIVES if host.world_size > 1 else ():
                checked = partial(_if_all_are_well, host, getattr(torch.distributed, name))
                patches.replace(torch.distributed, name, checked)
            result = work()
    except _FailedElsewhere as error:
        raise NotIsolatedError(str(error)) from None
    except NotIsolatedError as error:
        problem = f"{failure}: {error}"
    except Exception as error:
        problem = f"{failure} ({type(error).__name__}: {error})"
    if problem := _first_problem(host, problem):
        raise NotIsolatedError(problem)
    return result


def _if_all_are_well(host: Host, collective: Callable[..., T], *args: Any, **options: Any) -> T:
    """A rank that has failed is reporting that, and would never join this call."""
    if problem := _first_problem(host, None):
        raise _FailedElsewhere(problem)
    return collective(*args, **options)


def _first_problem(host: Host, own: str | None) -> str | None:
    return next(filter(None, ranks.gather(host, own)), None)
