"""Chooses a log's training and validation columns, by the names that the callbacks go by."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from overfit_lightning.curves import names
from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.history import TrainSource
from overfit_lightning.curves.names import Mode
from overfit_lightning.logs.errors import LogError, NotALogError, listed

# Each lists its names from the most trusted down.
EPOCH_NAMES = ("epoch", "epochs", "train_epoch", "current_epoch", "epoch_num", "epoch_idx", "ep")
STEP_NAMES = (
    *("global_step", "trainer_global_step", "train_global_step", "step", "steps"),
    *("current_steps", "iteration", "iter", "iter_num", "num_updates"),
)
ROW_NAMES = ("", "unnamed_0", "index")
RUN_NAMES = (
    "run",
    "run_id",
    "run_name",
    "experiment",
    "trial",
    "trial_id",
    "model",
    "fold",
    "seed",
)
SPLIT_NAMES = ("split", "phase", "mode", "stage", "set", "subset")
_RATE = re.compile(r"(train_|x_)?(lr|learning_rate)(0|_pg0|_0|_adamw?|_adam_w|_sgd)?")

_SPELLINGS = {
    r"(?<![a-z])(train|val|valid|validation|eval|test)(?=loss)": r"\1_",
    r"(?<=loss)(?=train|val|test)": "_",
    r"^tr(?=[\W_]*loss)": "train_",
    r"evaluation": "eval",
    r"testing": "test",
    r"(?<![a-z])(per[\W_])?(batch|iter|iteration|running)(?![a-z])": "step",
    r"(?<![a-z])per[\W_](?=epoch|step)": "",
}
# Columns with these words describe a loss, and are not its curve.
_ABOUT_A_LOSS = {"best", "min", "max", "final", "std", "scale", "weight", "gap", "time", "diff"}
_MONITOR_TAG = re.compile(r"(?:.+[-/])?curves/(.+)/(val|train_clean|train_running)")


@dataclass(frozen=True)
class Request:
    """The columns and the direction that the user named, if any."""

    train: str | None = None
    val: str | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, "min", "max", None)

    def is_curve(self, name: str) -> bool:
        """Whether a column could come to be chosen."""
        if names.is_loss(respell(name)):
            return True
        for given in filter(None, (self.train, self.val)):
            for part in (given, *given.split("+")):
                core = names.core(respell(part)) - {"test"}
                if core <= names.core(respell(name)) or plain(part) in plain(name):
                    return True
        return False


@dataclass(frozen=True)
class Choice:
    """The columns to read. Each side is the sum of its columns, of which there is mostly one.

    Attributes:
        running: The optimiser's own loss, where ``train`` is the monitor's measurement.
    """

    train: list[str]
    val: list[str]
    mode: Mode
    train_source: TrainSource = "recorded"
    running: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A name without its letter case, padding and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


@lru_cache(maxsize=4096)
def respell(name: str) -> str:
    """A name in the words that :mod:`names` knows. People name columns more freely than keys."""
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name, flags=re.IGNORECASE)
    return re.sub(r"(?i)/dataloader_idx_", "/dataloader_idx_", name)


def is_rate(name: str) -> bool:
    return bool(_RATE.fullmatch(plain(name)))


def is_ultralytics(found: Collection[str]) -> bool:
    return bool({"val_box_loss", "val_giou_loss", "lr_pg0"} & set(map(plain, found)))


def choose_columns(counts: Mapping[str, int], found: Collection[str], request: Request) -> Choice:
    """Choose among the columns that hold values.

    Args:
        counts: How many values each possible curve has.
        found: All of the log's columns.
        request: What the user asked for.
    """
    losses = {name: count for name, count in counts.items() if _is_loss_curve(name)}
    if "train_runtime" in " ".join(found):  # Hugging Face's mean over the whole run
        losses = {name: n for name, n in losses.items() if not name.endswith("train_loss")}
    val = _named(request.val, counts, found) if request.val else _validation(losses, found)
    mode = request.mode or names.infer_mode(respell(val[0]))
    if mode is None:
        raise LogError(
            f"it is not clear whether {val[0]} should fall or rise. Pass --mode min or --mode max."
        )
    if request.train:
        return Choice(_named(request.train, counts, found), val, mode)
    pool = losses if val[0] in losses else counts
    twins = [_twin(name, pool, counts[name]) for name in val]
    train = [twin for twin in twins if twin] if all(twins) else []
    source: TrainSource
    for source in ("clean", "running"):
        if len(val) == 1 and (measured := _monitor_tag(val[0], f"train_{source}", counts)):
            running = _twin("val_loss", losses, counts[val[0]])
            return Choice([measured], val, mode, source, [running] if running else [])
    unmatched = [name for name in losses if _is_training(name) and name not in val]
    if train or not unmatched or val[0] not in losses:
        return Choice(train, val, mode)
    note = f"No training column matches. Name one with --train: {listed(unmatched)}."
    return Choice([], val, mode, notes=(note,))


def _is_loss_curve(name: str) -> bool:
    return names.is_loss(respell(name)) and not _ABOUT_A_LOSS & set(names.words_of(name))


def _is_training(name: str) -> bool:
    """Keras and Hugging Face give their training columns no mark."""
    return names.split_of(respell(name)) in ("train", None) and not _MONITOR_TAG.fullmatch(name)


def _named(given: str, counts: Mapping[str, int], found: Collection[str]) -> list[str]:
    if given in counts:
        return [given]
    if alike := [name for name in counts if plain(name) == plain(given)]:
        return alike[:1]
    if "+" in given:
        return [name for part in given.split("+") for name in _named(part, counts, found)]
    problem = "holds no numbers" if given in found else "is not in the log"
    kind = LogError if counts else NotALogError
    raise kind(f"the column {given!r} {problem}. Found: {listed(found)}.")


def _validation(losses: Mapping[str, int], found: Collection[str]) -> list[str]:
    def on(split: str) -> list[str]:
        group = [name for name in losses if names.split_of(respell(name)) == split]
        return [name for name in group if not _is_per_step(name, group)]

    own = [name for name in on("val") if _MONITOR_TAG.fullmatch(name)]
    users = [name for name in on("val") if name not in own]
    # Many scripts call their validation data "test". One value, though, is a closing summary.
    curves = ([name for name in group if losses[name] > 1] for group in (users, own, on("test")))
    if not (candidates := next(filter(None, curves), users or own)):
        kind = LogError if losses else NotALogError
        raise kind(
            f"no validation loss with values. Found: {listed(found)}. "
            "Name another validation column with --val."
        )
    whole = [name for name in own if names.core(name) == {"curves", "loss"}]
    if whole and not any(names.is_whole_loss(respell(name)) for name in candidates):
        return whole[:1]  # the loss that validation_step returned
    best = names.validation_losses(map(respell, candidates))
    tied = [name for name in candidates if respell(name) in best]
    if len(tied) > 1 and not is_ultralytics(found):
        raise LogError(
            f"several columns could be the validation loss: {listed(tied)}. "
            "Name one with --val, or a sum as --val A+B."
        )
    return tied


def _is_per_step(name: str, others: Collection[str]) -> bool:
    """Whether another column has the same values less often."""
    twins = (other for other in others if names.core(respell(other)) == names.core(respell(name)))
    return any(_fineness(other) < _fineness(name) for other in twins)


def _fineness(name: str) -> int:
    words = names.words_of(respell(name))
    return ("step" in words) - ("epoch" in words)


def _twin(val: str, counts: Mapping[str, int], checks: int) -> str | None:
    """The column that measures on training data what ``val`` does on validation data."""

    def rank(name: str) -> tuple[int, bool, int, bool, int]:
        # A summary, or a mean for each epoch beside several checks an epoch, has too few values.
        lacking = max(max(2, int(0.6 * checks)) - counts[name], 0)
        is_total = "total" in names.words_of(name)
        is_unmarked = names.split_of(respell(name)) is None
        return lacking, is_total != wants_total, _fineness(name), is_unmarked, -counts[name]

    def core(name: str) -> frozenset[str]:
        return names.core(respell(name)) - {"test", "curves"}

    wants_total = "total" in names.words_of(val)
    training = [name for name in counts if _is_training(name) and name != val]
    twins = [name for name in training if core(name) == core(val)]
    if not twins and "loss" in core(val) and set(map(core, training)) == {frozenset({"loss"})}:
        twins = training  # "eval_squad_loss" names its data set, and "loss" does not
    return min(twins, key=rank, default=None)


def _monitor_tag(val: str, side: str, counts: Mapping[str, int]) -> str | None:
    tags = {name: match for name in counts if (match := _MONITOR_TAG.fullmatch(name))}
    metric = names.split_loader(val.removesuffix("_epoch"))[0].removesuffix("_epoch")
    spellings = [tags[val][1]] if val in tags else [metric, names.stem(metric)]
    return next(
        (name for name, tag in tags.items() if tag[1] in spellings and tag[2] == side), None
    )
