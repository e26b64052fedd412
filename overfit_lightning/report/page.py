"""The report as one HTML page, which needs no other file, no network and no script."""

import base64
import io
import warnings

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from overfit_lightning.report.figure import MOST_COMPARED, plot_history, plot_runs, put_legend_above
from overfit_lightning.report.findings import TABLE_HEADINGS, Findings, printable, share_a_metric

# Text stays text, in the reader's own fonts, and the same runs give the same bytes.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "report"}


def render_page(findings: list[Findings], *, unread: int = 0) -> str:
    """The page for some runs, which come ranked. ``unread`` counts logs that are missing."""
    environment = Environment(
        loader=PackageLoader("overfit_lightning.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    comparable, overview = share_a_metric(findings), None
    if comparable and len(findings) > 1:
        leaders = enumerate(findings[:MOST_COMPARED], 1)
        overview = _embedded(plot_runs({f"{rank}. {x.name}": x.history for rank, x in leaders}))
    return environment.get_template("page.html.jinja").render(
        findings=findings,
        charts=[_chart(item) for item in findings],
        overview=overview,
        comparable=comparable,
        headings=TABLE_HEADINGS,
        metric=printable(findings[0].run.val_column),
        unread=unread,
    )


def _chart(item: Findings) -> str:
    stop = item.stop_index if item.stops_early else None
    figure = plot_history(item.history, item.diagnosis, stop_index=stop)
    put_legend_above(figure, columns=3)  # the page gives the verdict itself
    return _embedded(figure)


def _embedded(figure: Figure) -> str:
    for axes in figure.axes:
        axes.set_ylabel(printable(axes.get_ylabel()))
    svg = io.BytesIO()
    # Glyphs that matplotlib's font lacks are the browser's to find.
    with rc_context(_SVG), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
