"""The small fitted networks that the package ships, as JSON beside this file."""

import json
from functools import cache
from pathlib import Path

import numpy as np

# The weights and biases of each layer.
Network = list[tuple[np.ndarray, np.ndarray]]


def path_of(name: str) -> Path:
    return Path(__file__).with_name(f"{name}_weights.json")


@cache
def shipped(name: str) -> Network:
    layers = json.loads(path_of(name).read_text())["layers"]
    return [(np.array(layer["weights"]), np.array(layer["biases"])) for layer in layers]


def output_of(network: Network, features: np.ndarray) -> np.ndarray:
    """One number for each row of features."""
    for weights, biases in network[:-1]:
        features = np.tanh(features @ weights + biases)
    weights, biases = network[-1]
    return (features @ weights + biases)[..., 0]
