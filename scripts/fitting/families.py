"""Families of ordinary training runs. Each method of ``Tasks`` in FAMILIES draws one run."""

import copy
import math
from functools import cache

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

from overfit_lightning.demo.sources import load_idx_folder, load_mnist5k
from scripts.fitting.training import Run, outputs_for, split, standardised, train_epoch

FAMILIES = (
    *("long_smooth", "cnn", "transformer", "regression", "step", "cosine"),
    *("reduce_on_plateau", "fine_tuning", "double_descent", "slow_start"),
)


class Tasks:
    """Draws one run of each family. ``rows`` picks the data and ``rng`` everything else."""

    def __init__(self, fashion_folder, rows, rng):
        self.fashion_folder, self.rows, self.rng = fashion_folder, rows, rng
        self.pick = lambda *options: rng.choice(options)

    def long_smooth(self):
        source = self.rows.choice(["images", "table", "cancer"])
        splits = {
            "images": lambda: self.images([300, 600], 7),
            "table": self.table,
            "cancer": self.cancer,
        }[source]()
        model = self.mlp(splits, self.pick(16, 32, 64), self.pick(1, 2), dropout=0.0)
        optimizer = torch.optim.Adam(model.parameters(), self.between(2e-4, 4e-3))
        return Run(model, splits, optimizer, 1000, batch_size=self.pick(256, 4096))

    def cnn(self):
        splits = self.images([400, 800, 1500], 14)
        width, norm = self.pick(8, 16), self.pick(nn.BatchNorm2d, nn.Identity)
        model = nn.Sequential(
            *(nn.Conv2d(1, width, 3), norm(width), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, stride=2), norm(2 * width), nn.ReLU()),
            *(nn.Flatten(), nn.Dropout(self.pick(0, 0.2, 0.5)), nn.Linear(50 * width, 10)),
        )
        schedule = self.pick("const", "cosine", "step")
        return Run(model, splits, self.optimizer(model), self.pick(30, 50, 80), schedule=schedule)

    def transformer(self):
        splits = self.images([400, 800, 1200], 14)
        model = RowTransformer(self.pick(16, 32), self.pick(0, 0.1))
        optimizer = torch.optim.AdamW(model.parameters(), self.between(7e-4, 8e-3))
        schedule = self.pick("const", "cosine", "linear")
        return Run(model, splits, optimizer, self.pick(40, 60, 80), 64, schedule, warmup=0.1)

    def regression(self):
        splits = self.table()
        model = self.mlp(splits, self.pick(32, 64, 128), self.pick(1, 2, 3), self.pick(0, 0, 0.1))
        optimizer = torch.optim.AdamW(model.parameters(), self.between(3e-4, 1e-2))
        return Run(model, splits, optimizer, self.pick(100, 200, 300))

    def step(self):
        return self.scheduled("step")

    def cosine(self):
        return self.scheduled("cosine")

    def reduce_on_plateau(self):
        return self.scheduled("plateau")

    def fine_tuning(self):
        splits = self.images([200, 500, 1000, 2000], 14)
        model = copy.deepcopy(pretrained(self.fashion_folder))
        optimizer = torch.optim.AdamW(model.parameters(), self.between(3e-4, 3e-3))
        schedule = self.pick("const", "linear")
        return Run(model, splits, optimizer, self.pick(10, 15, 20, 30), 16, schedule)

    def double_descent(self):
        # Features on two scales are learnt, and overfitted, at two different times.
        rows, fast, slow = 200, self.rows.choice([60, 100]), self.rows.choice([5, 10, 20])
        scale = torch.cat([torch.ones(fast), torch.full([slow], self.rows.uniform(0.08, 0.2))])
        signal = torch.cat([torch.randn(fast) / fast**0.5, torch.randn(slow) / slow**0.5])
        signal[fast:] *= self.rows.uniform(0.6, 1.3)
        latent = torch.randn(rows + 1000, fast + slow)
        targets = latent @ signal + self.rows.uniform(0.3, 0.7) * torch.randn(len(latent))
        splits = split(latent * scale, targets[:, None], rows, 500)
        model = nn.Linear(fast + slow, 1)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), self.between(0.02, 0.07))
        return Run(model, splits, optimizer, self.pick(200, 300, 500), self.pick(50, 100))

    def slow_start(self):
        splits = self.images([600, 1200], 7)
        model = self.mlp(splits, 48, self.pick(2, 3, 3), 0.0, nn.Sigmoid)
        optimizer = torch.optim.SGD(model.parameters(), self.between(0.05, 0.4), momentum=0.9)
        return Run(model, splits, optimizer, self.pick(150, 250), warmup=self.pick(0, 0.1))

    def scheduled(self, schedule):
        tabular = self.rows.random() < 0.3
        splits = self.table() if tabular else self.images([1500, 3000], 7)
        model = self.mlp(splits, self.pick(24, 48, 96), self.pick(1, 2), self.pick(0, 0.1, 0.3))
        optimizer = self.optimizer(model, boost=1 if tabular else 3, decay=self.pick(1e-4, 2e-3))
        return Run(model, splits, optimizer, self.pick(60, 90, 120), schedule=schedule)

    def between(self, low, high):
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def optimizer(self, model, boost=1, decay=1e-4):
        if self.rng.random() < 0.5:
            rate = boost * self.between(0.005, 0.05)
            return torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)
        rate = boost * self.between(5e-4, 5e-3)
        return torch.optim.Adam(model.parameters(), rate, weight_decay=decay)

    def mlp(self, splits, width, depth, dropout, activation=nn.ReLU):
        layers, size = [nn.Flatten()], splits[0][0][0].numel()
        for _ in range(depth):
            layers += [nn.Linear(size, width), activation(), nn.Dropout(dropout)]
            size = width
        return nn.Sequential(*layers, nn.Linear(size, outputs_for(splits)))

    def images(self, sizes, side):
        source = self.rows.choice([load_mnist5k(), fashion(self.fashion_folder)[1]])
        pixels = F.adaptive_avg_pool2d(source.pixels, side)
        splits = split(pixels, source.labels, self.rows.choice(sizes), self.rows.choice([300, 800]))
        labels = splits[0][1]
        flipped = torch.rand(len(labels)) < self.rows.choice([0, 0, 0.15])
        labels[flipped] = torch.randint(10, [int(flipped.sum())])
        return splits

    def table(self):
        seed, noise = self.rows.randrange(2**31), self.rows.choice([0.3, 1.0, 2.5])
        if self.rows.random() < 0.25:
            (inputs, targets), rows, held = datasets.load_diabetes(return_X_y=True), 242, 100
        else:
            inputs, targets = datasets.make_friedman1(2400, noise=noise, random_state=seed)
            rows, held = self.rows.choice([200, 500, 1200]), 400
        return split(standardised(inputs), standardised(targets[:, None]), rows, held)

    def cancer(self):
        inputs, targets = datasets.load_breast_cancer(return_X_y=True)
        return split(standardised(inputs), torch.tensor(targets), 269, 150)


class RowTransformer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.embed, self.head = nn.Linear(28, width), nn.Linear(width, 10)
        self.position = nn.Parameter(0.1 * torch.randn(7, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, images):
        tokens = self.embed(images.reshape(-1, 7, 28)) + self.position
        return self.head(self.encoder(tokens).mean(1))


fashion = cache(load_idx_folder)


@cache
def pretrained(fashion_folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        source = fashion(fashion_folder)[0]
        pixels, labels = F.avg_pool2d(source.pixels[:8000], 2), source.labels[:8000]
        model = nn.Sequential(
            *(nn.Flatten(), nn.Linear(196, 256), nn.LayerNorm(256), nn.GELU()),
            *(nn.Linear(256, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10)),
        )
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for _ in range(3):
            train_epoch(model, optimizer, pixels, labels, 64)
        model[-1].reset_parameters()
    return model
