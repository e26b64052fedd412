"""Passing values between the processes of a distributed fit."""

from typing import TypeVar

from torch.distributed.distributed_c10d import all_gather_object

from overfit_lightning.engine.host import Host

T = TypeVar("T")


def gather(host: Host, value: T) -> list[T]:
    """Every rank's value, in rank order. All ranks must call this together."""
    values = [value] * host.world_size
    if host.world_size > 1:
        all_gather_object(values, value)
    return values


def of_first_rank(host: Host, value: T) -> T:
    return gather(host, value)[0]


def pooled(reports: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """The mean of each named value over the ranks that report it, weighted by their rows."""
    means = {}
    for name in dict.fromkeys(name for values, _ in reports for name in values):
        pairs = [(values[name], max(rows, 1)) for values, rows in reports if name in values]
        if all(value == pairs[0][0] for value, _ in pairs):
            means[name] = pairs[0][0]
        else:
            means[name] = sum(value * rows for value, rows in pairs) / sum(n for _, n in pairs)
    return means


def rows_behind(reports: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """The rows that each of the ``pooled`` values covers, if it is a sum.

    A sum that is the same on all ranks has been synchronised, and covers the rows of all.
    """
    rows = pooled([(dict.fromkeys(values, count), count) for values, count in reports])
    for name in rows:
        if all(values.get(name) == reports[0][0].get(name) for values, _ in reports):
            rows[name] = sum(count for _, count in reports)
    return rows
