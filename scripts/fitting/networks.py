"""Turns fitted torch networks into the form that the package ships."""

import json

import torch
from torch import nn

from overfit_lightning.curves.networks import path_of


def new_network(features, hidden, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, 1))


@torch.no_grad()
def merged(members, mean, spread, offset=0.0):
    """One network on plain features for the mean of members that read standardised ones."""
    inner = torch.cat([x[0].weight for x in members]).T / spread[:, None]
    inner_biases = torch.cat([x[0].bias for x in members]) - mean @ inner
    outer = torch.cat([x[2].weight.T for x in members]) / len(members)
    outer_bias = sum(x[2].bias for x in members) / len(members) + offset
    layers = ((inner, inner_biases), (outer, outer_bias))
    return [tuple(x.double().numpy().round(4) for x in layer) for layer in layers]


def write(name, network):
    layers = [{"weights": x.tolist(), "biases": y.tolist()} for x, y in network]
    text = json.dumps({"written_by": f"scripts/fitting/{name}.py", "layers": layers})
    path_of(name).write_text(text.replace("], ", "],\n") + "\n")
