"""An ensemble on disk: tensors and plain values, and for estimators skops's format."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.runners.files import load_values, require_format, save_values
from overfit_lightning.runners.fitted_state import fitted_state, load_fitted_state

FORMAT_VERSION = 1
_OPTIONS = ("combine", "task", "weights", "offset", "classes")
# skops leaves these to the caller, since it does not check the indices that they hold.
_ALSO_TRUSTED = {
    "numpy.dtype",
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
}


def save(ensemble: Any, path: Path) -> None:
    saved = {
        "format_version": FORMAT_VERSION,
        "options": {name: getattr(ensemble, name) for name in _OPTIONS},
        "members": list(map(_saved_member, ensemble.models, ensemble.member_params)),
        "kinds": ensemble.member_kinds,
        "needs_predict": ensemble.member_outputs is not None,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_values(saved, path)


def load(path: Path, make_model: Any, predict: Any) -> tuple[list[Any], dict[str, Any], Any, Any]:
    """The members, the ensemble's options, and each member's settings and kind of output."""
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
    with private_randomness(torch.device("cpu")):
        models = list(map(_loaded_member, members, makers))
    return models, saved["options"], [x.get("params", {}) for x in members], saved["kinds"]


def _saved_member(model: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        packed = _skops().dumps(model)
        _trusted_types(packed)  # better refused now than when it is needed
        return {"estimator": torch.frombuffer(bytearray(packed), dtype=torch.uint8)}
    settings = {**getattr(model, "hparams", {}), **params}
    settings = {k: x.item() if isinstance(x, np.generic) else x for k, x in settings.items()}
    return {
        "params": {name: value for name, value in settings.items() if _is_plain(value)},
        "layers": _layers(model),
        "state": fitted_state(model),
    }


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
    model = make_model(**{k: x for k, x in saved["params"].items() if takes_any or k in taken})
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
