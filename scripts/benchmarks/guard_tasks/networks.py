"""The tasks' networks. Each takes a dropout rate, or ``None`` to have no dropout layers."""

import copy
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from scripts.benchmarks.guard_tasks.data import fashion_for_pretraining


def drop(rate):
    return [] if rate is None else [nn.Dropout(rate)]


def mlp(*widths, norm=False):
    def build(dropout, inputs, outputs):
        network = nn.Sequential(nn.Flatten())
        for before, after in pairwise([inputs.numel(), *widths]):
            norms = [nn.BatchNorm1d(after)] * norm
            network.extend([nn.Linear(before, after), *norms, nn.ReLU(), *drop(dropout)])
        return network.append(nn.Linear(widths[-1], outputs))

    return build


def cnn(norm=True):
    def build(dropout, inputs, outputs):
        return nn.Sequential(
            *(nn.Conv2d(1, 12, 3), *[nn.BatchNorm2d(12)] * norm, nn.ReLU()),
            *(nn.Conv2d(12, 24, 3, stride=2), *[nn.BatchNorm2d(24)] * norm, nn.ReLU()),
            *(nn.Flatten(), *drop(dropout), nn.Linear(600, 64), nn.ReLU()),
            *(*drop(dropout), nn.Linear(64, outputs)),
        )

    return build


def resnet(dropout, inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), Residual(8, 16)),
        *(nn.Flatten(), *drop(dropout), nn.Linear(256, outputs)),
    )


def signal_cnn(dropout, inputs, outputs):
    return nn.Sequential(
        *(nn.Conv1d(1, 24, 5, 2, 2), nn.ReLU(), nn.Conv1d(24, 24, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), *drop(dropout), nn.Linear(6 * inputs[-1], outputs)),
    )


def segmenter(dropout, inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU()),
        *(*drop(dropout), nn.ConvTranspose2d(32, outputs, 4, 2, 1)),
    )


class Recurrent(nn.Module):
    """Reads a signal five values at a time."""

    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.cell = nn.GRU(5, 48, batch_first=True)
        self.head = nn.Sequential(*drop(dropout), nn.Linear(48, outputs))

    def forward(self, signals):
        return self.head(self.cell(signals.reshape(len(signals), -1, 5))[0][:, -1])


class Coded(nn.Module):
    """A table whose first column holds the codes of a category."""

    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.embed = nn.Embedding(64, 8)
        self.body = mlp(64, 64)(dropout, torch.Size([inputs[0] + 7]), outputs)

    def forward(self, rows):
        return self.body(torch.cat([self.embed(rows[:, 0].long()), rows[:, 1:]], 1))


class BagOfWords(nn.Module):
    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.embed = nn.Embedding(2000, 32, padding_idx=0)
        self.head = mlp(32)(dropout, torch.Size([32]), outputs)

    def forward(self, tokens):
        return self.head(self.embed(tokens).sum(1) / (tokens > 0).sum(1, True).clamp(min=1))


class NextLetter(nn.Module):
    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(outputs, 16), *drop(dropout))
        self.context = nn.Conv1d(16, 128, 4)
        self.head = nn.Sequential(nn.ReLU(), *drop(dropout), nn.Conv1d(128, outputs, 1))

    def forward(self, letters):
        return self.head(self.context(F.pad(self.embed(letters).mT, (3, 0))))


class LowRank(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, base, dropout):
        super().__init__()
        self.base, up = base.requires_grad_(False), nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(up.weight)
        self.adapter = nn.Sequential(*drop(dropout), nn.Linear(base.in_features, 8, False), up)

    def forward(self, x):
        return self.base(x) + 2 * self.adapter(x)


def lora(dropout, inputs, outputs):
    body = copy.deepcopy(pretrained_mlp())[:-1]
    layers = (LowRank(x, dropout) if isinstance(x, nn.Linear) else x for x in body)
    return nn.Sequential(*layers, nn.Linear(128, outputs))


@cache
def pretrained_mlp():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images, labels = fashion_for_pretraining()
        network = mlp(256, 128)(None, images.shape[1:], 10)
        optimizer = torch.optim.Adam(network.parameters())
        for rows in torch.randint(len(labels), (1500, 64)):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
    return network


class Transformer(nn.Module):
    """Reads a 14 by 14 image as seven tokens of two rows."""

    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.embed, self.head = nn.Linear(28, 32), nn.Linear(32, outputs)
        self.position = nn.Parameter(0.1 * torch.randn(7, 32))
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)

    def forward(self, images):
        return self.head(
            self.encoder(self.embed(images.reshape(-1, 7, 28)) + self.position).mean(1)
        )


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class PretrainedResNet(nn.Module):
    """The first three blocks of an ImageNet ResNet-18, under a new head."""

    def __init__(self, dropout, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Residual(64, 64), Residual(64, 64))
        self.layer2 = nn.Sequential(Residual(64, 128))
        self.load_state_dict({name: imagenet_weights()[name] for name in self.state_dict()})
        self.head = nn.Sequential(nn.Flatten(), *drop(dropout), nn.Linear(512, outputs))

    def forward(self, images):
        x = F.relu(self.bn1(self.conv1(((images - 0.45) / 0.23).expand(-1, 3, -1, -1))))
        return self.head(self.layer2(self.layer1(F.max_pool2d(x, 3, 2, 1))))


@cache
def imagenet_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
