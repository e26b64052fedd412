"""The part that applies the policy's remedies at set strengths, with no need of validation."""

from typing import Any

from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine.layers import layers_by_name
from overfit_lightning.engine.part import Part
from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.regularizers.input_edits import InputEdit
from overfit_lightning.engine.regularizers.toolkit import Places, Toolkit

_ROUNDED = 0.9


class FixedSettings(Part):
    def __init__(self, tools: Toolkit, strengths: Strengths, places: Places) -> None:
        self._tools, self._strengths, self._places = tools, strengths, places
        self.regularizers = tools.regularizers

    def check_host(self) -> None:
        tools, places = self._tools, self._places
        if tools.decay:
            self.refuse_hidden_weights("Leave out its three kinds of decay.")
        layers = layers_by_name(self.host.model)
        named = filter(None, (*places.dropout_before, places.first_layer))
        if missing := [name for name in named if name not in layers]:
            raise ValueError(
                f"{self.label}: the model has no layer {listed(missing)}. "
                f"It has {listed(filter(None, layers), most=12)}."
            )
        if places.first_layer and next(layers[places.first_layer].children(), None):
            raise ValueError(f"{self.label}: {places.first_layer} holds several layers. Name one.")

    def start(self) -> None:
        self._tools.place(self.host, self._places)
        acting = self._tools.apply(self.host, self._strengths)
        for name, asked in self._strengths.changed().items():
            if name not in acting.changed():
                hint = " Name layers in `dropout_before` to add some." * (name == "dropout")
                raise ValueError(f"{self.label}: {name} has nothing to act on here.{hint}")
            if (most := getattr(acting, name)) < _ROUNDED * asked:
                self.warn(f"{name} is held to {most:.2g}, the most that an epoch's steps can bear.")

    def introduce(self) -> None:
        for edit in self.regularizers:
            if isinstance(edit, InputEdit) and not edit.has_found_inputs:
                raise ValueError(
                    f"{self.label}: {edit.name} found no inputs to suit it at key={edit.key!r} of "
                    "the training batch. Noise needs floating-point rows, and moves the `grid`."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"own": self._tools.own_rates, **self._tools.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tools.own_rates = state["own"]
        self._tools.load_state_dict(state)
