"""An ensemble on disk: tensors and plain values, and for estimators skops's format."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.patterns import listed
from overfit_lightning.runners.outputs import OutputKind
from overfit_lightning.runners.sharing import shared_paths, unshare
from overfit_lightning.runners.store.files import load_values, require_format, save_values
from overfit_lightning.runners.store.fitted_state import are_close, fitted_state, load_fitted_state
from overfit_lightning.runners.trial import CPU, attempt

FORMAT_VERSION = 2
_OPTIONS = ("combine", "task", "weights", "offset", "classes", "columns")
# skops leaves these to the caller, since it does not check the indices that they hold.
_ALSO_TRUSTED = {
    "numpy.dtype",
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
}


@dataclass
class Origin:
    """What is known of where a member came from.

    Attributes:
        params: The settings that built it.
        make_model: What they were given to.
        kind: Whether it gives logits, once it has run.
        columns: For a precomputed kernel, those of its training rows.
    """

    params: Mapping[str, Any] = field(default_factory=dict)
    make_model: Any = None
    kind: OutputKind | None = None
    columns: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A lambda would keep the ensemble from being pickled."""
        return vars(self) | {"make_model": None}


def save(ensemble: Any, path: Path) -> None:
    members = zip(ensemble.models, ensemble.origins, strict=True)
    with private_randomness(CPU):
        saved = {
            "format_version": FORMAT_VERSION,
            "options": {name: getattr(ensemble, name) for name in _OPTIONS},
            "members": [_saved_member(ensemble, *member) for member in members],
            "kinds": [origin.kind for origin in ensemble.origins],
            "needs_predict": ensemble.member_outputs is not None,
            "nests_inputs": ensemble.nests_inputs,
            "example": ensemble.example,
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_values(saved, path)


def load(path: Path, make_model: Any, predict: Any, join: Callable[..., Any]) -> Any:
    """``join`` makes the ensemble of its members and options."""
    saved = load_values(path)
    if not (isinstance(saved, dict) and "members" in saved):
        raise ValueError(f"{path} is not a saved ensemble.")
    require_format(saved.get("format_version"), FORMAT_VERSION, path)
    if saved["needs_predict"] and predict is None:
        raise ValueError(f"{path} was saved with a `predict` function. Pass it again.")
    members = saved["members"]
    makers = make_model if isinstance(make_model, list | tuple) else [make_model] * len(members)
    if len(makers) != len(members):
        raise ValueError(f"{path} has {len(members)} members, and `make_model` {len(makers)}.")
    with private_randomness(CPU):
        models = list(map(_loaded_member, members, makers))
    ensemble = join(models, predict=predict, **saved["options"])
    ensemble.example = saved.get("example")
    ensemble.nests_inputs |= saved.get("nests_inputs", False)
    ensemble.origins = [
        Origin(
            x.get("params", {}), maker, kind, np.array(x["columns"]) if x.get("columns") else None
        )
        for x, maker, kind in zip(members, makers, saved["kinds"], strict=True)
    ]
    for member, model in zip(members, models, strict=True):
        if member.get("outputs") and not are_close(member["outputs"], ensemble.on_example(model)):
            cause = "Pass the `make_model` and `predict` that it was made with."
            if lost := listed(member["unsaved"]):
                cause = f"The file could not hold {lost}, so `make_model` must set that."
            raise ValueError(f"A member of {path} does not predict what it did when saved. {cause}")
    return ensemble


def _saved_member(ensemble: Any, model: Any, origin: Origin) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        packed = _skops().dumps(model)
        _trusted_types(packed)  # better refused now than when it is needed
        columns = None if origin.columns is None else origin.columns.tolist()
        return {
            "estimator": torch.frombuffer(bytearray(packed), dtype=torch.uint8),
            "columns": columns,
        }
    settings = {**getattr(model, "hparams", {}), **origin.params}
    settings = {k: x.item() if isinstance(x, np.generic) else x for k, x in settings.items()}
    plain = {name: value for name, value in settings.items() if _is_plain(value)}
    saved: dict[str, Any] = {
        "params": plain,
        "unsaved": sorted(settings.keys() - plain.keys()),
        "layers": _layers(model),
        "state": fitted_state(model),
        "outputs": ensemble.on_example(model),
    }

    def repeats(params: Mapping[str, Any]) -> bool | None:
        make_model = origin.make_model or type(model)
        rebuilt = attempt(_loaded_member, saved | {"params": params}, make_model)
        return (
            None if rebuilt is None else are_close(saved["outputs"], ensemble.on_example(rebuilt))
        )

    if saved["outputs"] is None or repeats(plain):
        return saved
    if origin.make_model and repeats(settings) is False:
        raise ValueError(
            f"A {type(model).__name__} that is built anew and given the saved state predicts "
            "otherwise, so nothing was saved. It depends on something that is no tensor, array or "
            "plain value, such as a fitted scaler. Keep that in buffers."
        )
    if saved["unsaved"]:
        warnings.warn(
            f"The file cannot hold {listed(saved['unsaved'])}. To load it, pass a `make_model` "
            "that sets this itself, as functools.partial does.",
            OverfitWarning,
            stacklevel=2,
        )
    return saved


def _loaded_member(saved: dict[str, Any], make_model: Any) -> Any:
    if "estimator" in saved:
        packed = saved["estimator"].numpy().tobytes()
        return _skops().loads(packed, trusted=_trusted_types(packed))
    if not callable(make_model) or isinstance(make_model, nn.Module):
        raise TypeError(
            f"The file holds no code, so pass what builds a {saved['layers']['']}: "
            f"Ensemble.load(path, {saved['layers']['']})."
        )
    taken = inspect.signature(make_model).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    params = {name: x for name, x in saved["params"].items() if takes_any or name in taken}
    # Loading writes into the model, which must not reach what all builds share.
    unshare(model := make_model(**params), shared_paths(model, make_model(**params)))
    try:
        load_fitted_state(model, saved["state"])
    except (RuntimeError, AttributeError) as error:
        raise ValueError(f"`make_model` builds another network than was saved: {error}") from None
    # Layers without weights, such as activations, would load without complaint.
    if others := [x for x, kind in _layers(model).items() if x and saved["layers"].get(x) != kind]:
        raise ValueError(f"`make_model` builds another network than was saved, at {others[0]}.")
    return model


def _layers(model: nn.Module) -> dict[str, str]:
    return {path: type(layer).__name__ for path, layer in model.named_modules()}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _trusted_types(packed: bytes) -> list[str]:
    names = _skops().get_untrusted_types(data=packed)
    if others := sorted(set(names) - _ALSO_TRUSTED):
        raise ValueError(f"An estimator holds {others[0]}, which cannot be stored without code.")
    return names


def _skops() -> Any:
    try:
        import skops.io
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Stored estimators need skops: pip install skops.") from error
    return skops.io
