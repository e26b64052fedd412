"""Dropout for a network that has none, which acts only while a training batch runs."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import layers_by_name
from overfit_lightning.engine.patches import Patches
from overfit_lightning.engine.regularizers.dropout_layers import dropped, is_plain
from overfit_lightning.engine.regularizers.regularizer import Regularizer


class AddedDropout(Regularizer):
    """Drops inputs of the layers named in ``before``. Its strength is the rate."""

    name, highest = "dropout", 1.0

    def __init__(self) -> None:
        super().__init__()
        self.before: tuple[str, ...] = ()
        self._layers: dict[int, nn.Module] = {}

    def attach(self, host: Host, own: dict[str, float]) -> None:
        self.place(host, self.before)

    def place(self, host: Host, before: tuple[str, ...]) -> None:
        layers = layers_by_name(host.model)
        self.before = before
        self._layers = {id(layers[x]): layers[x] for x in before if x in layers}

    def detach(self) -> None:
        super().detach()
        self._layers = {}

    def start_batch(self) -> None:
        self.patches.close()  # a batch that is skipped has no end
        if self.strength and self._layers:
            self._hook(self.patches, self.strength, is_always=False)

    def after_batch(self, host: Host) -> None:
        self.patches.close()

    def switched_on(self, rate: float) -> Patches:
        """Until this is closed, the rate acts in eval mode too."""
        self._hook(hooks := Patches(), rate, is_always=True)
        return hooks

    def _hook(self, hooks: Patches, rate: float, is_always: bool) -> None:
        def drop(layer: nn.Module, arguments: tuple[Any, ...]) -> Any:
            is_on = id(layer) in self._layers and (is_always or layer.training)
            if not (is_on and arguments and isinstance(inputs := arguments[0], Tensor)):
                return None
            return (dropped(inputs, rate, 1 - rate), *arguments[1:]) if is_plain(inputs) else None

        # A global hook, since one on a layer would be copied and pickled with it.
        hooks.enter_context(register_module_forward_pre_hook(drop))
