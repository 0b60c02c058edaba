"""A comparison as one HTML file that needs no network and no script."""

import math
from urllib.parse import quote

from cuecheck.core.paths import names_user
from cuecheck.report import comparison_words as words
from cuecheck.report.comparison_scores import left_out, scores
from cuecheck.report.page import templates
from cuecheck.results.comparison import ComparisonRecord

_CLASSES = 10
_MOST_COLUMNS = 12  # that fit a laptop's screen, and a printed page
_ACCURACIES = {
    "accuracy": "All",
    "balanced_accuracy": "Balanced",
    "worst_group_accuracy": "Worst group",
}


def _tables(keys: list[str], most: int) -> list[list[str]]:
    """The cues of each table, as evenly shared as can be. Every table repeats the accuracies."""
    count = max(math.ceil(len(keys) / most), 1)
    return [keys[len(keys) * n // count : len(keys) * (n + 1) // count] for n in range(count)]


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
    accuracies = {
        field: title
        for field, title in _ACCURACIES.items()
        if getattr(baseline, field).value is not None
    }
    return environment.get_template("comparison.html").render(
        comparison=comparison,
        shape_bias=words.SHAPE_BIAS,
        headlines=words.headlines(comparison),
        accuracies=accuracies,
        tables=_tables(list(comparison.columns), _MOST_COLUMNS - len(accuracies)),
        scores=scores(comparison, _CLASSES),
        classes_left_out=left_out(comparison, _CLASSES),
        # The prefix and the quoting keep a saved link from naming a scheme or a host.
        links={
            name: f"./{quote(row.link)}"
            for name, row in rows.items()
            if linked and row.link and not (row.link.startswith("..") and names_user(row.link))
        },
        footnotes=list(dict.fromkeys(cell.note for cell in cells if cell.note)),
        any_taught=any(cell.trained_on_edit for cell in cells),
        any_measured=any(not column.judged for column in comparison.columns.values()),
        seeds=sorted({row.seeds for row in rows.values() if row.seeds}),
    )
