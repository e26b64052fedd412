"""Two made-up runs, and the same numbers in the layouts that loggers write."""

import json
import warnings
from pathlib import Path

import overfit_lightning as ol

TRAIN = [round(0.05 + 0.7**epoch, 6) for epoch in range(20)]
VAL = [round(0.3 + 0.6**epoch + 0.0301237 * epoch, 6) for epoch in range(20)]
FALLING = [round(0.1 + 0.92**epoch, 6) for epoch in range(20)]
BEST = VAL.index(min(VAL))


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def table(header="epoch,loss,val_loss", row="{e},{t},{v}", train=TRAIN, val=VAL, first=0):
    """``row`` may use the epoch e, its last step s, and the training and validation losses."""
    pairs = enumerate(zip(train, val, strict=False), first)
    rows = [row.format(e=e, s=10 * e + 9, t=t, v=v) for e, (t, v) in pairs]
    return "".join(f"{line}\n" for line in [header] * bool(header) + rows)


def trainer_state(*closing, indent=2):
    log = []
    for epoch, (train, val) in enumerate(zip(TRAIN, VAL, strict=True), 1):
        log.append({"epoch": epoch - 0.5, "loss": train + 0.01, "step": 10 * epoch - 5})
        log.append({"epoch": epoch, "loss": train - 0.01, "step": 10 * epoch})
        log.append({"epoch": epoch, "eval_loss": val, "eval_runtime": 1.5, "step": 10 * epoch})
    log.append({"epoch": 20, "step": 200, "train_loss": 0.2, "train_runtime": 60})
    return json.dumps(
        {"epoch": 20, "log_history": [*log, *closing], "max_steps": 200}, indent=indent
    )


def read(text, name="log.csv", **options):
    return ol.read_log(write(name, text), **options)


def read_all(text, name="log.csv"):
    with warnings.catch_warnings(action="error"):
        return ol.read_runs(write(name, text))
