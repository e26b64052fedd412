"""Findings for the terminal. All text goes through ``Text``, so that no name is markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from overfit_lightning.report.findings import TABLE_HEADINGS, Findings

_STYLES = {
    "too_short": "dim",
    "improving": "cyan",
    "underfitting": "yellow",
    "good_fit": "green",
    "memorizing": "yellow",
    "overfitting": "red",
    "diverged": "magenta",
}
_NUMERIC = ("Best", "Last gap", "After best")
# In a file or a pipe, a sentence stays on its line.
_UNWRAPPED = 10_000


def render_text(findings: list[Findings], *, in_full: bool) -> str:
    """Each run in full, or a table, or both, styled for standard output. They come ranked."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    blocks = [_details(item) for item in findings if in_full or len(findings) == 1]
    if len(findings) > 1:
        blocks += [_ranking(findings), _footnotes(findings, in_full=in_full)]
    with console.capture() as captured:
        for block in blocks:
            console.print(block, "")
    return "\n".join(line.rstrip() for line in captured.get().rstrip().splitlines())


def _labelled(lines: list[tuple[str, Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(label, text)
    return grid


def _details(item: Findings) -> Table:
    verdict = Text.assemble((item.verdict, f"bold {_STYLES[item.verdict]}"), ". ")
    return _labelled(
        [
            ("Run", Text(item.name, "bold")),
            ("Verdict", verdict + item.diagnosis.evidence),
            *((label, Text(fact)) for label, fact in item.facts().items()),
            *(("Note", Text(note)) for note in item.notes),
            ("Next", Text(item.diagnosis.advice)),
            ("", Text(item.diagnosis.code, "cyan")),
        ]
    )


def _ranking(findings: list[Findings]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("#", justify="right", no_wrap=True)
    for heading in TABLE_HEADINGS:
        justify = "right" if heading in _NUMERIC else "left"
        table.add_column(heading, justify=justify, overflow="fold", no_wrap=heading != "Run")  # type: ignore[arg-type]
    for rank, item in enumerate(findings, 1):
        name, verdict, *rest = item.row()
        table.add_row(str(rank), Text(name), Text(verdict, _STYLES[verdict]), *map(Text, rest))
    return table


def _footnotes(findings: list[Findings], *, in_full: bool) -> Table:
    if in_full:
        return _labelled([("Ranked", Text("by the best validation value."))])
    ranks: dict[tuple[str, str], list[str]] = {}
    for rank, item in enumerate(findings, 1):
        ranks.setdefault(("Read", f"{item.columns}."), []).append(str(rank))
    for rank, item in enumerate(findings, 1):
        for note in item.notes:
            ranks.setdefault(("Note", note), []).append(str(rank))
    # Advice has each run's own numbers, so only the best run of each verdict gets it.
    leaders = {item.verdict: rank for rank, item in reversed(list(enumerate(findings, 1)))}
    for rank in sorted(leaders.values()):
        diagnosis = findings[rank - 1].diagnosis
        ranks.setdefault(("Next", f"{diagnosis.advice}\n{diagnosis.code}"), []).append(str(rank))
    return _labelled(
        [
            (label, Text(text if len(which) == len(findings) else f"#{', '.join(which)}: {text}"))
            for (label, text), which in ranks.items()
        ]
    )
