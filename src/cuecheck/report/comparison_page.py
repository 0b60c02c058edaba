"""A comparison as one HTML file that needs no network and no script."""

from urllib.parse import quote

from cuecheck.report import comparison_words as words
from cuecheck.report.comparison_scores import left_out, scores
from cuecheck.report.page import templates
from cuecheck.results.comparison import ComparisonRecord

_CLASSES = 10
_ACCURACIES = {
    "accuracy": "All",
    "balanced_accuracy": "Balanced",
    "worst_group_accuracy": "Worst group",
}


def render(comparison: ComparisonRecord, linked: bool = True) -> str:
    """`linked` is false where relative links would lead nowhere, as in a notebook."""
    environment = templates()
    environment.filters.update(
        advantages=words.advantages,
        brief_points=words.brief_points,
        in_points=words.in_points,
        ratio=words.ratio,
    )
    rows = comparison.rows
    baseline = rows[comparison.baseline]
    cells = [cell for row in rows.values() for cell in row.measures.values()]
    return environment.get_template("comparison.html").render(
        comparison=comparison,
        shape_bias=words.SHAPE_BIAS,
        headlines=words.headlines(comparison),
        accuracies={
            field: title
            for field, title in _ACCURACIES.items()
            if getattr(baseline, field).value is not None
        },
        scores=scores(comparison, _CLASSES),
        classes_left_out=left_out(comparison, _CLASSES),
        # The prefix and the quoting keep a saved link from naming a scheme or a host.
        links={name: f"./{quote(row.link)}" for name, row in rows.items() if linked and row.link},
        footnotes=list(dict.fromkeys(cell.note for cell in cells if cell.note)),
        any_taught=any(cell.trained_on_edit for cell in cells),
        any_measured=any(not column.judged for column in comparison.columns.values()),
        seeds=sorted({row.seeds for row in rows.values() if row.seeds}),
    )
