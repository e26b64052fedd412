"""Reads CSV files and their kin, as loggers write them and as spreadsheets save them again."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress, count, islice
from typing import NamedTuple, TextIO

from overfit_lightning.logs import cells
from overfit_lightning.logs.columns import Request, plain
from overfit_lightning.logs.errors import LogError, NotALogError
from overfit_lightning.logs.table import Column, Table, is_counter

_TITLE_LINES, _SAMPLE_LINES, _BLOCK_ROWS = 40, 200, 256
# Progress printed as "loss: 0.5" or "loss=0.5" is not a header.
_PROSE = re.compile(r"[:=]\s*[-\d]|\s-?\d+\.\d")
_COUNT = re.compile(r"^(?:epoch)?\s*(\d+)(/\d+)?$", re.IGNORECASE)  # "Epoch 3" or "3/50"


class _Layout(NamedTuple):
    header_line: int
    delimiter: str
    mark: str


def read_delimited(file: TextIO, request: Request) -> Table:
    layout = _find_layout(list(islice(file, _SAMPLE_LINES)), request)
    file.seek(0)
    table = Table("CSV", request)
    lines = _whole_lines(islice(file, layout.header_line, None), layout.delimiter, table)
    reader = _split(lines, layout.delimiter, strict=True)
    try:
        _read_rows(reader, table, layout)
    except csv.Error as error:
        raise LogError(f"a quotation mark is out of place, or a cell is huge: {error}.") from error
    return table


def _split(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells_of(line: str, delimiter: str) -> list[str]:
    return next(_split([line[: csv.field_size_limit()]], delimiter), [])


def _find_layout(lines: list[str], request: Request) -> _Layout:
    """The header is the line, and the way to split it, that names the most known columns."""

    def fitness(option: tuple[int, str]) -> tuple[bool, bool, int, int]:
        row = [cell for cell in _cells_of(lines[option[0]], option[1]) if cell.strip()]
        known = _known_names(row, request)
        return bool(known) and len(row) > 1, option[1] != " ", known, len(row)

    texts = [n for n, line in enumerate(lines[:_TITLE_LINES]) if not _PROSE.search(line)]
    texts = [n for n in texts if not all(map(cells.is_number, re.findall(r"[\w.+-]+", lines[n])))]
    if not texts:
        raise NotALogError("found no header line that names the columns, as a CSV log has.")
    line, delimiter = max(((n, mark) for n in texts for mark in ",;\t| "), key=fitness)
    sample = (cell for text in lines[line + 1 :] for cell in _cells_of(text, delimiter))
    return _Layout(line, delimiter, cells.decimal_mark(sample))


def _known_names(row: list[str], request: Request) -> int:
    return sum(bool(plain(x)) and (is_counter(x) or request.is_curve(x)) for x in row)


def _whole_lines(lines: Iterator[str], delimiter: str, table: Table) -> Iterator[str]:
    """The lines, but for a last one that the writer did not finish."""
    header = next(lines).lstrip("# ")  # NumPy writes it as a comment
    yield header
    recent: deque[str] = deque(maxlen=20)
    for line in lines:
        if line[-1] not in "\r\n":
            line = line.rstrip("\0")  # a crash can leave zeros
            names, *above, last = (_cells_of(x, delimiter) or [""] for x in (header, *recent, line))
            if line.count('"') % 2 or _is_cut(last, above, names, table.request):
                table.notes.append("The last line is unfinished, and was left out.")
                return
        recent.append(line)
        yield line


def _is_cut(row: list[str], above: list[list[str]], header: list[str], request: Request) -> bool:
    if len(row) < min(map(len, [header, *above[-1:]])):
        return any(map(str.strip, row))
    ends = [other[-1] for other in above if len(other) == len(row)]
    may_be_empty = not row[-1].strip() and not all(map(str.strip, ends))
    matters = _known_names(header[-1:], request) > 0
    return matters and not may_be_empty and cells.looks_cut(row[-1], ends)


def _read_rows(reader: Iterator[list[str]], table: Table, layout: _Layout) -> None:
    header = next(reader)
    kept, line = _bind(header, table), layout.header_line + 1
    while block := list(islice(reader, _BLOCK_ROWS)):
        if layout.mark == "." and _read_plain_block(block, len(header), kept, table):
            line += len(block)
            continue
        for row in block:
            line += 1
            has_numbers = any(map(cells.is_number, row))
            if not has_numbers and (row == header or _known_names(row, table.request) > 1):
                header, kept = row, _bind(row, table)
                table.headers.append(table.length)
            elif (has_numbers or _is_wordy_data(row, len(header))) and not row[0].startswith("#"):
                if any(map(str.strip, row[len(header) :])):
                    raise LogError(
                        f"line {line} has {len(row)} cells and the header has {len(header)}. Were "
                        "other columns appended, or are there decimal commas without quotes?"
                    )
                _read_loose_row(row, f"line {line}", kept, table, layout.mark)


def _is_wordy_data(row: list[str], width: int) -> bool:
    """Whether a row without a plain number holds values all the same, unlike a title."""
    values = sum(bool(re.search(r"\d|nan|inf", cell, re.IGNORECASE)) for cell in row)
    return len(row) == width and values >= min(2, width)


def _read_plain_block(
    block: list[list[str]], width: int, kept: list[tuple[int, Column]], table: Table
) -> bool:
    """Read rows a column at a time, which is much faster, if all are numbers or empty."""
    block = list(filter(any, block))
    if set(map(len, block)) != {width} or any(column.labels is not None for _, column in kept):
        return False
    texts = list(zip(*block, strict=True))
    try:
        numbers = [list(map(float, filter(None, texts[at]))) for at, _ in kept]
    except ValueError:
        return False
    for (at, column), values in zip(kept, numbers, strict=True):
        column.rows.fromlist(list(compress(count(table.length), texts[at])))
        column.values.fromlist(values)
    table.length += len(block)
    return True


def _bind(header: list[str], table: Table) -> list[tuple[int, Column]]:
    """The position of each column whose values are kept."""
    kept: dict[str, tuple[int, Column]] = {}
    earlier = {plain(name): name for name in table.found}
    for at, cell in enumerate(header):
        name = cell.strip().lstrip("\ufeff")  # files joined end to end keep their marks
        name = name if name in table.found else earlier.get(plain(name), name)
        if (name or at == 0) and (column := table.column(name)):
            if name in kept and not is_counter(name):
                column.fault = f"the header names {name} twice. Rename one."
            kept.setdefault(name, (at, column))
    return list(kept.values())


def _read_loose_row(
    row: list[str], where: str, kept: list[tuple[int, Column]], table: Table, mark: str
) -> None:
    present = []
    for at, column in kept:
        cell = row[at].strip() if at < len(row) else ""
        if column.name and is_counter(column.name):
            # Words in place of the epoch mark a summary, such as "best" or "mean".
            if cell.isalpha() and cell.lower() not in ("na", "nan", "none", "null"):
                return
            cell = _COUNT.sub(r"\1", cell)
        if cell:
            present.append((cell, column))
    for cell, column in present:
        column.add_text(table.length, cell, where, mark)
    table.length += bool(present)
