"""Spares some parameters of a group from its weight decay."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

Group = dict[str, Any]


def biases_and_norms(model: nn.Module) -> set[int]:
    """The ids of the parameters that decay usually leaves alone."""
    return {
        id(parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if "bias" in name
        or _is_norm(layer)
        or (not nn.parameter.is_lazy(parameter) and parameter.ndim < 2)
    }


def _is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) or type(layer).__name__.endswith("Norm")


class DecayExemption:
    """Splits groups in two for the length of each update, and joins them again after it.

    A lasting split would break learning-rate schedulers and checkpoints, which count groups.
    Decaying by hand would have to imitate each optimiser, clipping and gradient scaling.
    """

    def __init__(
        self, optimizer: Optimizer, groups: list[tuple[Group, float]], spared: set[int]
    ) -> None:
        """``groups`` come with the decay that their spared parameters keep ``share`` of."""
        self.share = 1.0
        self._bases = [base for _, base in groups]
        self._optimizer = optimizer
        self._parts = [
            (
                group,
                group["params"],
                [p for p in group["params"] if id(p) not in spared],
                [p for p in group["params"] if id(p) in spared],
            )
            for group, _ in groups
        ]
        self._added: list[Group] = []
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._join),
        ]

    def remove(self) -> None:
        self._join()
        for hook in self._hooks:
            hook.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = kwargs.get("closure")
        if closure is None:
            self._split()
            return None

        # The closure holds the user's training step, which should see the groups it built.
        def closure_then_split() -> Any:
            self._join()
            loss = closure()
            self._split()
            return loss

        return args, kwargs | {"closure": closure_then_split}

    def _split(self) -> None:
        if self._added:
            return
        for (group, _, decayed, spared), base in zip(self._parts, self._bases, strict=True):
            self._added.append(group | {"params": spared, "weight_decay": self.share * base})
            group["params"] = decayed
        self._optimizer.param_groups.extend(self._added)

    def _join(self, *_: Any) -> None:
        if not self._added:
            return
        added = set(map(id, self._added))
        groups = self._optimizer.param_groups
        groups[:] = [group for group in groups if id(group) not in added]
        for group, whole, _decayed, _spared in self._parts:
            group["params"] = whole
        self._added = []
