"""A comparison for the terminal. Users' text is never read as markup."""

from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from cuecheck.core.text import counted
from cuecheck.report import comparison_words as words
from cuecheck.report.comparison_scores import Score, left_out, scores
from cuecheck.report.numbers import percent
from cuecheck.report.terminal import _Printer
from cuecheck.results.comparison import Cell, ComparisonRecord, Row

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
_CLASSES = 7  # as many as HAM10000 has

_Column = tuple[list[str], list[Text]]  # the lines of its heading, and its cells


def print_comparison(comparison: ComparisonRecord, report_path: Path) -> None:
    out = _Printer()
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


def _print_scores(out: _Printer, comparison: ComparisonRecord) -> None:
    if not (shown := scores(comparison, _CLASSES)):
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
    _print_tables(out, names, columns)
    if note := left_out(comparison, _CLASSES):
        out.line(note, "dim")
        out.line()


def _score(out: _Printer, score: Score, row: str, change: bool) -> Text:
    found = (score.changes if change else score.values)[row]
    text = f"{score.number(found.value, change):>{5 + score.fraction}}"
    if found.value is not None:
        text += f" ({score.interval(found, change)})"
    return out.text(text, _STYLES.get(score.direction(row), "dim") if change else "")


def _print_matrix(out: _Printer, comparison: ComparisonRecord) -> None:
    rows = {name: row for name, row in comparison.rows.items() if row.failure is None}
    names = [out.text(name) for name in rows]
    columns = _accuracies(out, list(rows.values())) + [
        (
            column.title.rsplit(" ", 1),
            [_cell(out, row.measures[key], n == comparison.baseline) for n, row in rows.items()],
        )
        for key, column in comparison.columns.items()
    ]
    _print_tables(out, names, columns)


def _print_tables(out: _Printer, names: list[Text], columns: list[_Column]) -> None:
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


def _accuracies(out: _Printer, rows: list[Row]) -> list[_Column]:
    found = {
        "accuracy": [row.accuracy for row in rows],
        "worst group": [row.worst_group_accuracy for row in rows],
    }
    return [
        (title.split(), [out.text(f"{percent(e.value, 1):>6}") for e in estimates])
        for title, estimates in found.items()
        if estimates[0].value is not None
    ]


def _cell(out: _Printer, cell: Cell, is_baseline: bool) -> Text:
    text = f"{words.in_points(cell.value):>5}"
    if is_baseline:
        return out.text(text)
    ratio = "" if cell.ratio is None else f" {words.ratio(cell)}"
    taught = "*" if cell.trained_on_edit else ""
    return out.text(f"{text} {_MARKS[cell.verdict]}{ratio}{taught}", _STYLES.get(cell.verdict, ""))
