"""A comparison for people: its headlines and scores, as one HTML file and in the terminal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from rich import box
from rich.table import Table
from rich.text import Text

from cuecheck.core.text import counted, names_user
from cuecheck.plugins import view_of
from cuecheck.report.comparison import ending
from cuecheck.report.comparison.ending import in_order
from cuecheck.report.numbers import decimal, percent, points, quoted
from cuecheck.report.page import template
from cuecheck.report.terminal import STYLES, Printer
from cuecheck.results.answer import rare_classes
from cuecheck.results.comparison import Cell, ComparisonRecord, Row
from cuecheck.results.views import Headline, Preference
from cuecheck.stats.changes import verdict_of
from cuecheck.stats.intervals import Estimate

_NAMED = 3  # rows that get a headline each; more share one

_HEADLINED_CLASSES = 3
_AUROC = "AUROC, a score for ranking one class above the other"
_DIRECTIONS = {"amplified": "better", "reduced": "worse"}  # for a score, higher is better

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
    "ship": "bold green",
    "label": "bold yellow",
    "collect": "bold red",
}
_MARKS = {"amplified": "^", "reduced": "v", "unchanged": "=", "inconclusive": "?", "measured": " "}
_NAME_WIDTH = 24
_CLASSES_PRINTED = 7  # as many as HAM10000 has

_Column = tuple[list[str], list[Text]]  # the lines of its heading, and its cells


def in_points(value: float | None, signed: bool = False) -> str:
    text = decimal(None if value is None else 100 * value, 1)
    return f"+{text}" if signed and value is not None and round(100 * value, 1) > 0 else text


def brief_points(value: float | None) -> str:
    """Writes signed points, short enough for a matrix of many columns."""
    if value is not None and abs(value) >= 0.0995:
        return f"{100 * value:+.0f}".replace("-", "−")
    return in_points(value, signed=True)


def ratio(cell: Cell) -> str:
    return "–" if cell.ratio is None else f"×{cell.ratio:.{2 if cell.ratio < 10 else 0}f}"


def headlines(comparison: ComparisonRecord) -> list[Headline]:
    chosen = comparison.recommended
    found = [
        Headline("recommended", f"{quoted([chosen])} is recommended.", comparison.reason)
        if chosen
        else Headline("none", "No model is recommended.", comparison.reason)
    ]
    amplified, baseline = comparison.amplified(), quoted([comparison.baseline])
    if len(amplified) > _NAMED:
        text = f"{len(amplified)} models are hurt more by some cue than {baseline} is."
        found.append(Headline("amplified", text, f"They are {quoted(amplified, 30)}."))
    else:
        found += [_amplifying(comparison, name) for name in amplified]
    found += _score_headlines(comparison)
    for key, words in _preferences(comparison).items():
        found += _preference_headlines(comparison, key, words)
    for name, row in comparison.rows.items():
        if row.same_as:
            text = f"{quoted([name])} has the same weights as {quoted([row.same_as])}."
            found.append(Headline("unchanged", text))
        if row.failure is not None:
            found.append(Headline("failed", f"{quoted([name])} failed.", row.failure))
        found += [
            Headline("failed", f"The {probe} probe failed on {quoted([name])}.", reason)
            for probe, reason in row.failed_probes.items()
        ]
    if not amplified:
        remedies = (row for name, row in comparison.rows.items() if name != comparison.original)
        unsettled = sum(len(row.having("inconclusive")) for row in remedies)
        detail = f"For {counted(unsettled, 'result')} in the table, the evidence is inconclusive."
        verdict = "inconclusive" if unsettled else "clear"
        kind = "remedy" if comparison.original else "model"
        text = f"No {kind} is shown to be hurt more by any cue than {baseline} is."
        if comparison.rows.keys() - {comparison.original, comparison.baseline}:
            found.insert(1, Headline(verdict, text, detail if unsettled else ""))
    return found


def _preferences(comparison: ComparisonRecord) -> dict[str, Preference]:
    """Returns the words for each column that is no gap, from its probe's view."""
    return {
        key: shown.preference
        for key, column in comparison.columns.items()
        if (shown := view_of(column.probe).compared.get(column.measure)) and shown.preference
    }


