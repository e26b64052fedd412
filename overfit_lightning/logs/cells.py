"""Numbers as loggers and spreadsheets write them."""

import re
from collections.abc import Iterable

# Keras writes NA, fastai #na#, and the Hugging Face notebook table "No log".
_ABSENT = {"", "-", "--", "na", "n/a", "#n/a", "#na#", "<na>", "none", "null", "no log"}
# When fastai skips validation, the epoch's duration moves up into that column.
_DURATION = re.compile(r"\d+(:\d\d)+")
_WRAPPED = re.compile(r"(?:[\w.]+\(|\[)\[?([^,()\[\]]+)(?:,\s*[a-z_]+=.*|[)\]]+)")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{grouping}'\s]\d{{3}})+([{mark}]\d*)?")
    for mark, grouping in (".,", ",.")
}
_FRACTION = re.compile(r"[-+]?[\d.,]*\d([.,])\d+([eE][-+]?\d+)?")


def decimal_mark(cells: Iterable[str]) -> str:
    """Whether these cells write a half as 0.5 or as 0,5."""
    votes = {".": [0, 0], ",": [0, 0]}
    for cell in cells:
        if match := _FRACTION.fullmatch(cell := cell.strip()):
            # "1,234" may be a thousand, so such cells only break a tie.
            may_be_grouped = _GROUPED["," if match[1] == "." else "."].fullmatch(cell)
            votes[match[1]][bool(may_be_grouped)] += 1
    return max(votes, key=votes.__getitem__)


def to_number(cell: str, mark: str = ".") -> float | None:
    """A cell's number, or ``None`` if it says that there is none. Other text is a ValueError."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in _ABSENT or _DURATION.fullmatch(text):
        return None
    if wrapped := _WRAPPED.fullmatch(text):  # tensor(0.5, device='cuda:0'), or [0.5]
        return float(wrapped[1])
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-\d{mark}]", "", text)
    return float(text.replace(mark, "."))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell.strip()))


def looks_cut(cell: str, earlier: list[str]) -> bool:
    """Whether the very end of a file has lost digits, to judge by the cells above it."""
    cell, earlier = cell.strip(), [other.strip() for other in earlier if is_number(other)]
    if not earlier or cell.lower() in ("nan", "inf"):
        return False
    lost_exponent = "e" in earlier[-1].lower() and not re.search(r"[eE][-+]\d\d", cell)
    too_short = len(cell) < 0.75 * min(map(len, earlier[-5:]))
    return lost_exponent or too_short or not is_number(cell)
