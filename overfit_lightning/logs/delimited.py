"""Reads CSV files and their kin, as loggers write them and as spreadsheets save them again."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from overfit_lightning.logs import cells
from overfit_lightning.logs.columns import Request, plain
from overfit_lightning.logs.errors import LogError, NotALogError
from overfit_lightning.logs.table import Column, Table, is_counter

_TITLE_LINES, _SAMPLE_LINES = 40, 200
# Progress printed as "loss: 0.5" or "loss=0.5" is not a header.
_PROSE = re.compile(r"[:=]\s*[-\d]|\s-?\d+\.\d")


class _Layout(NamedTuple):
    header_line: int
    delimiter: str
    mark: str


def read_delimited(file: TextIO, request: Request) -> Table:
    layout = _find_layout(list(islice(file, _SAMPLE_LINES)), request)
    file.seek(0)
    table = Table("CSV", request)
    lines = _whole_lines(islice(file, layout.header_line, None), layout.delimiter, table.notes)
    reader = _split(lines, layout.delimiter)
    try:
        _read_rows(reader, table, layout)
    except csv.Error as error:
        raise LogError(f"a quotation mark is never closed, or a cell is huge: {error}.") from error
    return table


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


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


def _whole_lines(lines: Iterator[str], delimiter: str, notes: list[str]) -> Iterator[str]:
    """The lines, but for a last one that the writer did not finish."""
    header = next(lines)
    yield header
    recent: deque[str] = deque(maxlen=20)
    for line in lines:
        if line[-1] not in "\r\n":
            *rows, last = (_cells_of(x, delimiter) or [""] for x in (*recent, line.strip("\0")))
            width = min(len(_cells_of(header, delimiter)), len(rows[-1]) if rows else 1000)
            above = [row[-1] for row in rows if len(row) == len(last)]
            may_be_empty = not last[-1].strip() and any(not cell.strip() for cell in above)
            is_cut = len(last) < width or (not may_be_empty and cells.looks_cut(last[-1], above))
            if is_cut and any(map(str.strip, last)):
                notes.append("The last line is unfinished, and was left out.")
                return
        recent.append(line)
        yield line


def _read_rows(reader: Iterator[list[str]], table: Table, layout: _Layout) -> None:
    header = next(reader)
    kept = _bind(header, table)
    is_plain = layout.mark == "." and all(column.labels is None for _, column in kept)
    for line, row in enumerate(reader, layout.header_line + 2):
        if is_plain and len(row) == len(header):
            try:  # nearly every row of a long log needs no more than this
                numbers = [(column, float(row[at])) for at, column in kept if row[at]]
            except ValueError:
                pass
            else:
                for column, number in numbers:
                    column.rows.append(table.length)
                    column.values.append(number)
                table.length += bool(numbers)
                continue
        if any(map(cells.is_number, row)):
            if any(map(str.strip, row[len(header) :])) and not row[0].startswith("#"):
                raise LogError(
                    f"line {line} has {len(row)} cells and the header has {len(header)}. Were "
                    "other columns appended, or are there decimal commas without quotes?"
                )
            _read_loose_row(row, f"line {line}", kept, table, layout.mark)
        elif _known_names(row, table.request) > 1 or row == header:
            header, kept = row, _bind(row, table)
            table.headers.append(table.length)


def _bind(header: list[str], table: Table) -> list[tuple[int, Column]]:
    """The position of each column whose values are kept."""
    kept: dict[str, tuple[int, Column]] = {}
    for at, cell in enumerate(header):
        name = cell.strip().lstrip("#\ufeff").strip()
        if (name or at == 0) and (column := table.column(name)):
            if name in kept and not is_counter(name):
                column.fault = f"the header names {name} twice. Rename one."
            kept.setdefault(name, (at, column))
    return list(kept.values())


def _read_loose_row(
    row: list[str], where: str, kept: list[tuple[int, Column]], table: Table, mark: str
) -> None:
    present = [(row[at], column) for at, column in kept if at < len(row) and row[at].strip()]
    # Words in place of the epoch mark a comment or a summary, such as "best" or "mean".
    counters = [cell for cell, column in present if column.name and is_counter(column.name)]
    if row[0].startswith("#") or any(not re.search(r"\d|^\W*(n|$)", x, re.I) for x in counters):
        return
    for cell, column in present:
        is_count = column.name and is_counter(column.name) and not cells.is_number(cell)
        count = re.fullmatch(r"(?i)(?:epoch)?\s*(\d+)(/\d+)?", cell.strip()) if is_count else None
        column.add_text(table.length, count[1] if count else cell, where, mark)
    table.length += bool(present)
