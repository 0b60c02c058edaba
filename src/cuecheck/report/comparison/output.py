"""A comparison as one HTML file, and for the terminal."""

import math
from pathlib import Path
from urllib.parse import quote

from rich import box
from rich.table import Table
from rich.text import Text

from cuecheck.core.paths import names_user
from cuecheck.core.text import counted
from cuecheck.report.comparison import words
from cuecheck.report.comparison.words import Score, left_out, scores
from cuecheck.report.numbers import percent
from cuecheck.report.page import templates
from cuecheck.report.terminal import Printer
from cuecheck.results.comparison import Cell, ComparisonRecord, Row

_CLASSES = 10
_MOST_COLUMNS = 12  # that fit a laptop's screen, and a printed page
_ACCURACIES = {
    "accuracy": "All",
    "balanced_accuracy": "Balanced",
    "worst_group_accuracy": "Worst group",
}

_STYLES = {
    "amplified": "bold red",
    "failed": "bold red",
    "inconclusive": "yellow",
    "reduced": "green",
    "recommended": "bold green",
    "clear": "green",
    "better": "green",
    "worse": "bold red",
}
_MARKS = {"amplified": "^", "reduced": "v", "unchanged": "=", "inconclusive": "?", "measured": " "}
_NAME_WIDTH = 24
_CLASSES_PRINTED = 7  # as many as HAM10000 has

_Column = tuple[list[str], list[Text]]  # the lines of its heading, and its cells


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


def print_comparison(comparison: ComparisonRecord, report_path: Path) -> None:
    out = Printer()
    out.line()
    _print_scores(out, comparison)
    out.line(
        "What each cue costs each model, in percentage points on "
        f"{counted(comparison.images, 'image')}. Smaller is better, and ×0.50 means half of "
        f"what it costs {comparison.baseline}."
    )
    _print_matrix(out, comparison)
    out.line(
        "^ amplified: costs more   v reduced: costs less   = unchanged   ? inconclusive", "dim"
    )
    if any(cell.trained_on_edit for r in comparison.rows.values() for cell in r.measures.values()):
        out.line(
            "* This model trained on the edit that the test uses, which may flatter it.", "dim"
        )
    out.line()
    for headline in words.headlines(comparison):
        line = f"{headline.verdict:<13}{headline.text} {headline.detail}"
        out.line(line.rstrip(), _STYLES.get(headline.verdict, ""))
    out.line()
    for warning in comparison.warnings:
        out.line(f"Warning: {warning}", "yellow")
    for note in comparison.notes:
        out.line(note, "dim")
    out.line(f"Report: {report_path}", "bold")


def _print_scores(out: Printer, comparison: ComparisonRecord) -> None:
    if not (shown := scores(comparison, _CLASSES_PRINTED)):
        return
    baseline = comparison.baseline
    out.line(
        "How well each model does on unedited images, with 95% intervals. Each change is from "
        f"{baseline}, on the same images."
    )
    lines = [(name, change) for name in shown[0].values for change in (False, True)]
    lines.remove((baseline, True))
    names = [out.text("  change", "dim") if change else out.text(name) for name, change in lines]
    columns = [
        ([score.title, score.subtitle], [_score(out, score, *line) for line in lines])
        for score in shown
    ]
    print_tables(out, names, columns)
    if note := left_out(comparison, _CLASSES_PRINTED):
        out.line(note, "dim")
        out.line()


def _score(out: Printer, score: Score, row: str, change: bool) -> Text:
    found = (score.changes if change else score.values)[row]
    text = f"{score.number(found.value, change):>{5 + score.fraction}}"
    if found.value is not None:
        text += f" ({score.interval(found, change)})"
    return out.text(text, _STYLES.get(score.direction(row), "dim") if change else "")


def _print_matrix(out: Printer, comparison: ComparisonRecord) -> None:
    rows = {name: row for name, row in comparison.rows.items() if row.failure is None}
    names = [out.text(name) for name in rows]
    columns = _accuracies(out, list(rows.values())) + [
        (
            column.title.rsplit(" ", 1),
            [_cell(out, row.measures[key], n == comparison.baseline) for n, row in rows.items()],
        )
        for key, column in comparison.columns.items()
    ]
    print_tables(out, names, columns)


def print_tables(out: Printer, names: list[Text], columns: list[_Column]) -> None:
    """As many as the screen's width needs."""
    room = out.console.width - min(max(name.cell_len for name in names), _NAME_WIDTH) - 2
    while columns:
        count, used = 0, 0
        for lines, cells in columns:
            used += max(*map(len, lines), *(cell.cell_len for cell in cells)) + 2
            if count and used > room:
                break
            count += 1
        shown, columns = columns[:count], columns[count:]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        table.add_column(overflow="fold", max_width=_NAME_WIDTH)
        for lines, _ in shown:
            table.add_column(Text("\n").join(map(out.text, lines)), no_wrap=True)
        for cells_of_row in zip(names, *(cells for _, cells in shown), strict=True):
            table.add_row(*cells_of_row)
        out.line()
        out.console.print(table)
    out.line()


def _accuracies(out: Printer, rows: list[Row]) -> list[_Column]:
    found = {
        "accuracy": [row.accuracy for row in rows],
        "worst group": [row.worst_group_accuracy for row in rows],
    }
    return [
        (title.split(), [out.text(f"{percent(e.value, 1):>6}") for e in estimates])
        for title, estimates in found.items()
        if estimates[0].value is not None
    ]


def _cell(out: Printer, cell: Cell, is_baseline: bool) -> Text:
    text = f"{words.in_points(cell.value):>5}"
    if is_baseline:
        return out.text(text)
    ratio = "" if cell.ratio is None else f" {words.ratio(cell)}"
    taught = "*" if cell.trained_on_edit else ""
    return out.text(f"{text} {_MARKS[cell.verdict]}{ratio}{taught}", _STYLES.get(cell.verdict, ""))
