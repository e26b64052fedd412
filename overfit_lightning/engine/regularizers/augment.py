"""The user's own transform of training batches."""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.regularizers.batch_edit import BatchEdit, Key, rows_chosen, with_items


class Transform(BatchEdit):
    """Applies it to the inputs or, with ``whole_batch``, to all of the batch."""

    def __init__(
        self,
        label: str,
        transform: Callable[[Any], Any],
        key: Key | None,
        whole_batch: bool = False,
    ) -> None:
        super().__init__(label, key)
        self._transform, self._whole_batch = transform, whole_batch

    def attach(self, host: Host, own: dict[str, float]) -> None:
        if isinstance(self._transform, nn.Module):
            self._transform.to(host.device)

    def edited(self, batch: Any, p: float) -> Any:
        if self._whole_batch:
            if p < 1 and torch.rand(()) >= p:
                return batch
            edited = self._transform(apply_to_collection(batch, Tensor, Tensor.clone))
            if edited is None:
                raise ValueError("Augment's transform returned None. Return the batch.")
            return edited
        key, inputs = self._inputs(batch)
        edited = self._transform(inputs.clone())
        if not isinstance(edited, Tensor) or edited.shape[:1] != inputs.shape[:1]:
            got = tuple(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise ValueError(f"Augment's transform must return {len(inputs)} rows, got {got}.")
        if p < 1:
            if edited.shape != inputs.shape:
                raise ValueError(
                    f"With p < 1 Augment mixes rows of both kinds, but the transform turned "
                    f"{tuple(inputs.shape)} into {tuple(edited.shape)}."
                )
            edited = torch.where(rows_chosen(inputs, p), edited, inputs)
        return with_items(batch, {key: edited})
