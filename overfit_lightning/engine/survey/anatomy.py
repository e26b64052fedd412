"""Which layers take the inputs, which are hidden and which gives the logits."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_leaves

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import has_compiled_layers, layers_by_name
from overfit_lightning.engine.measure.calls import floating_tensors, outermost_calls
from overfit_lightning.engine.measure.step_values import are_classes
from overfit_lightning.engine.measure.validation_sample import ValidationSample
from overfit_lightning.engine.regularizers.dropout_layers import is_plain

# A narrower input is a bottleneck, such as an adapter's, where each value counts.
_LEAST_WIDTH = 16
_SQUASHES: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    torch.sigmoid,
    *(partial(each, dim=axis) for each in (torch.softmax, torch.log_softmax) for axis in (1, -1)),
)


class Anatomy(NamedTuple):
    """The names of layers that train.

    Attributes:
        first: The linear layer that the inputs meet first, if they meet one first.
        hidden: Those that take hidden activations, and can have dropout put before them.
        head: A classifier's layer whose outputs are the network's, but for a softmax or the like.
    """

    first: str | None = None
    hidden: tuple[str, ...] = ()
    head: str | None = None


class _Call(NamedTuple):
    layer: nn.Module
    takes_batch: bool


def anatomy_of(host: Host, sample: ValidationSample) -> Anatomy:
    calls: list[_Call] = []
    outputs: dict[str, Any] = {}

    def validation_step(batch: Any, index: int, loader: int) -> None:
        outputs["batch"] = [x for x in tree_leaves(batch) if isinstance(x, Tensor) and is_plain(x)]
        given = {_place_of(x) for x in tree_leaves(batch)} - {None}

        def note(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            calls.append(_Call(layer, bool(arguments) and _place_of(arguments[0]) in given))
            outputs["layer"] = output.clone() if isinstance(output, Tensor) else None

        def note_network(_path: str, _keywords: dict[str, Any], output: Any) -> None:
            outputs["network"] = [x.clone() for x in floating_tensors(output)]

        with (
            calls_of_weighted_layers(host, note),
            outermost_calls(host.model, lambda *_: None, note_network),
        ):
            host.steps.validation_step(batch, index, loader)

    with host.steps.undistributed():
        sample.visit(validation_step, batches=1)
    names = {layer: name for name, layer in layers_by_name(host.model).items()}
    calls = [x for x in calls if x.layer in names]
    mixing = [x for x in calls if not isinstance(x.layer, nn.Embedding | nn.EmbeddingBag)]
    if not mixing:
        return Anatomy()
    first, last = mixing[0].layer, calls[-1].layer
    on_inputs = {first, *(x.layer for x in mixing if x.takes_batch)}
    hidden = [
        names[layer]
        for layer in dict.fromkeys(x.layer for x in mixing)
        if layer not in on_inputs and _trains(layer) and _width(layer, last) >= _LEAST_WIDTH
    ]
    is_head = _is_scalable(host.model, last) and Counter(x.layer for x in calls)[last] == 1
    is_head = is_head and _decides(outputs["layer"], outputs.get("network", []))
    return Anatomy(
        names[first] if isinstance(first, nn.Linear) and _trains(first) else None,
        # A hook would have the model compiled again whenever it comes and goes.
        () if has_compiled_layers(host.model) else tuple(hidden),
        names[last] if is_head and _are_for_classes(outputs["layer"], outputs["batch"]) else None,
    )


@contextmanager
def calls_of_weighted_layers(
    host: Host, note: Callable[[nn.Module, tuple[Any, ...], Any], None]
) -> Iterator[None]:
    """Report each call of a layer that has a matrix of its own, even in compiled code."""

    def hook(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        has_matrix = any(x.ndim > 1 for x in layer.parameters(recurse=False))
        is_norm = isinstance(layer, _NormBase | nn.LayerNorm)
        is_container = next(layer.children(), None) is not None
        if isinstance(layer, nn.Linear | _ConvNd) or (has_matrix and not (is_norm or is_container)):
            note(layer, arguments, output)

    is_eager = not has_compiled_layers(host.model)
    with (
        torch.compiler.set_stance("default" if is_eager else "force_eager"),
        register_module_forward_hook(hook),
    ):
        yield


def _place_of(value: Any) -> int | None:
    is_stored = isinstance(value, Tensor) and is_plain(value)
    return value.untyped_storage().data_ptr() if is_stored else None


def _trains(layer: nn.Module) -> bool:
    return any(x.requires_grad and x.ndim > 1 for x in layer.parameters(recurse=False))


def _width(layer: nn.Module, last: nn.Module) -> int:
    """Dropout does little between convolutions, whose neighbouring values stand in for it."""
    if isinstance(layer, _ConvNd):
        return layer.in_channels if layer is last else 0
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def _is_scalable(model: nn.Module, layer: nn.Module) -> bool:
    """Whether it has only a weight and a bias of its own, which both train."""
    own = dict(layer.named_parameters())
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    is_simple = isinstance(layer, nn.Linear | _ConvNd) and own.keys() - {"bias"} == {"weight"}
    return is_simple and all(x.requires_grad and uses[id(x)] == 1 for x in own.values())


def _decides(logits: Tensor | None, outputs: list[Tensor]) -> bool:
    """Whether scaling these would leave the network's choice of class as it is."""
    if logits is None or logits.ndim < 2 or not is_plain(logits):
        return False
    return any(
        torch.allclose(squash(logits.float()).flatten(), output.float().flatten(), 1e-2, 1e-4)
        for output in outputs
        if is_plain(output) and output.numel() == logits.numel()
        for squash in _SQUASHES
    )


def _are_for_classes(logits: Tensor, batch: list[Tensor]) -> bool:
    """Whether the batch has labels, and no real numbers that these could be predicting."""
    targets = [x for x in batch if x.numel() == logits.numel()]
    return all(map(are_classes, targets)) and any(map(are_classes, batch))
