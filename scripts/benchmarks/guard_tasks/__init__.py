"""The tasks of guard.py, by group. A third of each group is kept out of all tuning."""

from dataclasses import replace
from functools import partial

from scripts.benchmarks.guard_tasks import data, networks
from scripts.benchmarks.guard_tasks.networks import cnn, mlp
from scripts.benchmarks.guard_tasks.task import Task

# Package, table, target, and the columns that would give it away or only name the row.
_TABLES = (
    ("modeldata", "concrete", "log compressive_strength"),
    ("modeldata", "mlc_churn", "churn"),
    ("modeldata", "credit_data", "Status"),
    ("modeldata", "cells", "class", ("case",)),
    ("modeldata", "deliveries", "time_to_delivery"),
    ("modeldata", "attrition", "Attrition"),
    ("modeldata", "hpc_data", "class"),
    ("modeldata", "leaf_id_flavia", "species"),
    ("modeldata", "hotel_rates", "log avg_price_per_room", ("arrival_date", "agent", "company")),
    ("modeldata", "Sacramento", "log price", ("zip",)),
    ("modeldata", "wa_churn", "churn"),
    ("modeldata", "stackoverflow", "Salary"),
    ("ISLR", "Caravan", "Purchase"),
    ("ISLR", "College", "log Apps"),
    ("ISLR", "OJ", "Purchase"),
    ("ISLR", "Wage", "logwage", ("wage",)),
    ("AER", "HMDA", "deny"),
    ("AER", "CollegeDistance", "score"),
    ("AER", "SwissLabor", "participation"),
    ("AER", "PSID7682", "log wage", ("id",)),
    ("AER", "NMES1988", "health"),
    ("Ecdat", "Computers", "log price"),
    ("ggplot2", "diamonds", "cut"),
    ("DAAG", "spam7", "yesno"),
    ("carData", "Chile", "vote"),
    ("mosaicData", "SaratogaHouses", "price"),
    ("openintro", "email", "spam", ("time",)),
)
# Five recipes in turn, so that the held-out third has each of them too.
_RECIPES = (
    {"network": mlp(128, 128), "dropout": 0.0},
    {"network": mlp(128, 128), "optimizer": "adam", "lr": 1e-3},
    {"network": mlp(64, 64, norm=True), "dropout": 0.1, "weight_decay": 0.01},
    {"network": mlp(64), "optimizer": "sgd", "lr": 0.02},
    {"network": mlp(128, 64, 64, norm=True), "lr": 3e-3},
)
_TABLE_ROWS, _IMAGE_ROWS = (1000, 600, 4000), (1024, 768, 3200)

TABLES = {
    source[1]: Task(
        partial(data.table, *source),
        rows=_TABLE_ROWS,
        held_out=number % 3 == 2,
        **_RECIPES[number % len(_RECIPES)],
    )
    for number, source in enumerate(_TABLES)
} | {
    "separable": Task(data.blobs, mlp(64, 64), _TABLE_ROWS, dropout=0.0),
    "low_noise": Task(partial(data.friedman, 0.1), mlp(64, 64), _TABLE_ROWS, lr=3e-3),
    "category_codes": Task(
        partial(data.table, "modeldata", "lending_club", "int_rate", ("addr_state",), "sub_grade"),
        networks.Coded,
        _TABLE_ROWS,
        unscaled_columns=1,
        held_out=True,
    ),
}

_image = partial(Task, rows=_IMAGE_ROWS, max_epochs=60)
_one_cycle = _image(data.digits, cnn(), lr=1e-2, dropout=0.3, max_epochs=25, one_cycle=True)
IMAGES_AND_SIGNALS = {
    "digits_mlp": _image(data.digits, mlp(192, 192), dropout=0.0),
    "digits_resnet": _image(data.digits, networks.resnet, lr=3e-3),
    "fashion_cnn": _image(data.fashion, cnn(), optimizer="sgd", lr=0.02, dropout=0.0),
    "noisy_labels": _image(partial(data.fashion, 2, 0.25), mlp(192, 192), lr=1e-3),
    "underfit": _image(data.fashion, mlp(6), optimizer="sgd", lr=0.01, batch_size=128),
    "already_augments": replace(_one_cycle, weight_decay=0.3, shifts_itself=True),
    "fine_tuning": Task(
        data.fashion,
        networks.PretrainedResNet,
        (512, 512, 3000),
        lr=1e-3,
        weight_decay=0.01,
        batch_size=32,
        max_epochs=15,
    ),
    "shift_trap": _image(data.moved_digits, mlp(128)),
    "noise_trap": _image(data.rough_waves, networks.signal_cnn, lr=3e-3),
    "signal_cnn": _image(data.mnist_1d, networks.signal_cnn, lr=5e-3),
    "plain_cnn": _image(data.fashion, cnn(norm=False), held_out=True),
    "transformer": _image(data.fashion, networks.Transformer, lr=4e-3, dropout=0.1, held_out=True),
    "lora": _image(data.digits, networks.lora, lr=3e-3, dropout=0.05, held_out=True),
    "flip_trap": _image(data.mirrored_digits, mlp(192, norm=True), held_out=True),
    "signal_gru": _image(data.mnist_1d, networks.Recurrent, lr=1e-2, held_out=True),
    "forecast": _image(data.wave_forecasts, mlp(128, 128), lr=3e-3),
    "full_fashion": Task(
        data.fashion_in_full,
        mlp(256, 128),
        (50_000, 10_000, 10_000),
        lr=1e-3,
        batch_size=256,
        max_epochs=30,
        held_out=True,
    ),
}

_other = partial(Task, max_epochs=40, lr=5e-3)
TEXT_AND_SEGMENTATION = {
    "artwork_titles": _other(
        partial(data.words, "modeldata", "tate_text", "title", "medium", 6),
        networks.BagOfWords,
        _TABLE_ROWS,
    ),
    "next_letter": _other(data.letters, networks.NextLetter, (512, 512, 2000), dropout=0.0),
    "tweets": _other(
        partial(data.words, "dslabs", "trump_tweets", "text", "source", 3),
        networks.BagOfWords,
        (2000, 1000, 5000),
        dropout=0.1,
        held_out=True,
    ),
    "strokes": _other(data.digits_on_clothes, networks.segmenter, (128, 256, 2000), batch_size=16),
    "garments": _other(
        data.clothes_in_noise, networks.segmenter, (128, 256, 2000), batch_size=16, held_out=True
    ),
}

GROUPS = {
    "tables": TABLES,
    "images and signals": IMAGES_AND_SIGNALS,
    "text and segmentation": TEXT_AND_SEGMENTATION,
}
TASKS = {name: task for tasks in GROUPS.values() for name, task in tasks.items()}
