"""Reads JSON lines, Hugging Face's ``trainer_state.json``, and Keras histories saved as JSON."""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, TextIO

from overfit_lightning.logs.columns import Request
from overfit_lightning.logs.errors import LogError, NotALogError, listed
from overfit_lightning.logs.table import Table

_LOG_HISTORY = re.compile(r'"log_history"\s*:\s*\[', re.IGNORECASE)
_RECORD_LINE = re.compile(r'^[ \t]*\{\s*".*\}[ \t\r]*$', re.MULTILINE)
_DOCUMENT = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_BETWEEN = re.compile(r"[\s,]*")
_CHUNK = 1 << 20
_UNFINISHED = "The last record is unfinished, and was left out."
_DECODER = json.JSONDecoder(strict=False)


def is_json(head: str) -> bool:
    return bool(_DOCUMENT.match(head) or _RECORD_LINE.search(head) or _LOG_HISTORY.search(head))


def read_json(file: TextIO, head: str, request: Request) -> Table:
    table = Table("JSON", request)
    if start := _LOG_HISTORY.search(head) or re.match(r"\s*\[(?=\s*\{)", head):
        table.format = "JSON" if start[0].strip() == "[" else "Hugging Face trainer state"
        file.read(start.end())
        records = _items(file, table.notes)
    elif _has_lines(head):
        table.format = "JSON lines"
        records = _lines(file, table)
    else:
        records = _document(file)
    for record in records:
        if type(record) is dict:
            table.add_record(record)
    return table


def _has_lines(head: str) -> bool:
    first = _RECORD_LINE.search(head)
    if first is None or head[: first.start()].lstrip().startswith("{"):
        return False
    is_alone = not head[: first.start()].strip() and not head[first.end() :].strip()
    return not (is_alone and re.search(r":\s*[\[{]", first[0]))


def _lines(file: TextIO, table: Table) -> Iterator[Any]:
    broken = []
    number = 0
    for number, line in enumerate(file, 1):
        # Anything else is a title, or a message that the script wrote between records.
        if (text := line.strip()).startswith("{"):
            try:
                yield _DECODER.raw_decode(text)[0]
            except json.JSONDecodeError:
                broken.append(number)
    if broken == [number]:
        table.notes.append(_UNFINISHED)
    elif broken:
        table.damage.append(f"left out what is not valid JSON, at line {listed(map(str, broken))}.")


def _items(file: TextIO, notes: list[str]) -> Iterator[Any]:
    """The items of the array that has just opened, without holding it all or needing its end."""
    text, at = "", 0
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]", at):
            return
        try:
            item, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            more = file.read(_CHUNK)
            is_damaged = len(text) - at > _CHUNK or (not more and "}" in text[error.pos :])
            if is_damaged:
                near = " ".join(text[max(error.pos - 20, 0) : error.pos + 20].split())
                raise LogError(f"the JSON is damaged near {near!r}: {error.msg}.") from error
            if not more:
                notes.append(_UNFINISHED)
                return
            text, at = text[at:] + more, 0
        else:
            yield item


def _document(file: TextIO) -> Iterator[Any]:
    """An object that holds a list of records, or a list of values for each column."""
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        raise LogError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
    lists = dict(_lists_in(document, ""))
    records = [x for x in lists.values() if type(x[0]) is dict]
    if not lists:
        raise NotALogError("this JSON has no log_history, and no list of values or of records.")
    if len(records) == 1:
        yield from records[0]
    else:
        yield from (dict(zip(lists, row, strict=True)) for row in zip_longest(*lists.values()))


def _lists_in(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for key, value in document.items():
        if type(value) is dict and "0" in value:  # a column, as pandas writes it
            yield prefix + key, list(value.values())
        elif type(value) is dict:
            yield from _lists_in(value, "" if key == "history" else f"{prefix}{key}/")
        elif type(value) is list and value:
            yield prefix + key, value
