"""What a metric's name says: whether it is the loss, its split, and which way is better."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

Mode = Literal["min", "max"]
Split = Literal["train", "val", "test"]

# The keys under which a batch holds its targets.
LABEL_KEYS = ("label", "labels", "target", "targets", "y")

_LOADER_SUFFIX = re.compile(r"/dataloader_idx_(\d+)$")
_WORD = re.compile(r"[A-Z]{2,}(?![a-z])\d*|[^\W_][^\W_A-Z]*")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_VALIDATION = _set("val valid validation validate eval dev")
_TRAINING = _set("train training trn")
_TEST = _set("test")
_AGGREGATE = _set("epoch step avg average mean total")
_LOSS = _set("loss losses")
_NAMED_LOSS = _set("mse rmse mae nll ce bce xent crossentropy logloss huber")
_LOWER = _set("mape smape msle wer cer eer ppl perplexity ece brier fid kl kld bpd bpc hausdorff")
_HIGHER = _set(
    "acc accuracy auc auroc auprc aupr ap map f1 fbeta precision recall sensitivity specificity "
    "dice iou miou jaccard r2 mcc kappa bleu rouge psnr ssim ndcg mrr pearson spearman top1 top5"
)
# "dice_loss" and "top1_error" name a score, and then turn it round.
_TURNS_ROUND = _LOSS | _set("error err gap")
_NEGATES = _set("neg negative minus inv inverse")


def split_loader(name: str) -> tuple[str, int]:
    """``"val_loss/dataloader_idx_1"`` gives ``("val_loss", 1)``; a plain name has loader 0."""
    match = _LOADER_SUFFIX.search(name)
    return (name[: match.start()], int(match[1])) if match else (name, 0)


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """``"val/totalLoss"`` gives ``("val", "total", "loss")``."""
    text = re.sub(r"(?i)cross.?entropy", "_crossentropy_", split_loader(name)[0])
    return tuple(word.lower() for word in _WORD.findall(text))


def stem(name: str) -> str:
    """The name without its split: ``"val/top1_acc"`` gives ``"top1_acc"``."""
    words = [word for word in words_of(name) if word not in _VALIDATION | _TRAINING]
    return "_".join(words) or name


def split_of(name: str) -> Split | None:
    """The data that a name says it was measured on. ``"eval_train_loss"`` is on training data."""
    words = set(words_of(name))
    splits: dict[Split, frozenset[str]] = {"train": _TRAINING, "val": _VALIDATION, "test": _TEST}
    return next((split for split, spellings in splits.items() if words & spellings), None)


def core(name: str) -> frozenset[str]:
    """What a name measures, whatever the split and however often it is logged."""
    return frozenset(words_of(name)) - _VALIDATION - _TRAINING - _AGGREGATE


def is_training(name: str) -> bool:
    return bool(_TRAINING & set(words_of(name)))


def is_loss(name: str) -> bool:
    return bool(core(name) & (_LOSS | _NAMED_LOSS))


def is_whole_loss(name: str) -> bool:
    """True for ``"val/loss"`` and ``"total_loss"``, and not for a part such as ``"kl_loss"``."""
    words = core(name) - _TEST
    return bool(words) and words <= _LOSS


def infer_mode(name: str) -> Mode | None:
    """Which way is better, or ``None`` where the name leaves doubt."""
    words = set(words_of(name))
    words |= set(re.findall(r"[a-z0-9]+", name.lower()))  # "mIoU" is one word
    words |= {word.rstrip("0123456789") for word in words}
    if words & _NEGATES:
        return None
    if words & _TURNS_ROUND:
        return "min"
    lower, higher = bool(words & (_LOWER | _NAMED_LOSS)), bool(words & _HIGHER)
    if lower == higher:
        return None
    return "min" if lower else "max"


def validation_losses(names: Iterable[str]) -> list[str]:
    """The names most likely to be the validation loss. More than one means a tie."""

    def rank(name: str) -> tuple[bool, bool, bool, int, int]:
        words = set(words_of(name))
        return (
            not is_whole_loss(name),
            not words & _LOSS,
            not words & _VALIDATION,
            len(words & _AGGREGATE - {"total"}) - ("total" in words),
            split_loader(name)[1],
        )

    losses = [name for name in names if is_loss(name) and not is_training(name)]
    first = min(map(rank, losses), default=None)
    return [name for name in losses if rank(name) == first]


def training_twin(name: str, candidates: Iterable[str]) -> str | None:
    """Among names logged in training, the one that measures what ``name`` does."""
    return min((other for other in candidates if core(other) == core(name)), default=None)
