"""Measures BatchNorm's statistics for weights that were never trained as they are."""

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.measure.clean_pass import SampleSource
from overfit_lightning.engine.measure.extra_pass import ExtraPass

_ROWS = 512


class NormStatistics:
    def __init__(self, host: Host) -> None:
        self._host, self._extra = host, ExtraPass(host)
        self._sample = SampleSource(host, rows=_ROWS, like_training=True)

    def measure(self, layers: dict[str, _BatchNorm]) -> dict[str, Tensor]:
        """By the names of their buffers. Raises ``NotIsolatedError`` if no pass can be made."""
        steps = self._host.steps
        # A validation step may bring in rows of its own, which must not get into the model.
        step = steps.training_step if steps.has_pure_training_step else steps.validation_step
        self._sample.draw(0)
        with self._extra.isolated():
            for layer in layers.values():
                layer.reset_running_stats()
                layer.training, layer.momentum = True, None
            self._extra.run_steps(self._sample, step)
            return {
                f"{name}.{kind}": getattr(layer, kind).clone()
                for name, layer in layers.items()
                if layer.num_batches_tracked  # the step may not reach every layer
                for kind in ("running_mean", "running_var")
            }
