"""A short table for the terminal. Users' text is never read as markup."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cuecheck.core.text import counted, harmless
from cuecheck.report import numbers
from cuecheck.report.advice import next_step
from cuecheck.report.summary import headlines
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

_ROWS = 10
_STYLES = {
    "relies": "bold red",
    "failed": "bold red",
    "inconclusive": "yellow",
    "clear": "green",
    "skipped": "dim",
}
_HEADINGS = {"core_j": "TPR − FPR, points", "recall_lost": "% of recall lost"}
_LEGEND = (
    "A core is the few frequencies found for a class. TPR − FPR is how well they alone tell it "
    "from the others, and recall is lost by removing them."
)


class _Printer:
    def __init__(self) -> None:
        self.console = Console(highlight=False)

    def text(self, content: str, style: str = "") -> Text:
        return Text(harmless(content, self.console.encoding), style=style)

    def line(self, content: str = "", style: str = "") -> None:
        self.console.print(self.text(content, style), soft_wrap=True)

    def table(self, headings: list[str], rows: list[list[Text]], wrapped: int) -> None:
        """Only the column `wrapped` gives way on a narrow screen."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for index, heading in enumerate(headings):
            table.add_column(self.text(heading), overflow="fold", no_wrap=index != wrapped)
        for row in rows:
            table.add_row(*row)
        self.console.print(Padding(table, (1, 0), expand=False))


def print_audit(audit: AuditRecord, report: Path) -> None:
    out = _Printer()
    out.line()
    out.line(
        f"Accuracy {numbers.accuracy(audit.accuracy)} on {counted(audit.images.used, audit.noun)}."
    )
    for warning in audit.warnings:
        out.line(f"Warning: {warning}", "yellow")
    out.line()
    _print_headlines(out, headlines(audit))
    out.line()
    for name, result in audit.results.items():
        if name == "frequency" and result.verdict in ("relies", "inconclusive"):
            _print_classes(out, name, result, audit.class_titles())
            out.line(_LEGEND, "dim")
            out.line("Intervals are 95%, corrected for the classes and measures tested.", "dim")
        for warning in result.warnings:
            out.line(f"Warning ({name}): {warning}", "yellow")
    out.line(f"Report: {report}", "bold")
    out.line(f"Next:   {next_step(audit).command}")


def _print_headlines(out: _Printer, found: list[numbers.Headline]) -> None:
    """Findings get their evidence, and skips are kept short so as not to bury them."""
    optional = [h for h in found if h.detail.endswith(f"Add --probe default --probe {h.probe}.")]
    for headline in (h for h in found if h not in optional):
        verdict, text = headline.verdict, headline.text
        if verdict == "skipped":
            whole = text == f"The {headline.probe} probe was skipped."
            text = f"{headline.probe}: {headline.detail}" if whole else f"{text} {headline.detail}"
        out.line(f"{verdict:<13}{text}", _STYLES.get(verdict, ""))
        if verdict in ("relies", "failed") and headline.detail:
            out.line(f"{'':<13}{headline.detail}")
    if optional:
        flags = ", ".join(f"--probe {headline.probe}" for headline in optional)
        out.line(f"{'optional':<13}Add --probe default, with any of: {flags}.", "dim")


def _print_classes(out: _Printer, name: str, result: ProbeResult, titles: dict[str, str]) -> None:
    rows = [
        [
            out.text(titles.get(label, label)),
            out.text(judgement.verdict, _STYLES.get(judgement.verdict, "")),
            *(out.text(_in_hundredths(judgement.judged[measure])) for measure in _HEADINGS),
        ]
        for label, judgement in numbers.worst_first(result)[:_ROWS]
    ]
    if len(result.classes) > _ROWS:
        rows.append([out.text(f"and {len(result.classes) - _ROWS} more", "dim")])
    out.table([name, "Verdict", *_HEADINGS.values()], rows, 0)


def _in_hundredths(estimate: Estimate) -> str:
    """Whole numbers without a unit, to leave room for the names."""
    value, low, high = (
        numbers.decimal(x and 100 * x, 0) for x in (estimate.value, estimate.low, estimate.high)
    )
    return value if estimate.value is None else f"{value} ({low} to {high})"


def print_catalogue(catalogue: dict[str, Any]) -> None:
    out = _Printer()
    kinds = {
        "Probe": catalogue["probes"],
        "Scan": catalogue["scans"],
        "Remedy": catalogue["remedies"],
        "Settings": {"train": catalogue["train"], "domains": catalogue["domains"]},
        "Benchmark": catalogue["benchmarks"],
    }
    entries = [(kind, name, entry) for kind in kinds for name, entry in kinds[kind].items()]
    for kind, name, probe in entries:
        out.line(
            f"{kind} {name}" + ("" if probe.get("quick", True) else " (not run by default)"), "bold"
        )
        out.line(probe["description"].split("\n")[0])
        rows = []
        for setting in probe["settings"]:
            default = "" if setting["default"] in (None, ()) else _plain(setting["default"])
            among = f" One of {', '.join(setting['choices'])}." if setting["choices"] else ""
            cells = setting["name"], default, setting["description"] + among
            rows.append([out.text(cell) for cell in cells])
        if rows:
            out.table(["--set", "Default", "Meaning"], rows, 2)
        else:
            out.line()
    out.line("Built-in models", "bold")
    for name, meaning in catalogue["models"].items():
        out.line(f"{name:<20}{meaning}")


def _plain(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_plain, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