def _preference_headlines(
    comparison: ComparisonRecord, key: str, words: Preference
) -> list[Headline]:
    """A preference is never judged, but a large move is what its remedies are run for."""
    cells = {name: row.measures[key] for name, row in comparison.rows.items() if row.measures}
    found = []
    for verdict, towards in (("amplified", words.higher), ("reduced", words.lower)):
        if moved := {n: cell for n, cell in cells.items() if verdict_of(cell.change) == verdict}:
            name = max(moved, key=lambda n: abs(moved[n].change.value or 0))
            cell = moved[name]
            verb = "goes" if len(moved) == 1 else "go"
            text = f"{quoted(list(moved))} {verb} more by {towards} than the baseline does."
            detail = (
                f"{words.definition} It is {in_points(cell.baseline)}% for the baseline and "
                f"{in_points(cell.value)}% for {quoted([name])}, a change of {points(cell.change)}."
            )
            caveat = f" {words.trained_on_edit}" if cell.trained_on_edit else ""
            found.append(Headline("measured", text, detail + caveat))
    return found


def _amplifying(comparison: ComparisonRecord, name: str) -> Headline:
    row = comparison.rows[name]

    def titles(keys: list[str]) -> str:
        return quoted([comparison.columns[key].title for key in keys])

    grown, shrunk = row.having("amplified"), row.having("reduced")
    key = max(grown, key=lambda key: row.measures[key].change.value or 0)
    cell, meaning = row.measures[key], comparison.columns[key].meaning
    return Headline(
        "amplified",
        f"{quoted([name])} does worse than {quoted([comparison.baseline])} on {titles(grown)}.",
        f"The cost of {titles([key])} goes from {in_points(cell.baseline)} to "
        f"{in_points(cell.value)} points, a rise of {points(cell.change)}. "
        f"What that measures: {meaning[:1].lower()}{meaning[1:]}"
        + (f" The model does better on {titles(shrunk)}." if shrunk else ""),
    )


def advantages(row: Row) -> list[str]:
    """Lists what the row's training had that plain training did not."""
    if row.training is None:
        return []
    had = {
        "group labels": row.training.group_labels,
        "the test's own edit": row.training.probe_edits,
        "extra stages": any(stage.extra for stage in row.training.stages),
    }
    return [name for name, present in had.items() if present]


@dataclass(frozen=True)
class Score:
    """A column of the table of task scores. AUROC is a fraction, and the others percentages."""

    title: str
    subtitle: str
    values: dict[str, Estimate]  # by row
    changes: dict[str, Estimate]
    fraction: bool = False

    def number(self, value: float | None, signed: bool = False) -> str:
        if value is None:
            return "–"
        text = decimal(value, 3) if self.fraction else decimal(100 * value, 1)
        return f"+{text}" if signed and round(value, 3) > 0 else text

    def interval(self, estimate: Estimate, signed: bool = False) -> str:
        return f"{self.number(estimate.low, signed)} to {self.number(estimate.high, signed)}"

    def direction(self, row: str) -> str:
        """Returns `better`, `worse`, or "" where the interval settles neither."""
        return _DIRECTIONS.get(verdict_of(self.changes[row]), "")


def scores(comparison: ComparisonRecord, most_classes: int) -> list[Score]:
    """Returns balanced accuracy, AUROC and recalls, or nothing if the record lacks them."""
    if not comparison.class_images:
        return []
    balanced = _score(
        comparison,
        "balanced",
        "accuracy",
        lambda row: (row.balanced_accuracy, row.balanced_accuracy_change),
    )
    recalls = [_recall(comparison, name) for name in _shown(comparison, most_classes)]
    return [balanced, *_auroc(comparison), *recalls]


def left_out(comparison: ComparisonRecord, most_classes: int) -> str:
    """Says which classes the table of scores shows, if it does not show them all."""
    shown, count = len(_shown(comparison, most_classes)), len(comparison.class_images)
    if shown == count:
        return ""
    return (
        f"These are the {shown} of {count:,} classes with the lowest recall for any model; "
        "comparison.json has them all."
    )


