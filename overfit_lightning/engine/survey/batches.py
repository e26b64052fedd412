"""What is in the batches: inputs, targets, and any randomness that training adds to them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.measure.agreement import on_all_ranks
from overfit_lightning.engine.measure.extra_pass import Batch, ExtraPass
from overfit_lightning.engine.measure.train_sample import one_batch_twice
from overfit_lightning.engine.measure.validation_sample import ValidationSample
from overfit_lightning.engine.regularizers.batch_edit import Key, guess_key, items_of
from overfit_lightning.engine.regularizers.dropout_layers import is_plain
from overfit_lightning.engine.regularizers.grid import Grid
from overfit_lightning.engine.survey.anatomy import calls_of_weighted_layers
from overfit_lightning.engine.weights.samples import same_values

_ROWS, _LEAST_ROWS, _MAX_VALUES = 512, 32, 2**24
Form = dict[Any, tuple[tuple[int, ...], torch.dtype] | None]


@dataclass(frozen=True)
class Rows:
    """Some of validation, on the CPU. ``others`` are the batches' other tensors, by key."""

    key: Key
    inputs: Tensor
    others: dict[Key, Tensor]
    form: Form


def rows_of(sample: ValidationSample) -> Rows | None:
    """``None`` unless every batch has inputs and other tensors, all by row and of one form."""
    seen: list[dict[Key, Tensor]] = []
    forms: list[Form] = []

    def collect(batch: Any, _index: int, _loader: int) -> None:
        forms.append(form_of(batch))
        items = {key: x for key, x in items_of(batch).items() if forms[-1].get(key)}
        if items and (held := sum(x.numel() for each in seen for x in each.values())) < _MAX_VALUES:
            row = sum(x[0].numel() for x in items.values())
            room = max((_MAX_VALUES - held) // max(row, 1), _LEAST_ROWS)
            # One large batch may be sorted too.
            step = max(len(next(iter(items.values()))) // min(room, _ROWS), 1)
            seen.append({key: x[::step].to("cpu", copy=True) for key, x in items.items()})

    sample.visit(collect)
    if not seen or any(form != forms[0] for form in forms) or not all(forms[0].values()):
        return None
    columns = {key: torch.cat([x[key] for x in seen]) for key in seen[0]}
    if len(set(map(len, columns.values()))) > 1 or (key := guess_key(columns)) is None:
        return None
    others = {name: x[: 2 * _ROWS] for name, x in columns.items() if name != key}
    inputs = columns[key][: 2 * _ROWS]
    is_usable = others and inputs.ndim > 1 and len(inputs) >= _LEAST_ROWS
    return Rows(key, inputs, others, forms[0]) if is_usable else None


def target_of(rows: Rows, grid: Grid) -> Key | None:
    """The one tensor beside the inputs, if it is no map of them. Images may have numbers too."""

    def are_numbers(values: Tensor) -> bool:
        is_whole = values.ndim == 1 and not values.is_floating_point()
        return grid.is_image and is_whole and len(values.unique()) == len(values)

    keys = [key for key, x in rows.others.items() if not are_numbers(x)]
    if len(keys) != 1:
        return None
    target, sides = rows.others[keys[0]], {grid.height, grid.width, grid.height * grid.width} - {1}
    return None if target.ndim > 2 or target[0].numel() in sides else keys[0]


def form_of(batch: Any) -> Form:
    """Each item's shape and type, or ``None`` for what is no tensor. File names do not count."""
    return {
        key: (tuple(x.shape[1:]), x.dtype)
        if isinstance(x, Tensor) and is_plain(x) and x.ndim and len(x)
        else None
        for key, x in items_of(batch).items()
        if not all(isinstance(leaf, str) for leaf in tree_leaves(x))
    }


class _SeenError(BaseException):
    """Ends a step, past any handler in the user's code."""


def training_batches(host: Host, extra: ExtraPass) -> tuple[Form, bool]:
    """Their form, and whether the same rows reach the network differently each time."""
    forms: list[Form] = []
    reached: list[list[Tensor]] = []

    def note(_layer: Any, arguments: tuple[Any, ...], _output: Any) -> None:
        reached.append([x for x in tree_leaves(arguments) if isinstance(x, Tensor)])
        raise _SeenError

    def training_step(batch: Any, index: int, loader: int) -> None:
        forms.append(form_of(batch))
        try:
            with calls_of_weighted_layers(host, note):
                host.steps.training_step(batch, index, loader)
        except _SeenError:
            return

    with private_randomness(host.device):
        twice = on_all_ranks(host, "training could not be read", lambda: one_batch_twice(host))
    with extra.isolated():
        host.steps.pretend_to_train()
        extra.run_steps((Batch(data, seed=at) for at, data in enumerate(twice)), training_step)
    return forms[0], len(reached) == 2 and not all(map(same_values, *reached))
