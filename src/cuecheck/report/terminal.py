"""An audit in a few lines: for the terminal, and as `summary.md` for a pull request."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cuecheck.core.text import FILES, counted, harmless, shareable
from cuecheck.report import answer
from cuecheck.report.answer import next_step
from cuecheck.results.record import AuditRecord
from cuecheck.results.views import Headline

_ROWS = 10
STYLES = {
    "relies": "bold red",
    "failed": "bold red",
    "inconclusive": "yellow",
    "offered": "yellow",
    "sensitive": "yellow",
    "clear": "green",
    "skipped": "dim",
}

_MARKS = {"relies": "▲", "inconclusive": "?", "clear": "✓"}
_MOST = 5


class Printer:
    """Prints to the terminal, with users' text made harmless."""

    def __init__(self) -> None:
        self.console = Console(highlight=False)

    def text(self, content: str, style: str = "") -> Text:
        return Text(harmless(content, self.console.encoding), style=style)

    def line(self, content: str = "", style: str = "") -> None:
        self.console.print(self.text(content, style), soft_wrap=True)

    def table(self, headings: list[str], rows: list[list[Text]], wrapped: int) -> None:
        """Prints a table in which only the column `wrapped` gives way on a narrow screen."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for index, heading in enumerate(headings):
            table.add_column(self.text(heading), overflow="fold", no_wrap=index != wrapped)
        for row in rows:
            table.add_row(*row)
        self.console.print(Padding(table, (1, 0), expand=False))


def print_audit(audit: AuditRecord, report: Path) -> None:
    out, top, others = Printer(), answer.answer_of(audit), answer.others(audit)
    out.line()
    out.line(f"{answer.model_name(audit)}, on {counted(audit.images.used, audit.noun)}")
    out.line(top.sentence, STYLES.get(top.verdict, ""))
    out.line(top.accuracy)
    for warning in audit.warnings:
        out.line(f"Warning: {warning}", "yellow")
    out.line()
    for one in audit.shortcuts:
        out.line(f"{one.verdict:<13}{one.sentence}", STYLES[one.verdict])
        for words in filter(None, (one.evidence, answer.consequence(one), answer.symptoms(one))):
            out.line(f"{'':<13}{words}")
    sensitivities = [replace(line, verdict="sensitive") for line in others.sensitivities]
    _print_headlines(out, [*others.unsettled, *sensitivities, *others.rest, *others.skipped])
    out.line()
    for name, result in audit.results.items():
        for warning in result.warnings:
            out.line(f"Warning ({name}): {warning}", "yellow")
    out.line(f"Report: {report}", "bold")
    out.line(f"Next:   {next_step(audit).command}")


def _print_headlines(out: Printer, found: list[Headline]) -> None:
    """Prints the evidence for what is open, and keeps skips short so as not to bury it."""
    optional = [h for h in found if h.detail.endswith(f"Add --probe default --probe {h.probe}.")]
    for headline in (h for h in found if h not in optional):
        verdict, text, detail = headline.verdict, headline.text, headline.detail
        if verdict == "skipped":
            whole = text == f"The {headline.probe} probe was skipped."
            text = f"{headline.probe}: {detail}" if whole else f"{text} {detail}"
        elif verdict == "sensitive":
            detail = f"{detail} That is no shortcut in these images.".strip()
        out.line(f"{verdict:<13}{text}", STYLES.get(verdict, ""))
        if verdict in ("relies", "sensitive", "inconclusive", "failed") and detail:
            out.line(f"{'':<13}{detail}")
    if optional:
        flags = ", ".join(f"--probe {headline.probe}" for headline in optional)
        out.line(f"{'optional':<13}Add --probe default, with any of: {flags}.", "dim")


def print_catalogue(catalogue: dict[str, Any]) -> None:
    out = Printer()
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


def summary(audit: AuditRecord) -> str:
    """Returns the text of `summary.md`."""
    top, others, step = answer.answer_of(audit), answer.others(audit), next_step(audit)
    name = _text(answer.model_name(audit))
    blocks = [
        f"### {_MARKS[top.verdict]} Cuecheck: {name}, `{top.verdict}`",
        f"**{_text(top.sentence)}**",
        f"{top.accuracy} It was tested on {counted(audit.images.used, audit.noun)}.",
        *(f"> Warning: {_text(warning.partition(FILES)[0])}" for warning in audit.warnings),
    ]
    items = [
        f"`{one.verdict}`: "
        + _text(
            " ".join((one.sentence, one.evidence, answer.consequence(one), answer.symptoms(one)))
        )
        for one in audit.shortcuts[:_MOST]
    ]
    items += [f"`{line.verdict}`: {_text(line.text)}" for line in others.unsettled[:_MOST]]
    items += [f"Not in these images: {_text(line.text)}" for line in others.sensitivities]
    if items:
        blocks.append("\n".join(f"- {item}" for item in items))
    blocks += [f"Next: {_text(step.advice)}", f"    {harmless(shareable(step.command))}"]
    return "\n\n".join(blocks) + "\n"


def _text(words: str) -> str:
    """Escapes Markdown, so that users' names cannot become markup, links or mentions."""
    plain = harmless(" ".join(shareable(words).split()))
    escaped = re.sub(r"[\\`*_\[\]<>|#~&$]", r"\\\g<0>", plain)
    return escaped.replace("@", "@\N{ZERO WIDTH SPACE}")