def _shown(comparison: ComparisonRecord, most: int) -> list[str]:
    """Picks every class, or if there are too many, a few of the hardest."""
    classes = list(comparison.class_images)
    if len(classes) <= most:
        return classes
    recalls = [row.recall for row in comparison.rows.values() if row.recall]
    classes.sort(key=lambda name: min(recall[name].value or 0 for recall in recalls))
    return classes[: most // 2]


def _score_headlines(comparison: ComparisonRecord) -> list[Headline]:
    """Tells the changes that accuracy would hide where classes are unequal."""
    few = rare_classes(comparison.class_images)[:_HEADLINED_CLASSES]
    watched = [(_AUROC, score) for score in _auroc(comparison) if few]
    watched += [(f"accuracy on the rare class {quoted([c])}", _recall(comparison, c)) for c in few]
    found, baseline = [], comparison.baseline
    for what, score in watched:
        for direction, word in (("worse", "lower"), ("better", "higher")):
            if not (names := [n for n in score.changes if score.direction(n) == direction]):
                continue
            most = max(names, key=lambda name: abs(score.changes[name].value or 0))
            change, unit = score.changes[most], "" if score.fraction else "%"
            whose = "It" if len(names) == 1 else f"For {quoted([most])} it"
            found.append(
                Headline(
                    direction,
                    f"{quoted(names)} {'has' if len(names) == 1 else 'have'} a {word} {what}.",
                    f"{whose} is {score.number(score.values[most].value)}{unit} "
                    f"against {baseline}'s {score.number(score.values[baseline].value)}{unit}, a "
                    f"change of {score.number(change.value, True)}{' points' if unit else ''} "
                    f"({score.interval(change, True)}).",
                )
            )
    return found


def _auroc(comparison: ComparisonRecord) -> list[Score]:
    score = _score(comparison, "AUROC", "", lambda row: (row.auroc, row.auroc_change), True)
    return [score] if any(found.value is not None for found in score.values.values()) else []


def _recall(comparison: ComparisonRecord, name: str) -> Score:
    return _score(
        comparison,
        f"recall of {name}",
        counted(comparison.class_images[name], "image"),
        lambda row: (row.recall[name], row.recall_change[name]),
    )


def _score(
    comparison: ComparisonRecord,
    title: str,
    subtitle: str,
    of: Callable[[Row], tuple[Estimate, Estimate]],
    fraction: bool = False,
) -> Score:
    pairs = {name: of(row) for name, row in in_order(comparison).items() if row.failure is None}
    values = {name: value for name, (value, _) in pairs.items()}
    changes = {name: change for name, (_, change) in pairs.items()}
    return Score(title, subtitle, values, changes, fraction)


def _tables(keys: list[str], most: int) -> list[list[str]]:
    """Shares the cues out evenly among tables. Every table repeats the accuracies."""
    count = max(math.ceil(len(keys) / most), 1)
    return [keys[len(keys) * n // count : len(keys) * (n + 1) // count] for n in range(count)]


def render(comparison: ComparisonRecord, linked: bool = True) -> str:
    """Draws the page. `linked` is false where relative links lead nowhere, as in a notebook."""
    page = template(
        "comparison.html",
        advantages=advantages,
        brief_points=brief_points,
        in_points=in_points,
        ratio=ratio,
    )
    rows = comparison.rows
    baseline = rows[comparison.baseline]
    cells = [cell for row in rows.values() for cell in row.measures.values()]
    accuracies = {
        field: title
        for field, title in _ACCURACIES.items()
        if getattr(baseline, field).value is not None
    }
    return page.render(
        comparison=comparison,
        rows=in_order(comparison),
        opening=ending.opening(comparison),
        untreated=ending.untreated(comparison),
        cues=ending.cues(comparison, _CLASSES),
        searches=ending.searches(comparison),
        preferences=_preferences(comparison),
        headlines=headlines(comparison),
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
        any_trained_on_edit=any(cell.trained_on_edit for cell in cells),
        any_measured=any(not column.judged for column in comparison.columns.values()),
        seeds=sorted({row.seeds for row in rows.values() if row.seeds}),
    )


def print_comparison(comparison: ComparisonRecord, report_path: Path) -> None:
    out = Printer()
    out.line()
    _print_advice(out, comparison)
    _print_retests(out, comparison)
    _print_scores(out, comparison)
    _print_searches(out, comparison)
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
    for headline in headlines(comparison):
        line = f"{headline.verdict:<13}{headline.text} {headline.detail}"
        out.line(line.rstrip(), _STYLES.get(headline.verdict, ""))
    out.line()
    for warning in comparison.warnings:
        out.line(f"Warning: {warning}", "yellow")
    for note in comparison.notes:
        out.line(note, "dim")
    out.line(f"Report: {report_path}", "bold")
    if comparison.advice:
        out.line(f"Advice: {ending.opening(comparison)}", _STYLES[comparison.advice])


def _print_advice(out: Printer, comparison: ComparisonRecord) -> None:
    if not comparison.advice:
        return
    out.line(f"{comparison.advice:<13}{ending.opening(comparison)}", _STYLES[comparison.advice])
    for words in (comparison.advice_reason, *ending.untreated(comparison)):
        out.line(f"{'':<13}{words}")
    if production := comparison.production:
        out.line(f"{'production':<13}{production.sentence}", "yellow" if production.warns else "")
    out.line(f"{'next':<13}{comparison.next_step}")
    for command in comparison.next_command.splitlines():
        out.line(f"{'':<13}{command}", "bold")
    out.line()


def _print_retests(out: Printer, comparison: ComparisonRecord) -> None:
    for cue in ending.cues(comparison, _CLASSES_PRINTED):
        out.line(f"{cue.origin} {cue.found.sentence}", "bold")
        out.line(f"{cue.method} {cue.meaning}")
        cells = cue.rows.values()
        verdicts = ["" if n == cue.original else cell.verdict for n, cell in cue.rows.items()]
        columns = [
            (["pull"], [out.text(ending.with_range(cell.pull)) for cell in cells]),
            ([""], [out.text(word, _STYLES.get(word, "")) for word in verdicts]),
            (["balanced", "accuracy"], [out.text(ending.with_range(c.accuracy)) for c in cells]),
            *(
                (
                    ["recall of", name],
                    [out.text(f"{percent(c.recall[name].value):>4}") for c in cells],
                )
                for name in cue.classes
            ),
        ]
        print_tables(out, [out.text(name) for name in cue.rows], columns)


def _print_searches(out: Printer, comparison: ComparisonRecord) -> None:
    if searches := ending.searches(comparison):
        out.line("Each model was also searched afresh, in case it has taken up another shortcut.")
        for line in searches:
            out.line(f"{line.verdict:<13}{line.text} {line.detail}".rstrip(), STYLES[line.verdict])
        out.line()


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
        ([score.title, score.subtitle], [_score_cell(out, score, *line) for line in lines])
        for score in shown
    ]
    print_tables(out, names, columns)
    if note := left_out(comparison, _CLASSES_PRINTED):
        out.line(note, "dim")
        out.line()


def _score_cell(out: Printer, score: Score, row: str, change: bool) -> Text:
    found = (score.changes if change else score.values)[row]
    text = f"{score.number(found.value, change):>{5 + score.fraction}}"
    if found.value is not None:
        text += f" ({score.interval(found, change)})"
    return out.text(text, _STYLES.get(score.direction(row), "dim") if change else "")


def _print_matrix(out: Printer, comparison: ComparisonRecord) -> None:
    rows = {name: row for name, row in in_order(comparison).items() if row.failure is None}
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
    """Prints the columns in as many tables as the screen's width needs."""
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
    text = f"{in_points(cell.value):>5}"
    if is_baseline:
        return out.text(text)
    times = "" if cell.ratio is None else f" {ratio(cell)}"
    star = "*" if cell.trained_on_edit else ""
    return out.text(f"{text} {_MARKS[cell.verdict]}{times}{star}", _STYLES.get(cell.verdict, ""))
